/* Decodes the packed columns of a result into values. The format is described in rgma/codec/packed_columns.py. */
#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

#define MICROSECONDS_PER_DAY INT64_C(86400000000)

typedef struct byte_span {
    const char *data;
    size_t size;
} byte_span;

static byte_span get_bytes(const json_t *packed, const char *name) {
    const json_t *field = json_object_get(packed, name);
    return (byte_span){json_string_value(field), json_string_length(field)};
}

static uint64_t read_uint64(const char *data, size_t index) {
    uint64_t word;
    memcpy(&word, data + index * sizeof word, sizeof word);
    return le64toh(word);
}

static size_t read_index(const char *indices, size_t row) {
    uint32_t index;
    memcpy(&index, indices + row * sizeof index, sizeof index);
    return le32toh(index);
}

static rgma_value make_integer(int64_t number) {
    return (rgma_value){.type = RGMA_INTEGER, .integer = number, .real = (double)number};
}

static bool set_malformed_error(rgma_error *error) {
    return rgma_set_error(error, "incomplete", "the result has a malformed column");
}

static bool allocate_values(rgma_column *column, size_t count, rgma_error *error) {
    column->count = count;
    return (column->values = calloc(count + 1, sizeof *column->values)) || rgma_set_memory_error(error);
}

/* Decodes a column sent as a plain list. Text that contains NUL, which only a query can compute, cannot be packed. */
static bool decode_list(rgma_column *column, const json_t *list, rgma_error *error) {
    if (!allocate_values(column, json_array_size(list), error))
        return false;
    for (size_t row = 0; row < column->count; row++) {
        const json_t *item = json_array_get(list, row);
        if (json_is_string(item))
            column->values[row] =
                (rgma_value){.type = RGMA_TEXT, .text = json_string_value(item), .length = json_string_length(item)};
        else if (!json_is_null(item))
            return rgma_set_error(error, "unsupported_sql",
                                  "the result contains a list, which has no C type; cast it to TEXT");
    }
    return true;
}

/* Splits NUL-separated strings. jansson terminates the last one. */
static bool decode_strings(rgma_column *column, byte_span joined, rgma_error *error) {
    size_t count = 1;
    for (size_t index = 0; index < joined.size; index++)
        count += !joined.data[index];
    if (!allocate_values(column, count, error))
        return false;
    for (size_t index = 0; index < count; joined.data += column->values[index++].length + 1)
        column->values[index] = rgma_text(joined.data);
    return true;
}

static bool parse_integers(rgma_column *column, rgma_error *error) {
    errno = 0;
    for (size_t index = 0; index < column->count; index++)
        column->values[index] = make_integer(strtoll(column->values[index].text, NULL, 10));
    return errno != ERANGE ||
           rgma_set_error(error, "too_large",
                          "the result contains an integer wider than 64 bits; cast it to DOUBLE or TEXT");
}

static bool format_times(rgma_column *column, rgma_time_format format, rgma_error *error) {
    if (!(column->time_strings = calloc(column->count + 1, RGMA_DATETIME_SIZE)))
        return rgma_set_memory_error(error);
    for (size_t index = 0; index < column->count; index++) {
        char *text = column->time_strings + index * RGMA_DATETIME_SIZE;
        int64_t time_value = column->values[index].integer;
        if (format == RGMA_DATE && __builtin_mul_overflow(time_value, MICROSECONDS_PER_DAY, &time_value))
            return set_malformed_error(error);
        rgma_value value = format == RGMA_DATETIME ? rgma_timestamp(time_value) : (rgma_value){.type = RGMA_TEXT};
        value.text = text;
        if (!(value.length = rgma_format_time(text, time_value, format)))
            return set_malformed_error(error);
        column->values[index] = value;
    }
    return true;
}

static bool decode_numbers(rgma_column *column, byte_span words, const char *type, rgma_error *error) {
    bool is_double = !strcmp(type, "double"), is_boolean = !strcmp(type, "boolean");
    bool is_interval = !strcmp(type, "interval");
    if (!allocate_values(column, words.size / sizeof(uint64_t), error))
        return false;
    for (size_t index = 0; index < column->count; index++) {
        rgma_word word = {.bits = read_uint64(words.data, index)};
        column->values[index] = is_double     ? rgma_double(word.real)
                                : is_interval ? rgma_double((double)word.integer / 1e6)
                                : is_boolean  ? rgma_boolean(word.integer)
                                              : make_integer(word.integer);
    }
    if (!strcmp(type, "timestamp"))
        return format_times(column, RGMA_DATETIME, error);
    if (!strcmp(type, "date"))
        return format_times(column, RGMA_DATE, error);
    return strcmp(type, "time") || format_times(column, RGMA_TIME, error);
}

static bool decode_values(rgma_column *column, const json_t *packed, rgma_error *error) {
    const char *type = rgma_get_string(packed, "type");
    byte_span data = get_bytes(packed, "data");
    if (json_is_array(packed))
        return decode_list(column, packed, error);
    if (!type || !data.data)
        return set_malformed_error(error);
    if (!strcmp(type, "hugeint"))
        return decode_strings(column, data, error) && parse_integers(column, error);
    return !strcmp(type, "text") ? decode_strings(column, data, error) : decode_numbers(column, data, type, error);
}

bool rgma_column_unpack(rgma_column *column, const json_t *packed, size_t row_count, rgma_error *error) {
    byte_span nulls = get_bytes(packed, "nulls"), indices = get_bytes(packed, "picks");
    rgma_column_free(column);
    if (!decode_values(column, packed, error))
        return false;
    if ((indices.data ? indices.size / sizeof(uint32_t) : column->count) != row_count)
        return set_malformed_error(error);
    for (size_t index = 0; index < nulls.size / sizeof(uint64_t); index++) {
        if (read_uint64(nulls.data, index) >= column->count)
            return set_malformed_error(error);
        column->values[read_uint64(nulls.data, index)] = rgma_null();
    }
    for (size_t row = 0; indices.data && row < row_count; row++)
        if (read_index(indices.data, row) >= column->count)
            return set_malformed_error(error);
    column->indices = indices.data;
    return true;
}

const rgma_value *rgma_column_get_value(const rgma_column *column, size_t row) {
    return &column->values[column->indices ? read_index(column->indices, row) : row];
}

void rgma_column_free(rgma_column *column) {
    free(column->values);
    free(column->time_strings);
    *column = (rgma_column){0};
}
