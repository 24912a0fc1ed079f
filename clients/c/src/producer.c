/* Producers: table declarations and idempotent inserts. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "internal.h"

/* An encoded insert request, with the headers that make its retries idempotent. */
typedef struct pending_insert {
    char *path, *body;
    size_t packed_size;
    struct curl_slist *headers;
    bool is_in_doubt;
} pending_insert;

struct rgma_producer {
    rgma_grid *grid;
    pid_t owner_pid;
    char *path;
    json_t *definition; /* Used to recreate the producer if the servlet no longer has it. */
    /* Maps each table's path to a random idempotency key and its next sequence number. Reset after a fork, or the
     * child's inserts would be deduplicated as retries of the parent's. */
    json_t *sequences;
    pid_t sequences_pid;
    pending_insert last_insert; /* Retained while its outcome is unknown. */
};

static void clear_insert(pending_insert *insert) {
    free(insert->path);
    free(insert->body);
    curl_slist_free_all(insert->headers);
    *insert = (pending_insert){0};
}

/* Steals `response`. */
static bool store_definition(rgma_producer *producer, json_t *response) {
    if (!response)
        return false;
    json_object_del(response, "id");
    json_decref(producer->definition);
    producer->definition = response;
    return true;
}

rgma_producer *rgma_producer_open(rgma_grid *grid, const rgma_producer_options *user_options, rgma_error *error) {
    rgma_producer_options options = user_options ? *user_options : (rgma_producer_options){0};
    char seed[RGMA_ID_SIZE];
    if (!rgma_generate_hex(seed, sizeof seed, error))
        return NULL;
    char *path = rgma_format_string("producers/%s", seed);
    json_t *definition =
        json_pack("{s:s*, s:s*, s:s*, s:s*, s:b}", "kind", options.kind, "name", options.name, "termination_interval",
                  options.termination_interval, "store", options.store, "replace", options.replace);
    json_t *response = rgma_send_with_retries(grid, "PUT", path, definition, error);
    free(path);
    if (!response)
        return NULL;
    const char *id = rgma_get_string(response, "id");
    rgma_producer *producer = calloc(1, sizeof *producer);
    if (id && producer && (producer->path = rgma_format_string("producers/%s", id))) {
        producer->grid = rgma_grid_retain(grid);
        producer->owner_pid = getpid();
        store_definition(producer, response);
        return producer;
    }
    if (id)
        rgma_set_memory_error(error);
    else
        rgma_set_error(error, "bad_url", "%s did not return a servlet response", grid->endpoint.url);
    free(producer);
    json_decref(response);
    return NULL;
}

static bool reopen_producer(rgma_producer *producer, rgma_error *error) {
    char *body = rgma_serialize_json(json_incref(producer->definition), error);
    rgma_request request = {.method = "PUT", .path = producer->path, .body = body};
    json_t *response = body ? rgma_send_request(producer->grid, &request, NULL, error) : NULL;
    bool is_open = response;
    json_decref(response);
    free(body);
    return is_open;
}

static json_t *send_or_reopen(rgma_producer *producer, const rgma_request *request, bool *is_in_doubt,
                              rgma_error *error) {
    json_t *response = rgma_send_request(producer->grid, request, NULL, error);
    *is_in_doubt |= producer->grid->was_resent;
    /* The producer may have expired, or a restore from backup may have lost its later declarations. */
    if (!response && (rgma_has_code(error, "unknown_producer") || rgma_has_code(error, "not_declared")) &&
        reopen_producer(producer, error))
        response = rgma_send_request(producer->grid, request, NULL, error);
    *is_in_doubt |= producer->grid->was_resent || (!response && error->temporary);
    return response;
}

static json_t *send_with_retries(rgma_producer *producer, const rgma_request *request, bool *is_in_doubt,
                                 rgma_error *error) {
    rgma_retry_state retry_state = {0};
    json_t *response;
    do
        response = send_or_reopen(producer, request, is_in_doubt, error);
    while (!response && rgma_should_retry(producer->grid, &retry_state, error));
    return response;
}

/* Steals `content`. */
static bool update_producer(rgma_producer *producer, const char *method, const char *path, json_t *content,
                            rgma_error *error) {
    char *body = rgma_serialize_json(content, error);
    rgma_request request = {.method = method, .path = path, .body = body};
    bool is_updated = body && store_definition(producer, send_with_retries(producer, &request, &(bool){false}, error));
    free(body);
    return is_updated;
}

static char *build_table_path(const rgma_producer *producer, const char *table, const char *suffix, rgma_error *error) {
    if (!table || !*table) {
        rgma_set_error(error, "bad_request", "table must not be NULL or empty");
        return NULL;
    }
    char *escaped = curl_easy_escape(NULL, table, 0);
    char *path = escaped ? rgma_format_string("%s/tables/%s%s", producer->path, escaped, suffix) : NULL;
    curl_free(escaped);
    if (!path)
        rgma_set_memory_error(error);
    return path;
}

static json_t *encode_declaration(rgma_declaration declaration) {
    return json_pack("{s:s*, s:s*, s:s*, s:s*, s:s*, s:s*, s:s*}", "predicate", declaration.predicate, "create",
                     declaration.create, "cleanup", declaration.cleanup, "cleanup_interval",
                     declaration.cleanup_interval, "history_retention", declaration.history_retention,
                     "latest_retention", declaration.latest_retention, "store", declaration.store);
}

bool rgma_declare_table(rgma_producer *producer, const char *table, const rgma_declaration *user_declaration,
                        rgma_error *error) {
    rgma_declaration declaration = user_declaration ? *user_declaration : (rgma_declaration){0};
    char *path = build_table_path(producer, table, "", error);
    bool is_declared = path && update_producer(producer, "PUT", path, encode_declaration(declaration), error);
    free(path);
    return is_declared;
}

