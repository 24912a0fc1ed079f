/* The R-GMA C client library.
 *
 * On failure, a function returns false or NULL and sets `*error`; `error` must not be NULL. Zero-initialized fields of
 * option structs select their defaults. Strings are UTF-8, and a duration is a string such as "90s", "10m" or "7d". No
 * function retains a pointer to the caller's data. The caller owns each returned handle and releases it with the
 * matching close function. A grid and the handles created from it must be used by one thread at a time. */
#ifndef RGMA_H
#define RGMA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define RGMA_MUST_CHECK __attribute__((warn_unused_result))

typedef struct rgma_grid rgma_grid;
typedef struct rgma_producer rgma_producer;
typedef struct rgma_consumer rgma_consumer;
typedef struct rgma_rows rgma_rows;

typedef struct rgma_error {
    char code[32]; /* Stable across releases, unlike `message`. */
    char message[1024];
    /* If true, a retry may succeed, and an insert's outcome is unknown. If false, an insert stored nothing. */
    bool temporary;
    int64_t row;      /* Zero-based index of the invalid row, or -1. */
    char column[256]; /* Name of the invalid column, or empty. */
} rgma_error;

/* Values */

typedef enum rgma_type { RGMA_NULL, RGMA_INTEGER, RGMA_DOUBLE, RGMA_BOOLEAN, RGMA_TEXT, RGMA_TIMESTAMP } rgma_type;

typedef struct rgma_value {
    rgma_type type;
    int64_t integer;  /* Also a boolean (0 or 1) or a timestamp (microseconds since the Unix epoch). */
    double real;      /* In a result, also set for an integer, to the nearest double. */
    const char *text; /* In a result, NUL-terminated, and also set for a timestamp, in ISO 8601. */
    size_t length;    /* Length of `text` in bytes. */
} rgma_value;

rgma_value rgma_null(void);
rgma_value rgma_integer(int64_t value);
rgma_value rgma_double(double value);
rgma_value rgma_boolean(bool value);
/* Borrows `text` without copying it. A NULL pointer gives SQL NULL. */
rgma_value rgma_text(const char *text);
rgma_value rgma_timestamp(int64_t microseconds);

/* Connecting */

#define RGMA_NO_RETRY (-1.0)

typedef struct rgma_options {
    const char *url;        /* One URL, or a site's comma-separated URLs. Default: RGMA_URL, then the local servlet. */
    const char *token;      /* Default: `token_file`, RGMA_TOKEN, RGMA_TOKEN_FILE, BEARER_TOKEN, BEARER_TOKEN_FILE. */
    const char *token_file; /* Reread for every request. */
    const char *ca_file;    /* A file or a hashed directory. Default: RGMA_CA_FILE, then the system trust store. */
    double retry_for;       /* Seconds, or RGMA_NO_RETRY. Default: 120, or 10 if the servlet has never responded. */
} rgma_options;

/* Creates a grid handle without sending a request. `options` may be NULL. Fails with `bad_url` for a malformed URL,
 * `unauthorized` for a malformed token, or `bad_certificate` if the CA path cannot be resolved. */
rgma_grid *rgma_connect(const rgma_options *options, rgma_error *error);
/* Releases `grid`. Handles created from it remain valid until they are closed. All close functions accept NULL. */
void rgma_grid_close(rgma_grid *grid);

/* Publishing */

typedef struct rgma_producer_options {
    const char *kind; /* full (the default), history, latest, resilient or stream */
    const char *name;
    const char *termination_interval;
    const char *store;
    bool replace;
} rgma_producer_options;

typedef struct rgma_declaration {
    const char *predicate;
    const char *create; /* A CREATE TABLE statement, run if the table does not exist yet. */
    const char *cleanup;
    const char *cleanup_interval;
    const char *history_retention;
    const char *latest_retention;
    const char *store;
} rgma_declaration;

typedef struct rgma_vector {
    const rgma_value *values; /* row_count * column_count values in row-major order. */
    size_t row_count;
    size_t column_count;
    const char *const *columns; /* Column names, or NULL for the table's column order. */
    const char *key;            /* Optional idempotency key. Deduplicates the vector across processes. */
} rgma_vector;

/* Opens a producer. `options` may be NULL. */
rgma_producer *rgma_producer_open(rgma_grid *grid, const rgma_producer_options *options, rgma_error *error);
/* Declares that `producer` publishes to `table`. `declaration` may be NULL. */
RGMA_MUST_CHECK bool rgma_declare_table(rgma_producer *producer, const char *table, const rgma_declaration *declaration,
                                        rgma_error *error);
