/* Value constructors and JSON encoding. */
#include <stdio.h>
#include <string.h>

#include "internal.h"

rgma_value rgma_null(void) { return (rgma_value){.type = RGMA_NULL}; }
rgma_value rgma_integer(int64_t value) { return (rgma_value){.type = RGMA_INTEGER, .integer = value}; }
rgma_value rgma_double(double value) { return (rgma_value){.type = RGMA_DOUBLE, .real = value}; }
rgma_value rgma_boolean(bool value) { return (rgma_value){.type = RGMA_BOOLEAN, .integer = value}; }
rgma_value rgma_timestamp(int64_t microseconds) {
    return (rgma_value){.type = RGMA_TIMESTAMP, .integer = microseconds};
}

rgma_value rgma_text(const char *text) {
    return text ? (rgma_value){.type = RGMA_TEXT, .text = text, .length = strlen(text)} : rgma_null();
}

/* Encoded as text, because epoch seconds in a double lose microsecond precision far from 1970. */
static json_t *encode_timestamp(int64_t microseconds) {
    char text[RGMA_DATETIME_SIZE];
    return rgma_format_time(text, microseconds, RGMA_DATETIME) ? json_string(text) : NULL;
}

static json_t *encode_value(const rgma_value *value, const char **reason) {
    *reason = "type is not a valid rgma_type";
    switch (value->type) {
    case RGMA_NULL:
        return json_null();
    case RGMA_INTEGER:
        return json_integer(value->integer);
    case RGMA_BOOLEAN:
        return json_boolean(value->integer);
    case RGMA_DOUBLE:
        *reason = "a double must be finite";
        return json_real(value->real);
    case RGMA_TEXT:
        *reason = "text must be UTF-8";
        return json_stringn(value->text, value->length);
    case RGMA_TIMESTAMP:
        *reason = "a timestamp must be in the years 1 to 9999";
        return encode_timestamp(value->integer);
    }
    return NULL;
}

/* On failure, `*index` is the index of the invalid value and `*reason` describes the error. */
static json_t *encode_list(const rgma_value *values, size_t count, size_t *index, const char **reason) {
    json_t *list = json_array();
    *reason = "out of memory";
    for (*index = 0; *index < count; ++*index)
        if (json_array_append_new(list, encode_value(&values[*index], reason))) {
            json_decref(list);
            return NULL;
        }
    return list;
}

json_t *rgma_encode_params(const rgma_value *params, size_t count, rgma_error *error) {
    size_t index = 0;
    const char *reason = "params is NULL";
    json_t *list = count && !params ? NULL : encode_list(params, count, &index, &reason);
    if (!list)
        rgma_set_error(error, "bad_params", "param %zu: %s", index, reason);
    return list;
}

static bool add_column_names(json_t *content, const rgma_vector *vector, rgma_error *error) {
    json_t *names = json_array();
    if (json_object_set_new(content, "columns", names))
        return rgma_set_memory_error(error);
    for (size_t index = 0; index < vector->column_count; index++)
        if (json_array_append_new(names, json_string(vector->columns[index])))
            return rgma_set_error(error, "bad_request", "the name of column %zu must be UTF-8 text", index);
    return true;
}

static bool add_rows(json_t *content, const rgma_vector *vector, rgma_error *error) {
    json_t *rows = json_array();
    if (json_object_set_new(content, "rows", rows))
        return rgma_set_memory_error(error);
    for (size_t row = 0; row < vector->row_count; row++) {
        size_t column;
        const char *reason;
        json_t *values =
            encode_list(vector->values + row * vector->column_count, vector->column_count, &column, &reason);
        if (!values) {
            rgma_set_error(error, "bad_value", "row %zu, value %zu: %s", row, column, reason);
            error->row = (int64_t)row;
            if (vector->columns && column < vector->column_count)
                snprintf(error->column, sizeof error->column, "%s", vector->columns[column]);
            return false;
        }
        if (json_array_append_new(rows, values))
            return rgma_set_memory_error(error);
    }
    return true;
}

json_t *rgma_encode_vector(const rgma_vector *vector, rgma_error *error) {
    if (!vector || (vector->row_count && !(vector->values && vector->column_count))) {
        rgma_set_error(error, "bad_request",
                       "vector must not be NULL, and needs values and column_count if row_count > 0");
        return NULL;
    }
    json_t *content = json_object();
    if ((!vector->columns || add_column_names(content, vector, error)) && add_rows(content, vector, error))
        return content;
    json_decref(content);
    return NULL;
}
