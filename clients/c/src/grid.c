/* The reference-counted connection to a grid. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "internal.h"

static bool configure_grid(rgma_grid *grid, const rgma_options *options, rgma_error *error) {
    const char *ca_file = rgma_get_setting(options->ca_file, "RGMA_CA_FILE");
    if (ca_file && !(grid->ca_file = realpath(ca_file, NULL)))
        return rgma_set_error(error, "bad_certificate", "cannot use the CA file %s: %s", ca_file, strerror(errno));
    struct stat ca_status;
    grid->has_ca_directory = ca_file && !stat(grid->ca_file, &ca_status) && S_ISDIR(ca_status.st_mode);
    grid->retry_for = options->retry_for;
    return rgma_endpoint_init(&grid->endpoint, options, error);
}

rgma_grid *rgma_connect(const rgma_options *options, rgma_error *error) {
    rgma_grid *grid = calloc(1, sizeof *grid);
    if (!grid || curl_global_init(CURL_GLOBAL_DEFAULT)) {
        free(grid);
        rgma_set_memory_error(error);
        return NULL;
    }
    if (configure_grid(rgma_grid_retain(grid), options ? options : &(rgma_options){0}, error))
        return grid;
    rgma_grid_close(grid);
    return NULL;
}

rgma_grid *rgma_grid_retain(rgma_grid *grid) {
    grid->reference_count++;
    return grid;
}

void rgma_grid_close(rgma_grid *grid) {
    if (!grid || --grid->reference_count)
        return;
    if (grid->curl_pid == getpid()) /* In a forked child, cleanup would end the parent's TLS session. */
        curl_easy_cleanup(grid->curl);
    curl_global_cleanup();
    rgma_endpoint_free(&grid->endpoint);
    json_decref(grid->servlet_error);
    free(grid->ca_file);
    free(grid);
}