RGMA_MUST_CHECK bool rgma_undeclare_table(rgma_producer *producer, const char *table, rgma_error *error);
/* Inserts `vector` into `table` atomically, and at most once despite retries. For an invalid value, the error has `row`
 * and `column` set where they are known. */
RGMA_MUST_CHECK bool rgma_insert(rgma_producer *producer, const char *table, const rgma_vector *vector,
                                 rgma_error *error);
/* Resends the last insert after a temporary error, without duplicating it. Fails with `bad_request` if the last insert
 * did not fail with a temporary error. */
RGMA_MUST_CHECK bool rgma_insert_again(rgma_producer *producer, rgma_error *error);
/* Sends a heartbeat, which restarts the termination interval. An insert also counts as a heartbeat. */
bool rgma_producer_show_sign_of_life(rgma_producer *producer, rgma_error *error);
void rgma_producer_close(rgma_producer *producer);

/* Querying */

typedef struct rgma_query {
    const char *sql;
    const rgma_value *params; /* One for each ? in `sql`. */
    size_t param_count;
    const char *since; /* A duration before now, or an ISO 8601 time. */
    const char *until; /* `until` and `allow_partial` are invalid for continuous queries. */
    bool allow_partial;
} rgma_query;

/* Executes one SQL statement, at most once despite retries. A SELECT runs as a history query. */
rgma_rows *rgma_execute(rgma_grid *grid, const char *sql, const rgma_value *params, size_t param_count,
                        rgma_error *error);
rgma_rows *rgma_latest(rgma_grid *grid, const rgma_query *query, rgma_error *error);
rgma_rows *rgma_history(rgma_grid *grid, const rgma_query *query, rgma_error *error);

typedef enum rgma_step { RGMA_FAILED = -1, RGMA_END, RGMA_ROW } rgma_step;

/* Sets `*row` to an array of one value per column, owned by `rows` and valid until the next call. Returns RGMA_END only
 * after the complete result. After RGMA_FAILED with a temporary error, the next call resumes at the same row. */
RGMA_MUST_CHECK rgma_step rgma_next(rgma_rows *rows, const rgma_value **row, rgma_error *error);
/* Returns the total number of rows in the result, including those already read. */
int64_t rgma_row_count(const rgma_rows *rows);
size_t rgma_column_count(const rgma_rows *rows);
/* These four functions return a string owned by `rows`, or NULL if `index` is out of range. */
const char *rgma_column_name(const rgma_rows *rows, size_t index);
const char *rgma_column_type(const rgma_rows *rows, size_t index);
const char *rgma_warning(const rgma_rows *rows, size_t index);
const char *rgma_missing_site(const rgma_rows *rows, size_t index);
void rgma_rows_close(rgma_rows *rows);

/* Continuous queries */

#define RGMA_FOREVER (-1.0)

typedef struct rgma_consumer_options {
    const char *name;   /* A named consumer resumes from its last commit. */
    const char *cursor; /* Start after this cursor. */
    bool snapshot;      /* Start with the result of the latest query. */
    const char *termination_interval;
    const char *max_lag;
    bool replace;
} rgma_consumer_options;

/* Opens a consumer for `query`. `options` may be NULL. */
rgma_consumer *rgma_continuous(rgma_grid *grid, const rgma_query *query, const rgma_consumer_options *options,
                               rgma_error *error);
/* Returns up to `max_count` rows as soon as any are available, or an empty result after `timeout` seconds. RGMA_FOREVER
 * disables the timeout. Temporary errors are retried until the timeout. The caller closes the result. */
rgma_rows *rgma_pop(rgma_consumer *consumer, size_t max_count, double timeout, rgma_error *error);
/* Returns the position after the last pop's rows. The string is valid until the next pop or skip. */
const char *rgma_cursor(const rgma_consumer *consumer);
/* Stores the cursor on the servlet as the position from which this named consumer resumes. */
RGMA_MUST_CHECK bool rgma_commit(rgma_consumer *consumer, rgma_error *error);
/* If the last pop failed on one tuple, for example on an overflow, skips that tuple and returns true. */
bool rgma_skip_failed_tuple(rgma_consumer *consumer);
/* Sends a heartbeat, which restarts the termination interval. A pop also counts as a heartbeat. */
bool rgma_consumer_show_sign_of_life(rgma_consumer *consumer, rgma_error *error);
/* Releases `consumer` without committing. The servlet retains a named consumer and deletes an unnamed one. */
void rgma_consumer_close(rgma_consumer *consumer);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
