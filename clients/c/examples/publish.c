/* Publishes a host's load, then prints the host count and the maximum load. Usage: publish wn1 0.93 */
#include <inttypes.h>
#include <rgma.h>
#include <stdio.h>
#include <stdlib.h>

static bool publish_load(rgma_grid *grid, const char *host, double load, rgma_error *error) {
    rgma_declaration declaration = {.create = "CREATE TABLE host_load (host TEXT PRIMARY KEY, load1 DOUBLE)"};
    rgma_value values[] = {rgma_text(host), rgma_double(load)};
    rgma_vector vector = {.values = values, .row_count = 1, .column_count = 2};

    rgma_producer *producer = rgma_producer_open(grid, NULL, error);
    bool is_stored = producer && rgma_declare_table(producer, "host_load", &declaration, error) &&
                     rgma_insert(producer, "host_load", &vector, error);
    rgma_producer_close(producer);
    return is_stored;
}

static bool print_summary(rgma_grid *grid, rgma_error *error) {
    rgma_rows *rows = rgma_latest(grid, &(rgma_query){.sql = "SELECT COUNT(*), MAX(load1) FROM host_load"}, error);
    if (!rows)
        return false;
    const rgma_value *row;
    rgma_step step;
    while ((step = rgma_next(rows, &row, error)) == RGMA_ROW)
        printf("hosts: %" PRId64 ", highest load: %g\n", row[0].integer, row[1].real);
    rgma_rows_close(rows);
    return step == RGMA_END;
}

int main(int argc, char **argv) {
    char *end = NULL;
    double load = argc == 3 ? strtod(argv[2], &end) : 0;
    if (!end || end == argv[2] || *end) {
        fprintf(stderr, "usage: publish HOST LOAD\n");
        return 2;
    }
    rgma_error error;
    rgma_grid *grid = rgma_connect(NULL, &error);
    bool is_successful = grid && publish_load(grid, argv[1], load, &error) && print_summary(grid, &error);
    if (!is_successful)
        fprintf(stderr, "%s (%s)\n", error.message, error.code);
    rgma_grid_close(grid);
    return is_successful ? 0 : 1;
}
