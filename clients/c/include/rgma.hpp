// C++17 wrapper for the R-GMA C library. Destructors release the handles, in any order, and failures throw rgma::Error.
// See rgma.h for the semantics of each call.
#ifndef RGMA_HPP
#define RGMA_HPP

#include <chrono>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "rgma.h"

namespace rgma {

using Options = rgma_options;
using ProducerOptions = rgma_producer_options;
using Declaration = rgma_declaration;
using ConsumerOptions = rgma_consumer_options;
using Timestamp = std::chrono::time_point<std::chrono::system_clock, std::chrono::microseconds>;

class Error : public std::runtime_error {
public:
    explicit Error(const rgma_error &error)
        : std::runtime_error(error.message), code(error.code), column(error.column), row(error.row) {}

    std::string code;
    std::string column; // Name of the invalid column, or empty.
    std::int64_t row;   // Zero-based index of the invalid row, or -1.
};

// A retry may succeed. After an insert, the outcome is unknown; Producer::insert_again resends it without duplication.
class TemporaryError : public Error {
    using Error::Error;
};

// The same request would fail again. After an insert, nothing was stored.
class PermanentError : public Error {
    using Error::Error;
};

namespace detail {

[[noreturn]] inline void throw_error(const rgma_error &error) {
    if (error.temporary)
        throw TemporaryError(error);
    throw PermanentError(error);
}

[[noreturn]] inline void throw_permanent(std::string_view code, std::string_view message, std::int64_t row = -1) {
    rgma_error error{};
    code.copy(error.code, sizeof error.code - 1);
    message.copy(error.message, sizeof error.message - 1);
    error.row = row;
    throw_error(error);
}

template <class Function, class... Arguments> auto call_checked(Function function, Arguments... arguments) {
    rgma_error error;
    auto result = function(arguments..., &error);
    if (!result)
        throw_error(error);
    return result;
}

// Rejects an embedded NUL, at which the C API would truncate the text and could change a statement's meaning.
inline const char *to_c_string(const std::string &text) {
    if (text.find('\0') != std::string::npos)
        throw_permanent("bad_request", "SQL, names and options must not contain NUL");
    return text.c_str();
}

inline const char *to_optional_c_string(const std::string &text) { return text.empty() ? nullptr : to_c_string(text); }

template <class T> using Handle = std::unique_ptr<T, void (*)(T *)>;

} // namespace detail

// One SQL value, which owns its text.
class Value {
public:
    Value(std::nullptr_t = nullptr) {}
    Value(std::nullopt_t) {}
    Value(double value) : value_(rgma_double(value)) {}
    Value(const char *text) : Value(rgma_text(text)) {}
    Value(std::string_view text) : value_(rgma_text("")), text_(text) {}
    Value(const std::string &text) : Value(std::string_view(text)) {}
    Value(const rgma_value &value) : value_(value), text_(value.text ? value.text : "", value.length) {}
    template <class T> Value(const std::optional<T> &value) : Value(value ? Value(*value) : Value()) {}

    template <class Duration>
    Value(std::chrono::time_point<std::chrono::system_clock, Duration> time)
        : value_(rgma_timestamp(std::chrono::floor<std::chrono::microseconds>(time.time_since_epoch()).count())) {}

    template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
    Value(T value) : value_(rgma_integer(static_cast<std::int64_t>(value))) {
        if constexpr (std::is_same_v<T, bool>)
            value_ = rgma_boolean(value);
        else if (std::is_unsigned_v<T> && value_.integer < 0)
            detail::throw_permanent("bad_value", "an integer must be below 2**63");
    }

    rgma_type type() const { return value_.type; }
    bool is_null() const { return type() == RGMA_NULL; }

    // These throw `bad_value` for NULL or a type mismatch. An integer converts to double, and a timestamp to text.
    std::int64_t as_integer() const { return require_type(RGMA_INTEGER, "an integer").integer; }
    bool as_boolean() const { return require_type(RGMA_BOOLEAN, "a boolean").integer; }
    double as_double() const {
        return type() == RGMA_INTEGER ? static_cast<double>(value_.integer)
                                      : require_type(RGMA_DOUBLE, "a number").real;
    }
    Timestamp as_timestamp() const {
        return Timestamp(std::chrono::microseconds(require_type(RGMA_TIMESTAMP, "a timestamp").integer));
    }
    std::string as_text() const {
        if (text_.empty())
            require_type(RGMA_TEXT, "text");
        return text_;
    }

