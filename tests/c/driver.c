/* Makes one library call per input line, so that a test can inject faults between calls.
 *
 * A line is a command and its arguments, separated by tabs. The output is one line per row, followed by `ok`, or by
 * `temporary` or `permanent` with the error code and message. */
#include <inttypes.h>
#include <rgma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static rgma_grid *grid;
static rgma_producer *producer;
static rgma_consumer *consumer;
static rgma_rows *rows;
static rgma_error error;

static const char *read_argument(void) {
    const char *text = strtok(NULL, "\t\n");
    return text && strcmp(text, "None") ? text : NULL;
}

/* Inserts `count` consecutive integers into a table whose first column is an integer. */
static bool insert_range(const char *table, int64_t first_value, size_t count, const char *key) {
    rgma_value *values = calloc(count, sizeof *values);
    for (size_t row = 0; row < count; row++)
        values[row] = rgma_integer(first_value + (int64_t)row);
    bool is_stored = rgma_insert(producer, table, &(rgma_vector){values, count, 1, NULL, key}, &error);
    free(values);
    return is_stored;
}

static bool print_rows(long max_count) {
    const rgma_value *row;
    rgma_step step = RGMA_END;
    while (max_count-- && (step = rgma_next(rows, &row, &error)) == RGMA_ROW)
        printf("%" PRId64 "\n", row[0].integer);
    return step != RGMA_FAILED;
}

static bool replace_rows(rgma_rows *new_rows) {
    rgma_rows_close(rows);
    return (rows = new_rows);
}

static void close_all(void) {
    rgma_grid_close(grid);
    rgma_producer_close(producer);
    rgma_consumer_close(consumer);
    rgma_rows_close(rows);
}

static bool run_command(const char *command) {
    const char *arg1 = read_argument(), *arg2 = read_argument(), *arg3 = read_argument(), *arg4 = read_argument();
    if (!strcmp(command, "connect")) {
        rgma_grid_close(grid);
        return (grid = rgma_connect(&(rgma_options){.retry_for = atof(arg1), .url = arg2}, &error));
    }
    if (!strcmp(command, "producer"))
        return (producer = rgma_producer_open(grid, &(rgma_producer_options){.termination_interval = arg1}, &error));
    if (!strcmp(command, "declare"))
        return rgma_declare_table(producer, arg1, &(rgma_declaration){.predicate = arg2}, &error);
    if (!strcmp(command, "insert"))
        return insert_range(arg1, atoll(arg2), (size_t)atol(arg3), arg4);
    if (!strcmp(command, "insert_in_child")) {
        int status;
        if (!fork()) {
            bool is_stored = insert_range(arg1, atoll(arg2), 1, NULL);
            close_all();
            _exit(!is_stored);
        }
        return wait(&status) > 0 && status == 0;
    }
    if (!strcmp(command, "resend"))
        return rgma_insert_again(producer, &error);
    if (!strcmp(command, "heartbeat"))
        return rgma_producer_show_sign_of_life(producer, &error);
    if (!strcmp(command, "execute"))
        return replace_rows(rgma_execute(grid, arg1, NULL, 0, &error));
    if (!strcmp(command, "history"))
        return replace_rows(rgma_history(grid, &(rgma_query){.sql = arg1, .allow_partial = arg2}, &error));
    if (!strcmp(command, "warnings"))
        return printf("%s\n%s\n", rgma_warning(rows, 0), rgma_missing_site(rows, 0)) > 0;
    if (!strcmp(command, "read"))
        return print_rows(arg1 ? atol(arg1) : -1);
    if (!strcmp(command, "continuous")) {
        rgma_consumer_close(consumer);
        rgma_consumer_options options = {.name = arg2, .cursor = arg3, .snapshot = arg4};
        return (consumer = rgma_continuous(grid, &(rgma_query){.sql = arg1}, &options, &error));
    }
    if (!strcmp(command, "pop"))
        return replace_rows(rgma_pop(consumer, (size_t)atol(arg1), arg2 ? atof(arg2) : RGMA_FOREVER, &error)) &&
               print_rows(-1);
    if (!strcmp(command, "cursor"))
        return puts(rgma_cursor(consumer)) >= 0;
    if (!strcmp(command, "skip"))
        return printf("%d\n", rgma_skip_failed_tuple(consumer)) > 0;
    if (!strcmp(command, "commit"))
        return rgma_commit(consumer, &error);
    abort();
}

int main(void) {
    char line[4096];
    while (fgets(line, sizeof line, stdin)) {
        if (run_command(strtok(line, "\t\n")))
            puts("ok");
        else
            printf("%s\t%s\t%.*s\n", error.temporary ? "temporary" : "permanent", error.code,
                   (int)strcspn(error.message, "\n"), error.message);
        fflush(stdout);
    }
    close_all();
    return 0;
}
