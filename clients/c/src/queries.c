/* Statements, and latest and history queries. */
#include "internal.h"

json_t *rgma_merge_objects(json_t *object, json_t *extra_fields) {
    if (json_object_update(object, extra_fields)) {
        json_decref(object);
        object = NULL;
    }
    json_decref(extra_fields);
    return object;
}

json_t *rgma_encode_query(const rgma_query *query, rgma_error *error) {
    json_t *fields = query ? json_pack("{s:s, s:s*}", "sql", query->sql, "since", query->since) : NULL;
    if (!fields) {
        rgma_set_error(error, "bad_request", "sql must not be NULL, and sql and since must be UTF-8");
        return NULL;
    }
    if (!json_object_set_new(fields, "params", rgma_encode_params(query->params, query->param_count, error)))
        return fields;
    json_decref(fields);
    return NULL;
}

/* Steals `content`. Frames after the first are fetched on demand. */
static rgma_rows *request_rows(rgma_grid *grid, const char *path, json_t *content, rgma_error *error) {
    json_t *first_frame = rgma_send_with_retries(
        grid, "POST", path, rgma_merge_objects(content, json_pack("{s:b}", "first_frame_only", 1)), error);
    return first_frame ? rgma_rows_create(grid, first_frame, NULL, error) : NULL;
}

rgma_rows *rgma_execute(rgma_grid *grid, const char *sql, const rgma_value *params, size_t count, rgma_error *error) {
    char key[RGMA_KEY_SIZE];
    if (!rgma_generate_hex(key, sizeof key, error))
        return NULL;
    json_t *fields = rgma_encode_query(&(rgma_query){.sql = sql, .params = params, .param_count = count}, error);
    return fields ? request_rows(grid, "sql", rgma_merge_objects(fields, json_pack("{s:s}", "key", key)), error) : NULL;
}

static rgma_rows *run_query(rgma_grid *grid, const char *type, const rgma_query *query, rgma_error *error) {
    json_t *fields = rgma_encode_query(query, error);
    if (!fields)
        return NULL;
    json_t *option_fields =
        json_pack("{s:s, s:s*, s:b}", "type", type, "until", query->until, "allow_partial", query->allow_partial);
    return request_rows(grid, "query", rgma_merge_objects(fields, option_fields), error);
}

rgma_rows *rgma_latest(rgma_grid *grid, const rgma_query *query, rgma_error *error) {
    return run_query(grid, "latest", query, error);
}

rgma_rows *rgma_history(rgma_grid *grid, const rgma_query *query, rgma_error *error) {
    return run_query(grid, "history", query, error);
}
