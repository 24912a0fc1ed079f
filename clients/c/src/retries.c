/* Retry policy: timeouts and exponential backoff. */
#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "internal.h"

#define DEFAULT_RETRY_SECONDS 120.0
/* For a URL that has never responded, and for a query that needs an unreachable site. */
#define SHORT_RETRY_SECONDS 10.0
#define INITIAL_BACKOFF_SECONDS 0.05
#define MAX_BACKOFF_SECONDS 3.0

void rgma_back_off(const rgma_grid *grid, unsigned failure_count, double deadline) {
    /* Divide the delay among the URLs, so that trying all of them takes as long as one delay. */
    double url_count = fmax((double)grid->endpoint.servlets.count, 1);
    /* Jitter keeps a grid's publishers from reconnecting simultaneously. */
    double scale = (0.5 + (double)(rgma_get_epoch_microseconds() % 1000) / 2000) / url_count;
    double delay = scale * fmin(INITIAL_BACKOFF_SECONDS * pow(2, failure_count / url_count), MAX_BACKOFF_SECONDS);
    if ((delay = fmin(delay, deadline - rgma_get_monotonic_time())) > 0)
        nanosleep(&(struct timespec){.tv_sec = (time_t)delay, .tv_nsec = (long)(fmod(delay, 1) * 1e9)}, NULL);
}

static double get_retry_timeout(const rgma_grid *grid, const rgma_error *error) {
    if (grid->retry_for)
        return fmax(grid->retry_for, 0);
    return grid->has_responded && !rgma_has_code(error, "site_unreachable") ? DEFAULT_RETRY_SECONDS
                                                                            : SHORT_RETRY_SECONDS;
}

bool rgma_should_retry(const rgma_grid *grid, rgma_retry_state *retry_state, const rgma_error *error) {
    if (!error->temporary)
        return false;
    if (!retry_state->failure_count++)
        retry_state->start_time = rgma_get_monotonic_time();
    /* The timeout can increase: a standby's response shows that the URLs are valid. */
    double timeout =
        fmin(get_retry_timeout(grid, error), retry_state->max_duration ? retry_state->max_duration : INFINITY);
    retry_state->deadline = fmax(retry_state->deadline, retry_state->start_time + timeout);
    /* Token rotation is not an outage, so retry once even with RGMA_NO_RETRY. */
    if (retry_state->failure_count == 1 && rgma_has_code(error, "token_changed"))
        return true;
    if (rgma_get_monotonic_time() >= retry_state->deadline)
        return false;
    rgma_back_off(grid, retry_state->failure_count - 1, retry_state->deadline);
    return true;
}

static json_t *send_with_time_limit(rgma_grid *grid, const char *method, const char *path, json_t *content,
                                    double max_duration, rgma_error *error) {
    char *body = rgma_serialize_json(content, error);
    rgma_request request = {.method = method, .path = path, .body = body, .idle_timeout = max_duration};
    rgma_retry_state retry_state = {.max_duration = max_duration};
    json_t *response;
    if (!body)
        return NULL;
    do
        response = rgma_send_request(grid, &request, NULL, error);
    while (!response && rgma_should_retry(grid, &retry_state, error));
    free(body);
    return response;
}

json_t *rgma_send_with_retries(rgma_grid *grid, const char *method, const char *path, json_t *content,
                               rgma_error *error) {
    return send_with_time_limit(grid, method, path, content, 0, error);
}

void rgma_send_best_effort(rgma_grid *grid, const char *method, const char *path, json_t *content) {
    rgma_error ignored_error;
    json_decref(send_with_time_limit(grid, method, path, content, RGMA_CLOSE_TIMEOUT_SECONDS, &ignored_error));
}
