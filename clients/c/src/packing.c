/* Encodes a vector as msgpack: plain rows if it is small, else the packed columns of rgma/codec/packed_columns.py. */
#include <endian.h>
#include <string.h>

#include "internal.h"

/* Up to this many rows, packed columns cost the client and the servlet more than they save. */
#define MAX_PLAIN_ROWS 16

static const char *const TYPE_NAMES[] = {
    [RGMA_NULL] = "integer",    [RGMA_INTEGER] = "integer", [RGMA_DOUBLE] = "double",
    [RGMA_BOOLEAN] = "boolean", [RGMA_TEXT] = "text",       [RGMA_TIMESTAMP] = "timestamp"};

typedef struct column_buffer {
    rgma_type type;
    msgpack_sbuffer data, nulls;
} column_buffer;

static bool is_utf8(const char *text, size_t length) {
    json_t *string = json_stringn(text, length);
    bool is_valid = string;
    json_decref(string);
    return is_valid;
}

static bool append_word(msgpack_sbuffer *buffer, uint64_t bits) {
    bits = htole64(bits);
    return !msgpack_sbuffer_write(buffer, (const char *)&bits, sizeof bits);
}

static bool append_text(msgpack_sbuffer *buffer, const char *text, size_t length) {
    return text && !memchr(text, '\0', length) && !(length && msgpack_sbuffer_write(buffer, text, length)) &&
           !msgpack_sbuffer_write(buffer, "", 1);
}

static bool append_value(column_buffer *column, const rgma_value *value, size_t row) {
    if (value->type == RGMA_NULL)
        return append_word(&column->nulls, row) &&
               (column->type == RGMA_TEXT ? append_text(&column->data, "", 0) : append_word(&column->data, 0));
    if (value->type != column->type)
        return false;
    switch (value->type) {
    case RGMA_TEXT:
        return append_text(&column->data, value->text, value->length);
    case RGMA_DOUBLE:
        return append_word(&column->data, (rgma_word){.real = value->real}.bits);
    case RGMA_BOOLEAN:
        return append_word(&column->data, value->integer != 0);
    case RGMA_INTEGER:
    case RGMA_TIMESTAMP:
        return append_word(&column->data, (uint64_t)value->integer);
    default:
        return false;
    }
}

static bool pack_text(msgpack_packer *packer, const char *text) {
    return text && is_utf8(text, strlen(text)) && !msgpack_pack_str_with_body(packer, text, strlen(text));
}

static bool pack_bytes(msgpack_packer *packer, const char *name, const char *data, size_t size) {
    return size <= UINT32_MAX && pack_text(packer, name) && !msgpack_pack_bin_with_body(packer, data ? data : "", size);
}

/* Returns the type of the column's first value that is not NULL. */
static rgma_type get_column_type(const rgma_vector *vector, size_t index) {
    rgma_type type = RGMA_NULL;
    for (size_t row = 0; row < vector->row_count && type == RGMA_NULL; row++)
        type = vector->values[row * vector->column_count + index].type;
    return type;
}

static bool pack_column(msgpack_packer *packer, const rgma_vector *vector, size_t index) {
    const rgma_value *values = vector->values + index;
    column_buffer column = {.type = get_column_type(vector, index)};
    bool is_packed = true;
    for (size_t row = 0; row < vector->row_count && is_packed; row++)
        is_packed = append_value(&column, &values[row * vector->column_count], row);
    if (is_packed && column.type == RGMA_TEXT) /* Drop the separator after the last string. */
        is_packed = is_utf8(column.data.data, --column.data.size);
    is_packed = is_packed && !msgpack_pack_map(packer, 3) && pack_text(packer, "type") &&
                pack_text(packer, TYPE_NAMES[column.type]) &&
                pack_bytes(packer, "data", column.data.data, column.data.size) &&
                pack_bytes(packer, "nulls", column.nulls.data, column.nulls.size);
    msgpack_sbuffer_destroy(&column.data);
    msgpack_sbuffer_destroy(&column.nulls);
    return is_packed;
}

static bool pack_column_names(msgpack_packer *packer, const rgma_vector *vector) {
    bool is_packed = !(vector->columns ? msgpack_pack_array(packer, vector->column_count) : msgpack_pack_nil(packer));
    for (size_t index = 0; is_packed && vector->columns && index < vector->column_count; index++)
        is_packed = pack_text(packer, vector->columns[index]);
    return is_packed;
}

static bool pack_columns(msgpack_packer *packer, const rgma_vector *vector) {
    bool is_packed = pack_text(packer, "packed") && !msgpack_pack_array(packer, vector->column_count);
    for (size_t index = 0; is_packed && index < vector->column_count; index++)
        is_packed = pack_column(packer, vector, index);
    return is_packed;
}

/* Fails for a value whose outcome could differ from that in a packed column. */
static bool pack_plain_value(msgpack_packer *packer, const rgma_value *value, rgma_type column_type) {
    if (value->type == RGMA_NULL)
        return !msgpack_pack_nil(packer);
    if (value->type != column_type)
        return false;
    switch (value->type) {
    case RGMA_TEXT:
        return value->text && !memchr(value->text, '\0', value->length) && is_utf8(value->text, value->length) &&
               !msgpack_pack_str_with_body(packer, value->text, value->length);
    case RGMA_DOUBLE:
        return !msgpack_pack_double(packer, value->real);
    case RGMA_BOOLEAN:
        return !(value->integer ? msgpack_pack_true(packer) : msgpack_pack_false(packer));
    case RGMA_INTEGER:
        return !msgpack_pack_int64(packer, value->integer);
    default:
        return false;
    }
}

static bool pack_rows(msgpack_packer *packer, const rgma_vector *vector) {
    const rgma_value *value = vector->values;
    bool is_packed = pack_text(packer, "rows") && !msgpack_pack_array(packer, vector->row_count);
    for (size_t row = 0; is_packed && row < vector->row_count; row++) {
        is_packed = !msgpack_pack_array(packer, vector->column_count);
        for (size_t index = 0; is_packed && index < vector->column_count; index++)
            is_packed = pack_plain_value(packer, value++, get_column_type(vector, index));
    }
    return is_packed;
}

static bool pack_tuples(msgpack_packer *packer, msgpack_sbuffer *body, const rgma_vector *vector) {
    size_t start_size = body->size;
    /* The body for a caller's key never changes, because the servlet recognizes a repeat by its digest. */
    if (!vector->key && vector->row_count <= MAX_PLAIN_ROWS && pack_rows(packer, vector))
        return true;
    body->size = start_size;
    return pack_columns(packer, vector);
}

char *rgma_pack_vector(const rgma_vector *vector, size_t *size) {
    msgpack_sbuffer body = {0};
    msgpack_packer packer;
    msgpack_packer_init(&packer, &body, msgpack_sbuffer_write);
    bool is_packed = vector && vector->values && vector->row_count && vector->column_count &&
                     !msgpack_pack_map(&packer, 2) && pack_text(&packer, "columns") &&
                     pack_column_names(&packer, vector) && pack_tuples(&packer, &body, vector);
    *size = is_packed ? body.size : 0;
    if (is_packed)
        return msgpack_sbuffer_release(&body);
    msgpack_sbuffer_destroy(&body);
    return NULL;
}
