/* Tests value round trips and error codes through the C library. */
#include <math.h>
#include <rgma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SPECIAL_TEXT "'; DROP TABLE kinds \"\\ \r\n \xc3\xa9\xf0\x9f\x99\x82"
#define CHECK(condition) check_condition(condition, #condition, __LINE__)
#define CHECK_REJECTED(call, expected_code) CHECK(!(call) && !strcmp(error.code, expected_code) && !error.temporary)

static rgma_error error;

static void check_condition(bool is_true, const char *condition, int line) {
    if (!is_true) {
        fprintf(stderr, "line %d: %s\nlast error: %s: %s\n", line, condition, error.code, error.message);
        _Exit(1);
    }
}

static const rgma_value *read_row(rgma_rows *rows) {
    const rgma_value *row;
    CHECK(rows && rgma_next(rows, &row, &error) == RGMA_ROW);
    return row;
}

static void check_end_and_close(rgma_rows *rows) {
    const rgma_value *row;
    CHECK(rows && rgma_next(rows, &row, &error) == RGMA_END);
    rgma_rows_close(rows);
}

static void check_values(rgma_grid *grid, rgma_producer *producer) {
    const rgma_value inserted[3][5] = {
        {rgma_integer(INT64_MIN), rgma_double(0.1 + 0.2), rgma_boolean(true), rgma_text(SPECIAL_TEXT),
         rgma_timestamp(-1)},
        {rgma_integer(0), rgma_null(), rgma_null(), rgma_text(NULL), rgma_null()},
        {rgma_integer(INT64_MAX), rgma_double(1e300), rgma_boolean(false), rgma_text(""),
         rgma_timestamp(253402300799000010)},
    };
    CHECK(rgma_insert(producer, "kinds", &(rgma_vector){.values = *inserted, .row_count = 3, .column_count = 5},
                      &error));
    rgma_rows *rows = rgma_latest(grid, &(rgma_query){.sql = "SELECT * FROM kinds ORDER BY i", .since = "1h"}, &error);
    CHECK(rows && rgma_row_count(rows) == 3 && rgma_column_count(rows) == 6 && !rgma_column_name(rows, 6));
    CHECK(!strcmp(rgma_column_name(rows, 1), "d") && !strcmp(rgma_column_type(rows, 1), "double"));
    for (int index = 0; index < 3; index++) {
        const rgma_value *row = read_row(rows), *expected = inserted[index];
        for (int column = 0; column < 5; column++)
            CHECK(row[column].type == expected[column].type && row[column].integer == expected[column].integer);
        CHECK(row[1].real == expected[1].real && (!expected[3].text || !strcmp(row[3].text, expected[3].text)));
    }
    check_end_and_close(rows);

    const char *sql =
        "SELECT 1/0, -1/0, 0/0, 'NaN', i, i, d AS i FROM kinds WHERE i = ? AND d = ? AND b = ? AND t = ? AND "
        "seen = ?";
    const rgma_value *row = read_row(rows = rgma_execute(grid, sql, inserted[0], 5, &error));
    CHECK(row[0].real == INFINITY && row[1].real == -INFINITY && isnan(row[2].real) && row[3].type == RGMA_TEXT);
    CHECK(row[4].integer == INT64_MIN && row[5].integer == INT64_MIN && row[6].type == RGMA_DOUBLE);
    check_end_and_close(rows);
    check_end_and_close(rgma_history(grid, &(rgma_query){.sql = "SELECT * FROM kinds", .until = "1h"}, &error));
    CHECK_REJECTED(rgma_execute(grid, "SELECT SUM(i) + SUM(i) FROM kinds WHERE i > 0", NULL, 0, &error), "too_large");
}

