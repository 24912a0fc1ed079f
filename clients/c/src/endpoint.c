/* Resolves the servlet URL and the token for each request. */
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "internal.h"

#define MAX_TOKEN_FILE_BYTES (64 << 10)
/* A token file modified this recently may be partially written. */
#define TOKEN_WRITE_GRACE_SECONDS 2.0
/* Consumers retry indefinitely, so a missing token file must eventually become a permanent error. */
#define MAX_TOKEN_FILE_MISSING_SECONDS 120.0

const char *rgma_get_setting(const char *value, const char *variable) {
    const char *setting = value && *value ? value : getenv(variable);
    return setting && *setting ? setting : NULL;
}

static void replace_string(char **target, char *text) {
    free(*target);
    *target = text;
}

/* Returns a copy without BOM or surrounding whitespace, or NULL if it is empty or not printable ASCII. */
static char *normalize_token(const char *text, size_t length) {
    if (length >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0)
        text += 3, length -= 3;
    while (length && memchr(" \t\r\n", text[0], 4))
        text++, length--;
    while (length && memchr(" \t\r\n", text[length - 1], 4))
        length--;
    for (size_t index = 0; index < length; index++)
        if (text[index] < ' ' || text[index] > '~')
            return NULL;
    return length ? strndup(text, length) : NULL;
}

static char *read_token(const char *path, const char **reason) {
    FILE *file = path ? fopen(path, "rbe") : NULL;
    if (!file) {
        *reason = strerror(errno);
        return NULL;
    }
    char *text = malloc(MAX_TOKEN_FILE_BYTES);
    char *token = text ? normalize_token(text, fread(text, 1, MAX_TOKEN_FILE_BYTES, file)) : NULL;
    *reason = "it is empty, or contains characters other than printable ASCII";
    free(text);
    fclose(file);
    return token;
}

static char *read_token_file(rgma_endpoint *endpoint, rgma_error *error) {
    const char *reason;
    char *token = read_token(endpoint->token_file, &reason);
    if (token) {
        endpoint->file_missing_since = 0;
        return token;
    }
    if (!endpoint->file_missing_since)
        endpoint->file_missing_since = rgma_get_monotonic_time();
    /* The message omits the path, in case a token was passed as the path by mistake. */
    rgma_set_error(error, "no_token", "cannot get a token from the token file: %s", reason);
    error->temporary = rgma_get_monotonic_time() - endpoint->file_missing_since < MAX_TOKEN_FILE_MISSING_SECONDS;
    return NULL;
}

static char *get_data_directory(void) {
    const char *base_directory;
    if ((base_directory = rgma_get_setting(NULL, "RGMA_DATA")))
        return strdup(base_directory);
    if ((base_directory = rgma_get_setting(NULL, "XDG_DATA_HOME")))
        return rgma_format_string("%s/rgma", base_directory);
    base_directory = rgma_get_setting(NULL, "HOME");
    return rgma_format_string("%s/.local/share/rgma", base_directory ? base_directory : "");
}

/* The process may change its working directory after it connects. */
static char *make_absolute_path(const char *path) {
    char *directory = path[0] == '/' ? NULL : getcwd(NULL, 0);
    char *absolute_path = directory ? rgma_format_string("%s/%s", directory, path) : strdup(path);
    free(directory);
    return absolute_path;
}

/* Other services accept an ambient token too, so it is never sent unencrypted beyond loopback. */
static bool allows_ambient_token(const rgma_servlets *servlets) {
    for (size_t index = 0; index < servlets->count; index++)
        if (!rgma_is_https_url(servlets->urls[index]) && !rgma_is_loopback_url(servlets->urls[index]))
            return false;
    return servlets->count > 0;
}

bool rgma_endpoint_init(rgma_endpoint *endpoint, const rgma_options *options, rgma_error *error) {
    const char *url = rgma_get_setting(options->url, "RGMA_URL");
    const char *token = options->token, *token_file = options->token_file;
    if (url && !rgma_servlets_init(&endpoint->servlets, url, error))
        return false;
    if (!(token && *token) && !(token_file && *token_file)) {
        token = getenv("RGMA_TOKEN");
        token_file = getenv("RGMA_TOKEN_FILE");
    }
    if (!(token && *token) && !(token_file && *token_file) && allows_ambient_token(&endpoint->servlets)) {
        token = rgma_get_setting(NULL, "BEARER_TOKEN");
        token_file = rgma_get_setting(NULL, "BEARER_TOKEN_FILE");
        endpoint->is_token_ambient = token || token_file;
    }
    if (token && *token) {
        if (!(endpoint->token = normalize_token(token, strlen(token))))
            return rgma_set_error(error, "unauthorized", "token must contain only printable ASCII characters");
    } else if (token_file && *token_file && !(endpoint->token_file = make_absolute_path(token_file))) {
        return rgma_set_memory_error(error);
    }
    endpoint->has_configured_token = endpoint->token || endpoint->token_file;
    return (endpoint->data_directory = get_data_directory()) || rgma_set_memory_error(error);
}

