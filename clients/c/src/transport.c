/* Performs one HTTP request to a servlet and classifies its outcome. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "internal.h"

#define MSGPACK_TYPE "application/msgpack"
#define JSON_TYPE "application/json"
#define DEFAULT_IDLE_TIMEOUT_SECONDS 60.0
#define HEALTH_TIMEOUT_SECONDS 5.0
#define CONNECT_TIMEOUT_SECONDS 10L
/* A large result is fetched in chunks of about this size, so that a slow reader holds neither much memory nor a
 * connection. */
#define CHUNK_BYTES (8 << 20)

typedef struct http_transfer {
    CURL *curl;
    json_t *frames; /* The complete frames received. */
    msgpack_unpacker unpacker;
    msgpack_sbuffer json_body; /* An error response may be JSON regardless of the Accept header. */
    bool has_headers;
    unsigned send_count;
    size_t received_bytes;
    curl_off_t transferred_bytes;
    double idle_timeout, last_activity;
    char curl_error[CURL_ERROR_SIZE];
} http_transfer;

static size_t handle_header(char *line, size_t size, size_t count, void *context) {
    ((http_transfer *)context)->has_headers = count && (line[0] == '\r' || line[0] == '\n');
    return size * count;
}

static bool has_content_type(CURL *curl, const char *expected) {
    const char *type = NULL;
    curl_easy_getinfo(curl, CURLINFO_CONTENT_TYPE, &type);
    return type && !strncmp(type, expected, strlen(expected));
}

static size_t handle_data(char *data, size_t size, size_t count, void *context) {
    http_transfer *transfer = context;
    bool is_packed = has_content_type(transfer->curl, MSGPACK_TYPE);
    size *= count;
    if (!size || (transfer->received_bytes >= CHUNK_BYTES && (!is_packed || json_array_size(transfer->frames))))
        return 0;
    transfer->received_bytes += size;
    if (is_packed)
        return rgma_unpack_frames(&transfer->unpacker, data, size, transfer->frames) ? size : 0;
    return msgpack_sbuffer_write(&transfer->json_body, data, size) ? 0 : size;
}

/* Enforces the idle timeout. A query may run indefinitely while the servlet sends keepalives. */
static int check_idle_timeout(void *context, curl_off_t download_total, curl_off_t downloaded, curl_off_t upload_total,
                              curl_off_t uploaded) {
    http_transfer *transfer = context;
    (void)download_total, (void)upload_total;
    if (downloaded + uploaded != transfer->transferred_bytes) {
        transfer->transferred_bytes = downloaded + uploaded;
        transfer->last_activity = rgma_get_monotonic_time();
    }
    return rgma_get_monotonic_time() - transfer->last_activity > transfer->idle_timeout;
}

/* Counts transmissions: libcurl resends a request if a reused connection closes without a response. */
static int count_send(void *context, char *peer_ip, char *local_ip, int peer_port, int local_port) {
    (void)peer_ip, (void)local_ip, (void)peer_port, (void)local_port;
    ((http_transfer *)context)->send_count++;
    return CURL_PREREQFUNC_OK;
}

static CURL *get_curl_handle(rgma_grid *grid) {
    if (!grid->curl || grid->curl_pid != getpid()) { /* A forked child must not use its parent's connection. */
        grid->curl = curl_easy_init();
        grid->curl_pid = getpid();
    }
    return grid->curl;
}

static bool add_header(struct curl_slist **headers, const char *line) {
    struct curl_slist *extended = line ? curl_slist_append(*headers, line) : NULL;
    if (extended)
        *headers = extended;
    return extended;
}

/* Adds no header if `value` is NULL. */
static bool add_optional_header(struct curl_slist **headers, const char *prefix, const char *value) {
    char *line = value ? rgma_format_string("%s %s", prefix, value) : NULL;
    bool is_added = !value || add_header(headers, line);
    free(line);
    return is_added;
}

static bool add_headers(struct curl_slist **headers, const rgma_request *request, const rgma_endpoint *endpoint) {
    bool is_added = add_optional_header(headers, "Content-Type:", request->packed_size ? MSGPACK_TYPE : JSON_TYPE) &&
                    add_header(headers, "Accept: " MSGPACK_TYPE) && add_header(headers, "Expect:") &&
                    add_optional_header(headers, "Authorization: Bearer",
                                        request->is_public ? NULL : endpoint->token) &&
                    add_optional_header(headers, RGMA_SITE_HEADER ":", endpoint->servlets.site_id);
    for (const struct curl_slist *header = request->headers; is_added && header; header = header->next)
        is_added = add_header(headers, header->data);
    return is_added;
}

/* Only https goes through a proxy, in a tunnel that hides the token. libcurl applies NO_PROXY itself. */
static const char *select_proxy(const char *url) {
    const char *proxy = rgma_get_setting(getenv("https_proxy"), "HTTPS_PROXY");
    return proxy && rgma_is_https_url(url) && !rgma_is_loopback_url(url) ? proxy : "";
}

