/* Result iteration. A large result stays on the servlet, and is fetched on demand from the first unread row. */
#include <inttypes.h>
#include <stdlib.h>

#include "internal.h"

struct rgma_rows {
    rgma_grid *grid;
    json_t *first_frame, *columns, *frame;
    json_t *pending_frames; /* Frames received after `frame`, not yet unpacked. */
    rgma_column *unpacked_columns;
    size_t frame_row_count, frame_row_index;
    int64_t returned_count, total_count;
    rgma_value values[];
};

/* Steals `frame`. */
static bool unpack_frame(rgma_rows *rows, json_t *frame, rgma_error *error) {
    size_t count = (size_t)json_integer_value(json_object_get(frame, "count"));
    const json_t *packed = json_object_get(frame, "packed");
    json_decref(rows->frame);
    rows->frame = frame;
    rows->frame_row_count = rows->frame_row_index = 0;
    for (size_t index = 0; count && index < rgma_column_count(rows); index++)
        if (!rgma_column_unpack(&rows->unpacked_columns[index], json_array_get(packed, index), count, error)) {
            json_array_clear(rows->pending_frames); /* Later frames must not be read after a lost one. */
            json_decref(rows->frame);
            rows->frame = NULL;
            return false;
        }
    rows->frame_row_count = count;
    return true;
}

rgma_rows *rgma_rows_create(rgma_grid *grid, json_t *frame, json_t *columns, rgma_error *error) {
    json_t *total_field = json_object_get(frame, columns ? "count" : "total");
    if (!columns)
        columns = json_object_get(frame, "columns");
    rgma_rows *rows = total_field ? calloc(1, sizeof *rows + json_array_size(columns) * sizeof(rgma_value)) : NULL;
    if (!rows) {
        if (total_field)
            rgma_set_memory_error(error);
        else
            rgma_set_error(error, "bad_url", "%s did not return a servlet response", grid->endpoint.url);
        json_decref(frame);
        return NULL;
    }
    rows->grid = rgma_grid_retain(grid);
    rows->first_frame = frame;
    rows->columns = json_incref(columns);
    rows->total_count = json_integer_value(total_field);
    rows->pending_frames = json_array();
    rows->unpacked_columns = calloc(json_array_size(columns) + 1, sizeof *rows->unpacked_columns);
    if (rows->pending_frames && rows->unpacked_columns ? unpack_frame(rows, json_incref(frame), error)
                                                       : rgma_set_memory_error(error))
        return rows;
    rgma_rows_close(rows);
    return NULL;
}

static json_t *fetch_frame(rgma_rows *rows, rgma_error *error) {
    if (json_array_size(rows->pending_frames))
        return rgma_pop_frame(rows->grid, rows->pending_frames, error);
    char *path = rgma_format_string("answers/%s?row=%" PRId64, rgma_get_string(rows->first_frame, "answer"),
                                    rows->returned_count);
    json_t *frame =
        rgma_send_request(rows->grid, &(rgma_request){.method = "GET", .path = path}, rows->pending_frames, error);
    free(path);
    return frame;
}

static bool load_next_frame(rgma_rows *rows, rgma_error *error) {
    if (json_is_true(json_object_get(rows->frame, "end")) || !rgma_get_string(rows->first_frame, "answer"))
        return rgma_set_error(error, "incomplete", "the result ended after %" PRId64 " of its %" PRId64 " rows",
                              rows->returned_count, rows->total_count);
    rgma_retry_state retry_state = {0};
    json_t *frame;
    do
        frame = fetch_frame(rows, error);
    while (!frame && rgma_should_retry(rows->grid, &retry_state, error));
    return frame && unpack_frame(rows, frame, error);
}

rgma_step rgma_next(rgma_rows *rows, const rgma_value **row, rgma_error *error) {
    *row = NULL;
    if (rows->returned_count == rows->total_count)
        return RGMA_END;
    while (rows->frame_row_index == rows->frame_row_count)
        if (!load_next_frame(rows, error))
            return RGMA_FAILED;
    for (size_t index = 0, count = rgma_column_count(rows); index < count; index++)
        rows->values[index] = *rgma_column_get_value(&rows->unpacked_columns[index], rows->frame_row_index);
    rows->frame_row_index++;
    rows->returned_count++;
    *row = rows->values;
    return RGMA_ROW;
}

int64_t rgma_row_count(const rgma_rows *rows) { return rows->total_count; }

size_t rgma_column_count(const rgma_rows *rows) { return json_array_size(rows->columns); }

const char *rgma_column_name(const rgma_rows *rows, size_t index) {
    return rgma_get_string(json_array_get(rows->columns, index), "name");
}

const char *rgma_column_type(const rgma_rows *rows, size_t index) {
    return rgma_get_string(json_array_get(rows->columns, index), "type");
}

const char *rgma_warning(const rgma_rows *rows, size_t index) {
    return json_string_value(json_array_get(json_object_get(rows->first_frame, "warnings"), index));
}

const char *rgma_missing_site(const rgma_rows *rows, size_t index) {
    return json_string_value(json_array_get(json_object_get(rows->first_frame, "missing"), index));
}

void rgma_rows_close(rgma_rows *rows) {
    if (!rows)
        return;
    for (size_t index = 0; rows->unpacked_columns && index < rgma_column_count(rows); index++)
        rgma_column_free(&rows->unpacked_columns[index]);
    free(rows->unpacked_columns);
    json_decref(rows->pending_frames);
    json_decref(rows->first_frame);
    json_decref(rows->frame);
    json_decref(rows->columns);
    rgma_grid_close(rows->grid);
    free(rows);
}