static void check_computed_values(rgma_grid *grid) {
    const char *sql = "SELECT DATE '1969-07-20', TIME '10:00:00.04', TIMESTAMP '0001-01-01 00:00:00', seen, "
                      "INTERVAL '90 seconds', SUM(i), 'a' || chr(0) || 'b' FROM kinds WHERE i < 0 GROUP BY seen";
    rgma_rows *rows = rgma_execute(grid, sql, NULL, 0, &error);
    const rgma_value *row = read_row(rows);
    const char *expected_times[] = {"1969-07-20", "10:00:00.040000", "0001-01-01T00:00:00Z",
                                    "1969-12-31T23:59:59.999999Z"};
    for (int index = 0; index < 4; index++)
        CHECK(!strcmp(row[index].text, expected_times[index]) && row[index].length == strlen(expected_times[index]));
    CHECK(row[0].type == RGMA_TEXT && row[2].type == RGMA_TIMESTAMP && row[4].real == 90);
    CHECK(row[5].integer == INT64_MIN && row[6].length == 3 && !memcmp(row[6].text, "a\0b", 4));
    check_end_and_close(rows);
    CHECK_REJECTED(rgma_execute(grid, "SELECT quantile_cont(d, [0.1, 0.9]) FROM kinds", NULL, 0, &error),
                   "unsupported_sql");
}

/* The servlet dictionary-encodes columns with repeated values. */
static void check_repeated_values(rgma_grid *grid, rgma_producer *producer) {
    rgma_value inserted[200][5];
    for (int index = 0; index < 200; index++) {
        const rgma_value row[] = {rgma_integer(1000 + index), index % 2 ? rgma_integer(index) : rgma_double(index),
                                  rgma_null(), rgma_text((const char *[]){NULL, "", SPECIAL_TEXT}[index % 3]),
                                  index % 5 ? rgma_timestamp(index % 5) : rgma_null()};
        memcpy(inserted[index], row, sizeof row);
    }
    /* The first pass mixes integers into the DOUBLE column (JSON encoding); the second does not (packed encoding). */
    for (int pass = 0; pass < 2; pass++) {
        CHECK(rgma_insert(producer, "kinds", &(rgma_vector){*inserted, 200, 5, NULL, NULL}, &error));
        const char *sql = "SELECT * FROM kinds WHERE i BETWEEN 1000 AND 2000 ORDER BY i";
        rgma_rows *rows = rgma_latest(grid, &(rgma_query){.sql = sql}, &error);
        for (int index = 0; index < 200; index++) {
            const rgma_value *row = read_row(rows), *expected = inserted[index];
            CHECK(row[1].real == index && row[2].type == RGMA_NULL && row[3].type == expected[3].type);
            CHECK(!expected[3].text || !strcmp(row[3].text, expected[3].text));
            CHECK(row[4].type == expected[4].type && row[4].integer == expected[4].integer);
            inserted[index][1] = rgma_double(index);
        }
        check_end_and_close(rows);
    }
    rgma_rows_close(rgma_execute(grid, "DELETE FROM kinds WHERE i BETWEEN 1000 AND 2000", NULL, 0, &error));
}

static void check_invalid_rows(rgma_producer *producer) {
    const rgma_value invalid_values[] = {rgma_double(NAN),
                                         rgma_text("\xff"),
                                         rgma_timestamp(INT64_MIN),
                                         rgma_text("no number"),
                                         {.type = RGMA_TEXT, .text = "1\0", .length = 2},
                                         {.type = (rgma_type)7}};
    for (size_t index = 0; index < sizeof invalid_values / sizeof *invalid_values; index++) {
        rgma_value values[] = {rgma_integer(1), rgma_double(1), rgma_integer(2), invalid_values[index]};
        rgma_vector vector = {values, 2, 2, (const char *[]){"i", "d"}, NULL};
        CHECK_REJECTED(rgma_insert(producer, "kinds", &vector, &error), "bad_value");
        CHECK(error.row == 1 && !strcmp(error.column, "d"));
    }
    const rgma_value invalid_texts[] = {rgma_text("\xff"), {.type = RGMA_TEXT, .text = "a\0b", .length = 3}};
    for (size_t index = 0; index < 2; index++) {
        rgma_value values[] = {rgma_integer(1), rgma_text("good"), rgma_integer(2), invalid_texts[index]};
        rgma_vector vector = {values, 2, 2, (const char *[]){"i", "t"}, NULL};
        CHECK_REJECTED(rgma_insert(producer, "kinds", &vector, &error), "bad_value");
        CHECK(error.row == 1 && !strcmp(error.column, "t"));
    }
    CHECK_REJECTED(rgma_insert_again(producer, &error), "bad_request");
    CHECK_REJECTED(rgma_insert(producer, "kinds", &(rgma_vector){.row_count = 1}, &error), "bad_request");
    CHECK_REJECTED(rgma_insert(producer, NULL, &(rgma_vector){0}, &error), "bad_request");
    CHECK(rgma_insert(producer, "kinds", &(rgma_vector){0}, &error));
}