/* A running servlet holds a lock on servlet.json. Without the lock, the port may belong to another process. */
static char *read_local_servlet_url(const char *directory) {
    char *path = rgma_format_string("%s/servlet.json", directory), *url = NULL;
    FILE *file = path ? fopen(path, "rbe") : NULL;
    free(path);
    if (!file)
        return NULL;
    if (flock(fileno(file), LOCK_SH | LOCK_NB) && errno == EWOULDBLOCK) {
        json_t *address = json_loadf(file, 0, NULL);
        const char *announced_url = rgma_get_string(address, "url");
        url = announced_url ? strdup(announced_url) : NULL;
        json_decref(address);
    }
    fclose(file);
    return url;
}

/* Called for every request, because the local servlet may have exited or restarted on another port. */
static bool resolve_local_servlet(rgma_endpoint *endpoint, rgma_error *error) {
    char *url = read_local_servlet_url(endpoint->data_directory);
    bool is_local = url && (!endpoint->servlets.count || strcmp(url, endpoint->url) == 0);
    bool expects_local = !endpoint->servlets.count || endpoint->token;
    if (is_local && !endpoint->servlets.count) {
        replace_string(&endpoint->local_url, url);
        endpoint->url = url;
    } else {
        free(url);
    }
    if (is_local && !endpoint->has_configured_token) {
        const char *reason;
        char *path = rgma_format_string("%s/admin.token", endpoint->data_directory), *token = read_token(path, &reason);
        free(path);
        if (!token)
            return rgma_set_temporary_error(error, "no_token", "cannot read %s/admin.token: %s",
                                            endpoint->data_directory, reason);
        replace_string(&endpoint->token, token);
    }
    if (expects_local && !is_local)
        return rgma_set_temporary_error(error, "unreachable",
                                        "no servlet is running in %s; start one with `rgma serve`, or set RGMA_URL",
                                        endpoint->data_directory);
    return true;
}

static void discard_ambient_token_if_local(rgma_endpoint *endpoint) {
    char *local_url = read_local_servlet_url(endpoint->data_directory);
    if (local_url && strcmp(local_url, endpoint->url) == 0) {
        replace_string(&endpoint->token, NULL);
        replace_string(&endpoint->token_file, NULL);
        endpoint->has_configured_token = endpoint->is_token_ambient = false;
    }
    free(local_url);
}

bool rgma_endpoint_refresh(rgma_endpoint *endpoint, rgma_error *error) {
    if (endpoint->servlets.count)
        endpoint->url = endpoint->servlets.urls[endpoint->servlets.current_index];
    if (endpoint->is_token_ambient)
        discard_ambient_token_if_local(endpoint);
    if (endpoint->token_file) {
        char *token = read_token_file(endpoint, error);
        if (token)
            replace_string(&endpoint->token, token);
        else if (!endpoint->token) /* Keep using the previous token while the file is being replaced. */
            return false;
    }
    return (endpoint->servlets.count && endpoint->has_configured_token) || resolve_local_servlet(endpoint, error);
}

void rgma_endpoint_detect_token_rotation(rgma_endpoint *endpoint, rgma_error *error) {
    char *token = endpoint->token_file ? read_token_file(endpoint, error) : NULL;
    struct stat file_status;
    if (!token)
        return;
    if (strcmp(token, endpoint->token))
        rgma_set_temporary_error(error, "token_changed", "the token was rejected, and the token file has changed");
    else if (!stat(endpoint->token_file, &file_status) &&
             fabs(difftime(time(NULL), file_status.st_mtime)) <= TOKEN_WRITE_GRACE_SECONDS)
        rgma_set_temporary_error(error, "no_token", "the token was rejected; the token file may be partially written");
    free(token);
}

void rgma_endpoint_free(rgma_endpoint *endpoint) {
    rgma_servlets_free(&endpoint->servlets);
    free(endpoint->local_url);
    free(endpoint->token);
    free(endpoint->token_file);
    free(endpoint->data_directory);
}
