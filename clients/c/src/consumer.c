/* Continuous queries. The client sends its cursor with every pop, so a lost response loses no tuples. */
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "internal.h"

#define MAX_POLL_SECONDS 20.0
/* After an empty poll, the next may be this long. The servlet then sends keep-alives, within the default timeout. */
#define MAX_IDLE_POLL_SECONDS 1200.0
#define RESPONSE_MARGIN_SECONDS 15.0

struct rgma_consumer {
    rgma_grid *grid;
    pid_t owner_pid;
    char session_token[RGMA_ID_SIZE];
    json_t *definition;
    json_t *open_response; /* Contains the consumer's id and columns. */
    json_t *cursor;
    json_t *skip_cursor; /* The cursor after the tuple that failed the last pop. */
};

/* Steals `value`. */
static void replace_json(json_t **target, json_t *value) {
    json_decref(*target);
    *target = value;
}

static char *build_path(const rgma_consumer *consumer, const char *action) {
    return rgma_format_string("consumers/%s/%s", rgma_get_string(consumer->open_response, "id"), action);
}

/* Steals `content`. */
static json_t *send_post(rgma_grid *grid, const char *path, json_t *content, double idle_timeout, rgma_error *error) {
    char *body = rgma_serialize_json(content, error);
    rgma_request request = {.method = "POST", .path = path, .body = body, .idle_timeout = idle_timeout};
    json_t *response = body ? rgma_send_request(grid, &request, NULL, error) : NULL;
    free(body);
    return response;
}

/* Steals `response`. */
static bool store_open_response(rgma_consumer *consumer, json_t *response, rgma_error *error) {
    if (!response)
        return false;
    if (!rgma_get_string(response, "id") || !rgma_get_string(response, "cursor")) {
        json_decref(response);
        return rgma_set_error(error, "bad_url", "%s did not return a servlet response", consumer->grid->endpoint.url);
    }
    replace_json(&consumer->open_response, response);
    replace_json(&consumer->cursor, json_incref(json_object_get(response, "cursor")));
    return true;
}

static bool open_consumer(rgma_consumer *consumer, const rgma_query *query, rgma_consumer_options options,
                          rgma_error *error) {
    if (query && (query->until || query->allow_partial))
        return rgma_set_error(error, "bad_request", "until and allow_partial are not supported for continuous queries");
    json_t *fields;
    if (!rgma_generate_hex(consumer->session_token, sizeof consumer->session_token, error) ||
        !(fields = rgma_encode_query(query, error)))
        return false;
    json_t *option_fields = json_pack("{s:s, s:s*, s:s*, s:b, s:s*, s:s*, s:b}", "holder", consumer->session_token,
                                      "name", options.name, "cursor", options.cursor, "snapshot", options.snapshot,
                                      "termination_interval", options.termination_interval, "max_lag", options.max_lag,
                                      "replace", options.replace);
    consumer->definition = rgma_merge_objects(fields, option_fields);
    json_t *response =
        rgma_send_with_retries(consumer->grid, "POST", "consumers", json_incref(consumer->definition), error);
    return store_open_response(consumer, response, error);
}

rgma_consumer *rgma_continuous(rgma_grid *grid, const rgma_query *query, const rgma_consumer_options *options,
                               rgma_error *error) {
    rgma_consumer *consumer = calloc(1, sizeof *consumer);
    if (!consumer) {
        rgma_set_memory_error(error);
        return NULL;
    }
    consumer->grid = rgma_grid_retain(grid);
    consumer->owner_pid = getpid();
    if (open_consumer(consumer, query, options ? *options : (rgma_consumer_options){0}, error))
        return consumer;
    rgma_consumer_close(consumer);
    return NULL;
}

/* Recreates an unnamed consumer that expired, since no background thread sends heartbeats. Fails with `gap` if the
 * tuples after its cursor are no longer retained. */
static bool reopen_consumer(rgma_consumer *consumer, rgma_error *error) {
    json_t *start_position = json_pack("{s:O, s:n, s:b}", "cursor", consumer->cursor, "since", "snapshot", 0);
    json_t *content = rgma_merge_objects(json_copy(consumer->definition), start_position);
    return store_open_response(consumer,
                               send_post(consumer->grid, "consumers", content, RESPONSE_MARGIN_SECONDS, error), error);
}

