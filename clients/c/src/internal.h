/* Internal declarations. A json_t argument is borrowed, unless its comment says that the function steals the reference.
 * Durations are in seconds. Functions with an `error` parameter set it when they return false or NULL. */
#ifndef RGMA_INTERNAL_H
#define RGMA_INTERNAL_H

#include <curl/curl.h>
#include <jansson.h>
#include <msgpack.h>
#include <sys/types.h>

#include "rgma.h"

/* errors.c. The setters always return false, so that a caller can return their result. */

bool rgma_set_error(rgma_error *error, const char *code, const char *format, ...) __attribute__((format(printf, 3, 4)));
bool rgma_set_temporary_error(rgma_error *error, const char *code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
bool rgma_set_servlet_error(rgma_error *error, const json_t *servlet_error);
bool rgma_set_memory_error(rgma_error *error);
bool rgma_has_code(const rgma_error *error, const char *code);

static inline const char *rgma_get_string(const json_t *object, const char *name) {
    return json_string_value(json_object_get(object, name));
}

/* system.c */

#define RGMA_KEY_SIZE 33
#define RGMA_ID_SIZE 17

double rgma_get_monotonic_time(void);
int64_t rgma_get_epoch_microseconds(void);
/* Writes size - 1 random hexadecimal digits and a NUL to `text`. `size` is at most RGMA_KEY_SIZE. */
bool rgma_generate_hex(char *text, size_t size, rgma_error *error);
/* Returns a string that the caller frees, or NULL if allocation fails. */
char *rgma_format_string(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* datetime.c */

#define RGMA_DATETIME_SIZE (sizeof "2000-01-01T00:00:00.000000Z")

typedef enum rgma_time_format { RGMA_DATE = 1, RGMA_TIME = 2, RGMA_DATETIME = RGMA_DATE | RGMA_TIME } rgma_time_format;

/* Writes ISO 8601 to `text` (RGMA_DATETIME_SIZE bytes). Returns the length, or 0 outside the years 1 to 9999. */
size_t rgma_format_time(char *text, int64_t microseconds, rgma_time_format format);

/* values.c */

json_t *rgma_encode_params(const rgma_value *params, size_t count, rgma_error *error);
json_t *rgma_encode_vector(const rgma_vector *vector, rgma_error *error);

/* packing.c */

typedef union rgma_word {
    uint64_t bits;
    int64_t integer;
    double real;
} rgma_word;

/* Returns a msgpack body that the caller frees, or NULL if `vector` cannot be packed, for example because a column has
 * mixed types. The caller then falls back to JSON. */
char *rgma_pack_vector(const rgma_vector *vector, size_t *size);

/* columns.c */

/* The values of one column in one frame. Text values and `indices` point into the frame. */
typedef struct rgma_column {
    rgma_value *values; /* One per row, or the dictionary if `indices` is set. */
    size_t count;
    const char *indices;
    char *time_strings;
} rgma_column;

bool rgma_column_unpack(rgma_column *column, const json_t *packed, size_t row_count, rgma_error *error);
const rgma_value *rgma_column_get_value(const rgma_column *column, size_t row);
void rgma_column_free(rgma_column *column);

/* frames.c */

/* Feeds `data` to `unpacker` and appends each complete frame to `frames`. Returns false on invalid input or allocation
 * failure. */
bool rgma_unpack_frames(msgpack_unpacker *unpacker, const char *data, size_t size, json_t *frames);

/* servlets.c: the URLs of a site's servlets, of which one is active. */

#define RGMA_SITE_HEADER "Rgma-Site"

typedef struct rgma_servlets {
    char **urls;
    size_t count, current_index;
    char *site_id; /* With several URLs, the site id from the first /health response. */
} rgma_servlets;

bool rgma_servlets_init(rgma_servlets *servlets, const char *url_list, rgma_error *error);
bool rgma_servlets_need_site_id(const rgma_servlets *servlets);
void rgma_servlets_set_site_id(rgma_servlets *servlets, const char *site_id);
/* Advances to the next URL if `error` shows that the current servlet is not the active one. */
void rgma_servlets_fail_over(rgma_servlets *servlets, const rgma_error *error);
void rgma_servlets_free(rgma_servlets *servlets);
bool rgma_is_loopback_url(const char *url);
bool rgma_is_https_url(const char *url);

/* endpoint.c: URL and token resolution. */

typedef struct rgma_endpoint {
    const char *url; /* rgma_endpoint_refresh sets `url` and `token` for the next request. */
    char *token;
    rgma_servlets servlets;
    char *token_file, *data_directory, *local_url;
    bool has_configured_token;
    bool is_token_ambient;     /* From BEARER_TOKEN or BEARER_TOKEN_FILE; the local servlet's token takes precedence. */
    double file_missing_since; /* Monotonic time since which the token file has been unreadable, or 0. */
} rgma_endpoint;

bool rgma_endpoint_init(rgma_endpoint *endpoint, const rgma_options *options, rgma_error *error);
bool rgma_endpoint_refresh(rgma_endpoint *endpoint, rgma_error *error);
/* Replaces an `unauthorized` error with a temporary one if token rotation may have caused it. */
void rgma_endpoint_detect_token_rotation(rgma_endpoint *endpoint, rgma_error *error);
void rgma_endpoint_free(rgma_endpoint *endpoint);
/* Returns `value`, else the environment variable `variable`, else NULL. An empty string counts as unset. */
const char *rgma_get_setting(const char *value, const char *variable);

/* grid.c */

struct rgma_grid {
    unsigned reference_count;
    rgma_endpoint endpoint;
    char *ca_file;
    bool has_ca_directory; /* Whether `ca_file` is a directory. */
    double retry_for;
    CURL *curl;
    pid_t curl_pid;
    bool has_responded;
    bool was_resent;       /* Whether libcurl itself resent the last request. */
    json_t *servlet_error; /* The error object in the last response, or NULL. */
};

rgma_grid *rgma_grid_retain(rgma_grid *grid);

/* transport.c */

#define RGMA_CLOSE_TIMEOUT_SECONDS 5.0

typedef struct rgma_request {
    const char *method;
    const char *path; /* Relative to /v1/. NULL means that its allocation failed. */
    const char *body;
    size_t packed_size; /* Size of a msgpack body in bytes, or 0 for JSON text. */
    const struct curl_slist *headers;
    double idle_timeout; /* Maximum time without any transfer, or 0 for the default. */
    bool is_public;      /* If set, `path` is relative to / and no token is sent. */
} rgma_request;

/* Sends `request` once and returns the first response frame. If `extra_frames` is not NULL, the other frames received
 * are appended to it; these may be only a prefix of the response. */
json_t *rgma_send_request(rgma_grid *grid, const rgma_request *request, json_t *extra_frames, rgma_error *error);
/* Removes and returns the first of `frames`. An error frame sets `error` instead. */
json_t *rgma_pop_frame(rgma_grid *grid, json_t *frames, rgma_error *error);
/* Returns `content` as JSON text that the caller frees. Steals `content`; NULL means that json_pack failed. */
char *rgma_serialize_json(json_t *content, rgma_error *error);

/* retries.c */

typedef struct rgma_retry_state {
    double max_duration; /* Upper bound on the grid's retry timeout, or 0 for none. */
    double start_time, deadline;
    unsigned failure_count;
} rgma_retry_state;

/* Sleeps with exponential backoff and jitter, at most until the monotonic time `deadline`. */
void rgma_back_off(const rgma_grid *grid, unsigned failure_count, double deadline);
/* Records a failed attempt. Returns true, after the backoff delay, if the request should be retried. */
bool rgma_should_retry(const rgma_grid *grid, rgma_retry_state *retry_state, const rgma_error *error);
/* Sends a JSON request and retries temporary errors. Steals `content`. */
json_t *rgma_send_with_retries(rgma_grid *grid, const char *method, const char *path, json_t *content,
                               rgma_error *error);
/* Like rgma_send_with_retries, but limited by RGMA_CLOSE_TIMEOUT_SECONDS, and errors are ignored. */
void rgma_send_best_effort(rgma_grid *grid, const char *method, const char *path, json_t *content);

/* rows.c */

/* Steals `frame`. If `columns` is NULL, `frame` is the first frame of a result; otherwise it contains all the rows. */
rgma_rows *rgma_rows_create(rgma_grid *grid, json_t *frame, json_t *columns, rgma_error *error);

/* queries.c */

/* Encodes the fields common to latest, history and continuous queries. */
json_t *rgma_encode_query(const rgma_query *query, rgma_error *error);
/* Steals both arguments and returns `object` updated with `extra_fields`, or NULL if either is NULL. */
json_t *rgma_merge_objects(json_t *object, json_t *extra_fields);

#endif