/* The token is sent only to `url`: libcurl follows no redirects, and verifies certificates and host names. */
static bool set_destination(const rgma_grid *grid, const char *url) {
    CURL *curl = grid->curl;
    if (grid->ca_file) {
        curl_easy_setopt(curl, grid->has_ca_directory ? CURLOPT_CAINFO : CURLOPT_CAPATH, NULL);
        if (curl_easy_setopt(curl, grid->has_ca_directory ? CURLOPT_CAPATH : CURLOPT_CAINFO, grid->ca_file))
            return false;
    }
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    return url && !curl_easy_setopt(curl, CURLOPT_URL, url) &&
           !curl_easy_setopt(curl, CURLOPT_PROXY, select_proxy(url));
}

static void set_callbacks(CURL *curl, http_transfer *transfer) {
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, transfer->curl_error);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, handle_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, handle_data);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, check_idle_timeout);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, transfer);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_PREREQFUNCTION, count_send);
    curl_easy_setopt(curl, CURLOPT_PREREQDATA, transfer);
}

static CURLcode perform_request(rgma_grid *grid, const rgma_request *request, http_transfer *transfer) {
    CURL *curl = grid->curl;
    CURLcode curl_code = CURLE_OUT_OF_MEMORY;
    struct curl_slist *headers = NULL;
    char *url = rgma_format_string("%s/%s%s", grid->endpoint.url, request->is_public ? "" : "v1/", request->path);
    if (set_destination(grid, url) && add_headers(&headers, request, &grid->endpoint)) {
        set_callbacks(curl, transfer);
        curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
        curl_easy_setopt(curl, CURLOPT_PATH_AS_IS, 1L);
        curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
        curl_easy_setopt(curl, CURLOPT_SSLVERSION, (long)CURL_SSLVERSION_TLSv1_2);
        curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, CONNECT_TIMEOUT_SECONDS);
        curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
        curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, request->method);
        if (request->packed_size)
            curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)request->packed_size);
        if (request->body)
            curl_easy_setopt(curl, CURLOPT_POSTFIELDS, request->body);
        curl_code = curl_easy_perform(curl);
    }
    curl_slist_free_all(headers);
    free(url);
    return curl_code;
}

/* Returns true if a servlet sent at least one complete frame. Frames received before a disconnect are valid. */
static bool check_response(rgma_grid *grid, const http_transfer *transfer, CURLcode curl_code, rgma_error *error) {
    const char *url = grid->endpoint.url;
    const char *cause = transfer->curl_error[0] ? transfer->curl_error : curl_easy_strerror(curl_code);
    long status = 0, tunnel_status = 0;
    if (strstr(cause, "Unsupported proxy")) /* That message quotes the proxy's URL, including its password. */
        return rgma_set_error(error, "bad_url", "HTTPS_PROXY must have the form http://[user:password@]host:port");
    curl_easy_getinfo(grid->curl, CURLINFO_HTTP_CONNECTCODE, &tunnel_status);
    if (tunnel_status == 403 || tunnel_status == 407)
        return rgma_set_error(error, "bad_url",
                              "cannot reach %s: the proxy returned HTTP status %ld; check HTTPS_PROXY and NO_PROXY",
                              url, tunnel_status);
    if (curl_code == CURLE_PEER_FAILED_VERIFICATION || curl_code == CURLE_SSL_CACERT_BADFILE)
        return rgma_set_error(error, "bad_certificate", "%s is not trusted: %s", url, cause);
    if (!curl_code)
        cause = "the connection closed before the end of the response";
    if (curl_code == CURLE_ABORTED_BY_CALLBACK)
        cause = "timed out";
    curl_easy_getinfo(grid->curl, CURLINFO_RESPONSE_CODE, &status);
    const json_t *first_frame = json_array_get(transfer->frames, 0);
    bool is_truncated = !first_frame && (has_content_type(grid->curl, MSGPACK_TYPE) ||
                                         (has_content_type(grid->curl, JSON_TYPE) && curl_code));
    if (!transfer->has_headers || is_truncated)
        return rgma_set_temporary_error(error, "unreachable", "cannot reach %s: %s", url, cause);
    if (json_object_get(json_object_get(first_frame, "error"), "temporary") ||
        (status < 300 && has_content_type(grid->curl, MSGPACK_TYPE)))
        return true;
    /* The response is from a proxy, or the URL is not a servlet's. */
    if (status == 413)
        return rgma_set_error(error, "too_large",
                              "a proxy at %s rejected the request with HTTP status 413; send smaller vectors, "
                              "or raise the proxy's limit (client_max_body_size in nginx)",
                              url);
    if (status >= 500 || status == 408 || status == 429)
        return rgma_set_temporary_error(error, "unreachable", "%s returned HTTP status %ld", url, status);
    return rgma_set_error(error, "bad_url", "%s did not return a servlet response (HTTP status %ld)", url, status);
}