static void check_invalid_requests(rgma_grid *grid, rgma_producer *producer) {
    CHECK_REJECTED(rgma_declare_table(producer, "no such?table", NULL, &error), "unknown_table");
    CHECK_REJECTED(rgma_declare_table(producer, "..", NULL, &error), "unknown_table");
    CHECK_REJECTED(rgma_declare_table(producer, "kinds", &(rgma_declaration){.predicate = "\xff"}, &error),
                   "bad_request");
    CHECK_REJECTED(rgma_producer_open(grid, &(rgma_producer_options){.kind = "fool"}, &error), "bad_request");
    CHECK_REJECTED(rgma_execute(grid, "SELEKT", NULL, 0, &error), "bad_sql");
    CHECK_REJECTED(rgma_execute(grid, NULL, NULL, 0, &error), "bad_request");
    CHECK_REJECTED(rgma_execute(grid, "SELECT ?", NULL, 1, &error), "bad_params");
    rgma_query query = {.sql = "SELECT * FROM kinds"};
    CHECK_REJECTED(rgma_continuous(grid, &query, &(rgma_consumer_options){.cursor = "x"}, &error), "bad_cursor");
    CHECK_REJECTED(rgma_continuous(grid, &query, &(rgma_consumer_options){.name = "\xff"}, &error), "bad_request");
    CHECK_REJECTED(rgma_connect(&(rgma_options){.token = "a\r\nHost: b"}, &error), "unauthorized");
    const char *invalid_urls[] = {"localhost:1",
                                  "http://",
                                  "file:///tmp",
                                  "http://me:secret@localhost",
                                  "http://localhost:x",
                                  "http://localhost,",
                                  "http://localhost,http://me:secret@localhost"};
    for (size_t index = 0; index < sizeof invalid_urls / sizeof *invalid_urls; index++) {
        CHECK_REJECTED(rgma_connect(&(rgma_options){.url = invalid_urls[index]}, &error), "bad_url");
        CHECK(!strstr(error.message, "secret"));
    }
}

int main(void) {
    rgma_declaration declaration = {
        .create = "CREATE TABLE kinds (i INTEGER PRIMARY KEY, d DOUBLE, b BOOLEAN, t TEXT, seen TIMESTAMP)"};
    rgma_grid *grid = rgma_connect(NULL, &error);
    rgma_producer *producer = grid ? rgma_producer_open(grid, NULL, &error) : NULL;
    CHECK(producer && rgma_declare_table(producer, "kinds", &declaration, &error));
    check_invalid_rows(producer);
    check_values(grid, producer);
    check_computed_values(grid);
    check_repeated_values(grid, producer);
    check_invalid_requests(grid, producer);
    CHECK(rgma_undeclare_table(producer, "kinds", &error));
    rgma_value value = rgma_integer(1);
    CHECK_REJECTED(rgma_insert(producer, "kinds", &(rgma_vector){&value, 1, 1, (const char *[]){"i"}, NULL}, &error),
                   "not_declared");
    rgma_producer_close(producer);
    rgma_grid_close(grid);
    return 0;
}