bool rgma_undeclare_table(rgma_producer *producer, const char *table, rgma_error *error) {
    char *path = build_table_path(producer, table, "", error);
    bool is_undeclared = path && update_producer(producer, "DELETE", path, json_object(), error);
    free(path);
    return is_undeclared;
}

bool rgma_producer_show_sign_of_life(rgma_producer *producer, rgma_error *error) {
    return update_producer(producer, "PATCH", producer->path, json_object(), error);
}

/* Frees `header`. */
static bool add_header(pending_insert *insert, char *header, rgma_error *error) {
    struct curl_slist *headers = header ? curl_slist_append(insert->headers, header) : NULL;
    free(header);
    if (headers)
        insert->headers = headers;
    return headers || rgma_set_memory_error(error);
}

static bool add_key_header(pending_insert *insert, const char *key, rgma_error *error) {
    if (!*key)
        return rgma_set_error(error, "bad_key", "key must not be empty");
    char *escaped = curl_easy_escape(NULL, key, 0);
    bool is_added = add_header(insert, escaped ? rgma_format_string("Idempotency-Key: %s", escaped) : NULL, error);
    curl_free(escaped);
    return is_added;
}

static bool add_sequence_headers(rgma_producer *producer, pending_insert *insert, rgma_error *error) {
    if (!producer->sequences || producer->sequences_pid != getpid()) {
        json_decref(producer->sequences);
        producer->sequences = json_object();
        producer->sequences_pid = getpid();
    }
    if (!json_object_get(producer->sequences, insert->path)) {
        char key[RGMA_KEY_SIZE];
        if (!rgma_generate_hex(key, sizeof key, error))
            return false;
        if (json_object_set_new(producer->sequences, insert->path, json_pack("{s:s, s:i}", "key", key, "number", 0)))
            return rgma_set_memory_error(error);
    }
    json_t *sequence = json_object_get(producer->sequences, insert->path);
    json_t *counter = json_object_get(sequence, "number");
    int64_t sequence_number = json_integer_value(counter);
    json_integer_set(counter, sequence_number + 1);
    return add_key_header(insert, rgma_get_string(sequence, "key"), error) &&
           add_header(insert, rgma_format_string("Rgma-Sequence: %" PRId64, sequence_number), error);
}

static bool encode_body(pending_insert *insert, const rgma_vector *vector, rgma_error *error) {
    json_t *content;
    return (insert->body = rgma_pack_vector(vector, &insert->packed_size)) ||
           ((content = rgma_encode_vector(vector, error)) && (insert->body = rgma_serialize_json(content, error)));
}

static bool prepare_insert(rgma_producer *producer, const char *table, const rgma_vector *vector, rgma_error *error) {
    pending_insert *insert = &producer->last_insert;
    return add_header(insert, rgma_format_string("Rgma-Time: %" PRId64, rgma_get_epoch_microseconds()), error) &&
           (insert->path = build_table_path(producer, table, "/tuples", error)) && encode_body(insert, vector, error) &&
           (vector->key ? add_key_header(insert, vector->key, error) : add_sequence_headers(producer, insert, error));
}

/* These errors occur before deduplication, so they do not show whether an earlier attempt was stored. */
static bool is_rejected_before_deduplication(const rgma_grid *grid, const rgma_error *error) {
    bool is_proxy_size_limit = rgma_has_code(error, "too_large") && !grid->servlet_error;
    return is_proxy_size_limit || rgma_has_code(error, "unauthorized") || rgma_has_code(error, "no_token") ||
           rgma_has_code(error, "bad_url") || rgma_has_code(error, "bad_certificate");
}

static bool send_insert(rgma_producer *producer, rgma_error *error) {
    pending_insert *insert = &producer->last_insert;
    rgma_request request = {.method = "POST",
                            .path = insert->path,
                            .body = insert->body,
                            .packed_size = insert->packed_size,
                            .headers = insert->headers};
    json_t *response = send_with_retries(producer, &request, &insert->is_in_doubt, error);
    bool is_stored = json_object_get(response, "stored");
    if (response && !is_stored)
        rgma_set_error(error, "bad_url", "%s did not return a servlet response", producer->grid->endpoint.url);
    json_decref(response);
    if (!is_stored && !error->temporary && insert->is_in_doubt &&
        is_rejected_before_deduplication(producer->grid, error)) {
        rgma_error rejection = *error;
        rgma_set_temporary_error(error, rejection.code, "%s; an earlier attempt may have been stored",
                                 rejection.message);
    }
    if (is_stored || !error->temporary)
        clear_insert(insert);
    return is_stored;
}

bool rgma_insert(rgma_producer *producer, const char *table, const rgma_vector *vector, rgma_error *error) {
    clear_insert(&producer->last_insert);
    if (prepare_insert(producer, table, vector, error))
        return send_insert(producer, error);
    clear_insert(&producer->last_insert);
    error->temporary = false; /* Nothing was sent, and there is no request to retry. */
    return false;
}

bool rgma_insert_again(rgma_producer *producer, rgma_error *error) {
    if (!producer->last_insert.body)
        return rgma_set_error(error, "bad_request", "the last insert did not fail with a temporary error");
    return send_insert(producer, error);
}

void rgma_producer_close(rgma_producer *producer) {
    if (!producer)
        return;
    if (producer->owner_pid == getpid()) /* A forked child must not close its parent's producer. */
        rgma_send_best_effort(producer->grid, "PATCH", producer->path, json_pack("{s:s}", "state", "closed"));
    clear_insert(&producer->last_insert);
    json_decref(producer->definition);
    json_decref(producer->sequences);
    rgma_grid_close(producer->grid);
    free(producer->path);
    free(producer);
}