static bool run_transfer(rgma_grid *grid, const rgma_request *request, http_transfer *transfer, rgma_error *error) {
    CURLcode curl_code = perform_request(grid, request, transfer);
    if (transfer->json_body.size)
        json_array_append_new(transfer->frames,
                              json_loadb(transfer->json_body.data, transfer->json_body.size, 0, NULL));
    /* Accept any HTTP status: a servlet with a failing disk is still active and can serve queries. */
    struct curl_header *site_header;
    bool has_site_id = request->is_public && transfer->has_headers &&
                      !curl_easy_header(grid->curl, RGMA_SITE_HEADER, 0, CURLH_HEADER, -1, &site_header);
    if (has_site_id)
        rgma_servlets_set_site_id(&grid->endpoint.servlets, site_header->value);
    bool has_response = has_site_id || check_response(grid, transfer, curl_code, error);
    curl_easy_reset(grid->curl); /* Keeps the connection, and clears the pointers into `transfer`. */
    grid->has_responded |= has_response;
    grid->was_resent = transfer->send_count > 1;
    return has_response;
}

static bool fetch_frames(rgma_grid *grid, const rgma_request *request, json_t *frames, rgma_error *error) {
    http_transfer transfer = {
        .curl = get_curl_handle(grid), .frames = frames, .last_activity = rgma_get_monotonic_time()};
    transfer.idle_timeout = request->idle_timeout ? request->idle_timeout : DEFAULT_IDLE_TIMEOUT_SECONDS;
    if (!request->path || !frames || !transfer.curl ||
        !msgpack_unpacker_init(&transfer.unpacker, MSGPACK_UNPACKER_INIT_BUFFER_SIZE))
        return rgma_set_memory_error(error);
    bool has_response = rgma_endpoint_refresh(&grid->endpoint, error) && run_transfer(grid, request, &transfer, error);
    msgpack_unpacker_destroy(&transfer.unpacker);
    msgpack_sbuffer_destroy(&transfer.json_body);
    if (!has_response) {
        json_array_clear(frames);
        rgma_servlets_fail_over(&grid->endpoint.servlets, error);
    }
    return has_response;
}

/* Pins the site id before the first write. Otherwise a retry after a lost response could be stored at a second site. */
static bool discover_site_id(rgma_grid *grid, rgma_error *error) {
    rgma_request health_request = {
        .method = "GET", .path = "health", .idle_timeout = HEALTH_TIMEOUT_SECONDS, .is_public = true};
    rgma_servlets *servlets = &grid->endpoint.servlets;
    if (!rgma_servlets_need_site_id(servlets))
        return true;
    json_t *frames = json_array();
    if (fetch_frames(grid, &health_request, frames, error) && !servlets->site_id) {
        json_t *frame = rgma_pop_frame(grid, frames, error);
        if (frame) {
            rgma_set_error(error, "bad_url", "%s/health returned no " RGMA_SITE_HEADER " header", grid->endpoint.url);
            rgma_servlets_fail_over(servlets, error);
        }
        json_decref(frame);
    }
    json_decref(frames);
    return servlets->site_id;
}

json_t *rgma_send_request(rgma_grid *grid, const rgma_request *request, json_t *extra_frames, rgma_error *error) {
    json_t *frames = extra_frames ? json_incref(extra_frames) : json_array();
    json_decref(grid->servlet_error);
    grid->servlet_error = NULL;
    grid->was_resent = false;
    bool has_response = discover_site_id(grid, error) && fetch_frames(grid, request, frames, error);
    json_t *first_frame = has_response ? rgma_pop_frame(grid, frames, error) : NULL;
    json_decref(frames);
    return first_frame;
}

json_t *rgma_pop_frame(rgma_grid *grid, json_t *frames, rgma_error *error) {
    json_t *frame = json_array_get(frames, 0), *servlet_error = json_object_get(frame, "error");
    if (!servlet_error) {
        json_incref(frame);
        json_array_remove(frames, 0);
        return frame;
    }
    json_decref(grid->servlet_error);
    grid->servlet_error = json_incref(servlet_error);
    json_array_clear(frames);
    rgma_set_servlet_error(error, servlet_error);
    if (rgma_has_code(error, "unauthorized"))
        rgma_endpoint_detect_token_rotation(&grid->endpoint, error);
    /* The pinned site may have stored an earlier attempt, and may recover. */
    error->temporary |= rgma_has_code(error, "other_site");
    rgma_servlets_fail_over(&grid->endpoint.servlets, error);
    return NULL;
}

char *rgma_serialize_json(json_t *content, rgma_error *error) {
    /* Use malloc'd memory, because the application may have given jansson a custom allocator. */
    char *body = NULL;
    size_t size;
    FILE *stream = content ? open_memstream(&body, &size) : NULL;
    bool is_written = stream && !json_dumpf(content, stream, JSON_COMPACT);
    if ((stream && fclose(stream)) || !is_written) {
        free(body);
        body = NULL;
        if (content)
            rgma_set_memory_error(error);
        else
            rgma_set_error(error, "bad_request", "SQL, names and options must be UTF-8");
    }
    json_decref(content);
    return body;
}
