/* Inserts one row per call from several threads, through the C client or, for InfluxDB, through libcurl.
 * Usage: insert URL THREAD_COUNT SECONDS [TOKEN] < ROWS. With TOKEN, the server is R-GMA.
 * Prints the start time, the latency of each insert and the end time, in seconds. */
#include <curl/curl.h>
#include <pthread.h>
#include <rgma.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define TABLE "host_sample"
#define MAX_ROW_COUNT 100000

typedef struct {
    char site[64], host[64];
    double load1, cpu_percent;
    long free_mb, jobs;
} sample;

static sample rows[MAX_ROW_COUNT];
static int row_count, thread_count;
static const char *url, *token;
static double duration;
static pthread_barrier_t start_barrier;

static double get_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void check_success(bool is_successful, const char *message) {
    if (!is_successful) {
        fprintf(stderr, "%s\n", message);
        exit(1);
    }
}

static void *connect_rgma(void) {
    rgma_error error;
    rgma_grid *grid = rgma_connect(&(rgma_options){.url = url, .token = token, .retry_for = RGMA_NO_RETRY}, &error);
    rgma_producer *producer = grid ? rgma_producer_open(grid, NULL, &error) : NULL;
    check_success(producer && rgma_declare_table(producer, TABLE, NULL, &error), error.message);
    return producer;
}

static void insert_rgma(void *producer, const sample *row) {
    rgma_error error;
    rgma_value values[] = {rgma_text(row->site),          rgma_text(row->host),       rgma_double(row->load1),
                           rgma_double(row->cpu_percent), rgma_integer(row->free_mb), rgma_integer(row->jobs)};
    rgma_vector vector = {.values = values, .row_count = 1, .column_count = 6};
    check_success(rgma_insert(producer, TABLE, &vector, &error), error.message);
}

static void *connect_influxdb(void) {
    CURL *curl = curl_easy_init();
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    return curl;
}

static void insert_influxdb(void *curl, const sample *row) {
    char line[512];
    snprintf(line, sizeof line, TABLE ",host=%s,site=%s load1=%g,cpu_percent=%g,free_mb=%ldi,jobs=%ldi\n", row->host,
             row->site, row->load1, row->cpu_percent, row->free_mb, row->jobs);
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, line);
    CURLcode code = curl_easy_perform(curl);
    check_success(code == CURLE_OK, curl_easy_strerror(code));
}

static void *run_publisher(void *thread_index) {
    void *connection = token ? connect_rgma() : connect_influxdb();
    pthread_barrier_wait(&start_barrier);
    double start_time, deadline = get_time() + duration;
    for (intptr_t index = (intptr_t)thread_index; (start_time = get_time()) < deadline; index += thread_count) {
        (token ? insert_rgma : insert_influxdb)(connection, &rows[index % row_count]);
        printf("%f\n", get_time() - start_time);
    }
    return NULL;
}

int main(int argc, char **argv) {
    check_success(argc == 4 || argc == 5, "usage: insert URL THREAD_COUNT SECONDS [TOKEN] < ROWS");
    url = argv[1];
    thread_count = atoi(argv[2]);
    duration = atof(argv[3]);
    token = argv[4];
    for (sample *row = rows; row_count < MAX_ROW_COUNT; row++, row_count++)
        if (scanf("%63s %63s %lf %lf %ld %ld", row->site, row->host, &row->load1, &row->cpu_percent, &row->free_mb,
                  &row->jobs) != 6)
            break;
    check_success(row_count > 0 && thread_count > 0, "ROWS must not be empty, and THREAD_COUNT must be positive");

    curl_global_init(CURL_GLOBAL_DEFAULT);
    pthread_t threads[thread_count];
    pthread_barrier_init(&start_barrier, NULL, thread_count + 1);
    for (intptr_t index = 0; index < thread_count; index++)
        check_success(!pthread_create(&threads[index], NULL, run_publisher, (void *)index), "pthread_create failed");
    flockfile(stdout); /* The start time must precede every latency. */
    pthread_barrier_wait(&start_barrier);
    printf("%f\n", get_time());
    funlockfile(stdout);
    for (int index = 0; index < thread_count; index++)
        pthread_join(threads[index], NULL);
    printf("%f\n", get_time());
    return 0;
}