    // Returns a non-owning view, valid until this Value is moved or destroyed.
    rgma_value view() const { return {value_.type, value_.integer, value_.real, text_.c_str(), text_.size()}; }

private:
    const rgma_value &require_type(rgma_type expected_type, const char *type_name) const {
        if (type() != expected_type)
            detail::throw_permanent("bad_value",
                                    std::string(is_null() ? "NULL" : "this value") + " is not " + type_name);
        return value_;
    }

    rgma_value value_{};
    std::string text_;
};

using Tuple = std::vector<Value>;

// A copy of one result row, which may outlive its Rows.
class Row {
public:
    const Value &operator[](std::size_t index) const { return values_.at(index); }
    const Value &operator[](std::string_view name) const {
        for (std::size_t index = 0; index < size(); index++)
            if ((*names_)[index] == name)
                return values_[index];
        detail::throw_permanent("unknown_column", "the result has no column " + std::string(name));
    }
    std::size_t size() const { return values_.size(); }
    const Tuple &values() const { return values_; }

private:
    friend class Rows;
    std::shared_ptr<const std::vector<std::string>> names_;
    Tuple values_;
};

// A single-pass range. Iteration ends only after the complete result; otherwise it throws.
class Rows {
public:
    class iterator {
    public:
        using iterator_category = std::input_iterator_tag;
        using value_type = Row;
        using difference_type = std::ptrdiff_t;
        using pointer = const Row *;
        using reference = const Row &;

        explicit iterator(Rows *rows = nullptr) : rows_(rows && rows->read_next_row() ? rows : nullptr) {}
        reference operator*() const { return rows_->row_; }
        pointer operator->() const { return &rows_->row_; }
        iterator &operator++() { return *this = iterator(rows_); }
        void operator++(int) { ++*this; }
        bool operator==(const iterator &other) const { return rows_ == other.rows_; }
        bool operator!=(const iterator &other) const { return rows_ != other.rows_; }

    private:
        Rows *rows_;
    };

    explicit Rows(rgma_rows *rows) : rows_(rows, rgma_rows_close) {
        row_.names_ = std::make_shared<std::vector<std::string>>(collect_strings(rgma_column_name));
    }

    // Starts at the first unread row.
    iterator begin() { return iterator(this); }
    iterator end() { return iterator(); }
    std::int64_t size() const { return rgma_row_count(rows_.get()); }
    std::vector<std::string> columns() const { return *row_.names_; }
    std::vector<std::string> warnings() const { return collect_strings(rgma_warning); }
    std::vector<std::string> missing_sites() const { return collect_strings(rgma_missing_site); }

private:
    bool read_next_row() {
        rgma_error error;
        const rgma_value *values;
        rgma_step step = rgma_next(rows_.get(), &values, &error);
        if (step == RGMA_FAILED)
            detail::throw_error(error);
        if (step == RGMA_ROW)
            row_.values_.assign(values, values + rgma_column_count(rows_.get()));
        return step == RGMA_ROW;
    }

    std::vector<std::string> collect_strings(const char *(*get_item)(const rgma_rows *, std::size_t)) const {
        std::vector<std::string> items;
        while (const char *text = get_item(rows_.get(), items.size()))
            items.emplace_back(text);
        return items;
    }

    detail::Handle<rgma_rows> rows_;
    Row row_;
};

class Producer {
public:
    explicit Producer(rgma_producer *producer) : producer_(producer, rgma_producer_close) {}

    void declare_table(const std::string &table, const Declaration &declaration = {}) {
        detail::call_checked(rgma_declare_table, producer_.get(), detail::to_c_string(table), &declaration);
    }
    void undeclare_table(const std::string &table) {
        detail::call_checked(rgma_undeclare_table, producer_.get(), detail::to_c_string(table));
    }

