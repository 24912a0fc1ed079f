/* The URLs of a site's servlets, and failover between them. */
#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "internal.h"

/* Error codes that trigger failover. The last two are permanent, but later calls must not stay on an invalid URL. */
static const char *const FAILOVER_CODES[] = {"unreachable", "standby", "stopping",
                                             "other_site",  "bad_url", "bad_certificate"};

/* Error messages include the URL, so it must not have credentials, a query or a fragment. */
static bool is_servlet_url(const char *url) {
    const char *host = strncmp(url, "http://", 7) == 0 ? url + 7 : strncmp(url, "https://", 8) == 0 ? url + 8 : "";
    CURLU *parsed = curl_url();
    bool is_valid = *host && *host != '/' && !strpbrk(url, " @?#") && !curl_url_set(parsed, CURLUPART_URL, url, 0);
    curl_url_cleanup(parsed);
    return is_valid;
}

bool rgma_is_https_url(const char *url) { return strncmp(url, "https://", 8) == 0; }

bool rgma_is_loopback_url(const char *url) {
    CURLU *parsed = curl_url();
    char *host = NULL;
    unsigned char address[4];
    bool is_loopback = !curl_url_set(parsed, CURLUPART_URL, url, 0) &&
                       !curl_url_get(parsed, CURLUPART_HOST, &host, 0) &&
                       (strcasecmp(host, "localhost") == 0 || strcmp(host, "[::1]") == 0 ||
                        (inet_pton(AF_INET, host, address) == 1 && address[0] == 127));
    curl_free(host);
    curl_url_cleanup(parsed);
    return is_loopback;
}

static bool add_url(rgma_servlets *servlets, const char *text, size_t length, rgma_error *error) {
    while (length && *text == ' ')
        text++, length--;
    while (length && (text[length - 1] == ' ' || text[length - 1] == '/'))
        length--;
    char **urls = realloc(servlets->urls, (servlets->count + 1) * sizeof *urls);
    if (urls)
        servlets->urls = urls;
    if (!urls || !(urls[servlets->count] = strndup(text, length)))
        return rgma_set_memory_error(error);
    return is_servlet_url(urls[servlets->count++]) ||
           rgma_set_error(error, "bad_url",
                          "url must have the form http://host:8480, with no user name, password or query");
}

bool rgma_servlets_init(rgma_servlets *servlets, const char *url_list, rgma_error *error) {
    do {
        size_t length = strcspn(url_list, ",");
        if (!add_url(servlets, url_list, length, error))
            return false;
        url_list += length;
    } while (*url_list++);
    return true;
}

bool rgma_servlets_need_site_id(const rgma_servlets *servlets) { return servlets->count > 1 && !servlets->site_id; }

void rgma_servlets_set_site_id(rgma_servlets *servlets, const char *site_id) {
    if (rgma_servlets_need_site_id(servlets) && *site_id && !strpbrk(site_id, "\r\n"))
        servlets->site_id = strdup(site_id);
}

void rgma_servlets_fail_over(rgma_servlets *servlets, const rgma_error *error) {
    for (size_t index = 0; servlets->count && index < sizeof FAILOVER_CODES / sizeof *FAILOVER_CODES; index++)
        if (rgma_has_code(error, FAILOVER_CODES[index]))
            servlets->current_index = (servlets->current_index + 1) % servlets->count;
}

void rgma_servlets_free(rgma_servlets *servlets) {
    for (size_t index = 0; index < servlets->count; index++)
        free(servlets->urls[index]);
    free(servlets->urls);
    free(servlets->site_id);
}