static json_t *send_pop(rgma_consumer *consumer, size_t max_count, double poll_timeout, rgma_error *error) {
    bool is_idle = poll_timeout > MAX_POLL_SECONDS;
    char *path = build_path(consumer, is_idle ? "pop?keep_alive=true" : "pop");
    json_t *content = json_pack("{s:s, s:O, s:f, s:I}", "holder", consumer->session_token, "cursor", consumer->cursor,
                                "wait", poll_timeout, "max_count",
                                (json_int_t)(max_count < INT32_MAX ? max_count : INT32_MAX));
    double idle_timeout = is_idle ? 0 : poll_timeout + RESPONSE_MARGIN_SECONDS;
    json_t *frame = send_post(consumer->grid, path, content, idle_timeout, error);
    free(path);
    return frame;
}

static rgma_rows *fetch_rows(rgma_consumer *consumer, size_t max_count, double poll_timeout, rgma_error *error) {
    json_t *frame = send_pop(consumer, max_count, poll_timeout, error);
    if (!frame && rgma_has_code(error, "unknown_consumer") && !rgma_get_string(consumer->definition, "name")) {
        if (!reopen_consumer(consumer, error))
            return NULL;
        frame = send_pop(consumer, max_count, poll_timeout, error);
    }
    if (!frame) {
        if (!error->temporary && !rgma_has_code(error, "gap"))
            consumer->skip_cursor = json_incref(json_object_get(consumer->grid->servlet_error, "cursor"));
        return NULL;
    }
    rgma_rows *rows =
        rgma_rows_create(consumer->grid, frame, json_object_get(consumer->open_response, "columns"), error);
    if (rows && rgma_get_string(frame, "cursor"))
        replace_json(&consumer->cursor, json_incref(json_object_get(frame, "cursor")));
    return rows;
}

rgma_rows *rgma_pop(rgma_consumer *consumer, size_t max_count, double timeout, rgma_error *error) {
    double deadline = timeout >= 0 ? rgma_get_monotonic_time() + timeout : INFINITY;
    double max_poll_timeout = MAX_POLL_SECONDS;
    unsigned failure_count = 0;
    bool has_token_changed;
    replace_json(&consumer->skip_cursor, NULL);
    do {
        rgma_rows *rows = fetch_rows(consumer, max_count,
                                     fmin(fmax(deadline - rgma_get_monotonic_time(), 0), max_poll_timeout), error);
        if (rows ? rgma_row_count(rows) > 0 : !error->temporary)
            return rows;
        has_token_changed = !rows && !failure_count && rgma_has_code(error, "token_changed");
        failure_count = rows ? 0 : failure_count + 1;
        max_poll_timeout = rows ? MAX_IDLE_POLL_SECONDS : MAX_POLL_SECONDS;
        if (failure_count && !has_token_changed)
            rgma_back_off(consumer->grid, failure_count - 1, deadline);
        rgma_rows_close(rows);
    } while (has_token_changed || rgma_get_monotonic_time() < deadline);
    return rgma_rows_create(consumer->grid, json_pack("{s:i}", "count", 0),
                            json_object_get(consumer->open_response, "columns"), error);
}

const char *rgma_cursor(const rgma_consumer *consumer) { return json_string_value(consumer->cursor); }

bool rgma_skip_failed_tuple(rgma_consumer *consumer) {
    if (!json_is_string(consumer->skip_cursor))
        return false;
    replace_json(&consumer->cursor, consumer->skip_cursor);
    consumer->skip_cursor = NULL;
    return true;
}

static bool send_action(rgma_consumer *consumer, const char *action, json_t *cursor, rgma_error *error) {
    char *path = build_path(consumer, action);
    json_t *content = json_pack("{s:s, s:O*}", "holder", consumer->session_token, "cursor", cursor);
    json_t *response = rgma_send_with_retries(consumer->grid, "POST", path, content, error);
    bool is_acknowledged = response;
    json_decref(response);
    free(path);
    return is_acknowledged;
}

bool rgma_commit(rgma_consumer *consumer, rgma_error *error) {
    return send_action(consumer, "commit", consumer->cursor, error);
}

bool rgma_consumer_show_sign_of_life(rgma_consumer *consumer, rgma_error *error) {
    return send_action(consumer, "heartbeat", NULL, error);
}

void rgma_consumer_close(rgma_consumer *consumer) {
    if (!consumer)
        return;
    if (consumer->open_response && consumer->owner_pid == getpid()) { /* A forked child must not close it. */
        char *path = build_path(consumer, "close");
        rgma_send_best_effort(consumer->grid, "POST", path, json_pack("{s:s}", "holder", consumer->session_token));
        free(path);
    }
    json_decref(consumer->definition);
    json_decref(consumer->open_response);
    json_decref(consumer->cursor);
    json_decref(consumer->skip_cursor);
    rgma_grid_close(consumer->grid);
    free(consumer);
}