    // If `columns` is empty, values are in the table's column order. `key` is an optional idempotency key.
    void insert(const std::string &table, const std::vector<Tuple> &tuples,
                const std::vector<std::string> &columns = {}, const std::string &key = {}) {
        std::size_t column_count = columns.empty() && !tuples.empty() ? tuples.front().size() : columns.size();
        std::vector<rgma_value> values;
        for (std::size_t row = 0; row < tuples.size(); row++) {
            if (tuples[row].size() != column_count)
                detail::throw_permanent(
                    "bad_row", "row " + std::to_string(row) + " needs " + std::to_string(column_count) + " values",
                    static_cast<std::int64_t>(row));
            for (const Value &value : tuples[row])
                values.push_back(value.view());
        }
        std::vector<const char *> names;
        for (const std::string &name : columns)
            names.push_back(detail::to_c_string(name));
        rgma_vector vector{values.data(), tuples.size(), column_count, names.empty() ? nullptr : names.data(),
                           detail::to_optional_c_string(key)};
        detail::call_checked(rgma_insert, producer_.get(), detail::to_c_string(table), &vector);
    }
    void insert_again() { detail::call_checked(rgma_insert_again, producer_.get()); }
    void show_sign_of_life() { detail::call_checked(rgma_producer_show_sign_of_life, producer_.get()); }

private:
    detail::Handle<rgma_producer> producer_;
};

class Consumer {
public:
    explicit Consumer(rgma_consumer *consumer) : consumer_(consumer, rgma_consumer_close) {}

    // Returns up to `max_count` rows, or none after `timeout`. Without `timeout`, blocks until a row arrives.
    Rows pop(std::size_t max_count = 10000, std::optional<std::chrono::duration<double>> timeout = {}) {
        // Clamp a negative timeout to 0, because the C API treats it as RGMA_FOREVER.
        double seconds = !timeout ? RGMA_FOREVER : timeout->count() > 0 ? timeout->count() : 0;
        return Rows(detail::call_checked(rgma_pop, consumer_.get(), max_count, seconds));
    }
    std::string cursor() const { return rgma_cursor(consumer_.get()); }
    void commit() { detail::call_checked(rgma_commit, consumer_.get()); }
    bool skip_failed_tuple() { return rgma_skip_failed_tuple(consumer_.get()); }
    void show_sign_of_life() { detail::call_checked(rgma_consumer_show_sign_of_life, consumer_.get()); }

private:
    detail::Handle<rgma_consumer> consumer_;
};

// See rgma_query. An empty string means no bound.
struct QueryOptions {
    std::string since{};
    std::string until{};
    bool allow_partial = false;
};

class Grid {
public:
    explicit Grid(const Options &options = {}) : grid_(detail::call_checked(rgma_connect, &options), rgma_grid_close) {}

    Producer producer(const ProducerOptions &options = {}) {
        return Producer(detail::call_checked(rgma_producer_open, grid_.get(), &options));
    }
    Rows execute(const std::string &sql, const Tuple &params = {}) {
        std::vector<rgma_value> values = to_c_values(params);
        return Rows(detail::call_checked(rgma_execute, grid_.get(), detail::to_c_string(sql), values.data(),
                                         values.size()));
    }
    Rows latest(const std::string &sql, const Tuple &params = {}, const QueryOptions &options = {}) {
        return run_query<Rows>(rgma_latest, sql, params, options);
    }
    Rows history(const std::string &sql, const Tuple &params = {}, const QueryOptions &options = {}) {
        return run_query<Rows>(rgma_history, sql, params, options);
    }
    Consumer continuous(const std::string &sql, const Tuple &params = {}, const ConsumerOptions &options = {},
                        const std::string &since = {}) {
        return run_query<Consumer>(rgma_continuous, sql, params, {since}, &options);
    }

private:
    static std::vector<rgma_value> to_c_values(const Tuple &tuple) {
        std::vector<rgma_value> values;
        for (const Value &value : tuple)
            values.push_back(value.view());
        return values;
    }

    template <class Result, class Function, class... ExtraArguments>
    Result run_query(Function function, const std::string &sql, const Tuple &params, const QueryOptions &options,
                     ExtraArguments... extra_arguments) {
        std::vector<rgma_value> values = to_c_values(params);
        rgma_query query{};
        query.sql = detail::to_c_string(sql);
        query.params = values.data();
        query.param_count = values.size();
        query.since = detail::to_optional_c_string(options.since);
        query.until = detail::to_optional_c_string(options.until);
        query.allow_partial = options.allow_partial;
        return Result(detail::call_checked(function, grid_.get(), &query, extra_arguments...));
    }

    detail::Handle<rgma_grid> grid_;
};

} // namespace rgma

#endif
