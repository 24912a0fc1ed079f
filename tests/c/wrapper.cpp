// Tests the C++ wrapper. After printing a line, it blocks until the test has killed or started the servlet.
#include <cassert>
#include <iostream>
#include <rgma.hpp>

using namespace std::chrono_literals;

template <class Exception = rgma::PermanentError, class Function> static Exception expect_throw(Function function) {
    try {
        function();
    } catch (const Exception &error) {
        return error;
    }
    throw std::logic_error("expected an exception, but none was thrown");
}

static void request_test_action(const char *action) {
    std::cout << action << std::endl;
    std::cin.ignore(100, '\n');
}

static void check_values(rgma::Grid &grid, rgma::Producer &producer) {
    rgma::Timestamp timestamp(1'700'000'000'000'001us);
    producer.insert("job", {{1, std::string("Running"), 0.5, true, timestamp},
                            {INT64_MAX, "", std::optional<double>(), false, nullptr}});
    auto result = grid.latest("SELECT * FROM job WHERE id > ? ORDER BY id", {0}, {"1h"});
    assert(result.size() == 2 && result.columns()[1] == "state" && result.warnings().empty());
    std::vector<rgma::Row> rows(result.begin(), result.end());
    assert(rows[0]["state"].as_text() == "Running" && rows[0][2].as_double() == 0.5 && rows[0]["ok"].as_boolean());
    assert(rows[0]["seen"].as_timestamp() == timestamp && rows[0]["seen"].as_text() == "2023-11-14T22:13:20.000001Z");
    assert(rows[1][0].as_integer() == INT64_MAX && rows[1]["state"].as_text().empty() && rows[1]["cpu"].is_null());

    assert(expect_throw([&] { rows[1]["cpu"].as_double(); }).code == "bad_value");
    assert(expect_throw([&] { rows[1]["id"].as_text(); }).code == "bad_value");
    assert(expect_throw([&] { rows[1]["cpus"]; }).code == "unknown_column");
    assert(expect_throw([&] { rgma::Value{UINT64_MAX}; }).code == "bad_value");
    assert(expect_throw([&] { grid.execute(std::string("DROP TABLE job\0s", 16)); }).code == "bad_request");
    assert(expect_throw([&] { producer.insert("job", {{2, "a"}, {3}}, {"id", "state"}); }).row == 1);
    assert(expect_throw([&] {
               producer.insert("job", {{2, std::string("a\0b", 3)}}, {"id", "state"});
           }).column == "state");
}

int main() {
    rgma::Options options{};
    options.retry_for = RGMA_NO_RETRY;
    rgma::Producer producer = rgma::Grid(options).producer(); // The producer outlives its Grid.
    rgma::Grid grid;
    grid.execute("CREATE TABLE job (id INTEGER PRIMARY KEY, state TEXT, cpu DOUBLE, ok BOOLEAN, seen TIMESTAMP)");
    producer.declare_table("job");
    check_values(grid, producer);

    auto consumer = grid.continuous("SELECT id FROM job WHERE state = ?", {"Done"});
    assert(consumer.pop(10, -1s).size() == 0);
    producer.insert("job", {{2, "Done"}}, {"id", "state"});
    request_test_action("kill");
    auto error = expect_throw<rgma::TemporaryError>([&] { producer.insert("job", {{3, "Done"}}, {"id", "state"}); });
    assert(error.code == "unreachable");
    request_test_action("start");
    producer.insert_again();
    producer.show_sign_of_life();
    consumer.show_sign_of_life();

    std::vector<std::int64_t> ids;
    while (ids.size() < 2)
        for (const rgma::Row &row : consumer.pop())
            ids.push_back(row["id"].as_integer());
    assert((ids == std::vector<std::int64_t>{2, 3}) && consumer.pop(10, 0s).size() == 0);
    assert(grid.history("SELECT * FROM job").size() == 4);
}
