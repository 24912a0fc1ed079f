/* Clocks, random identifiers and string formatting. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "internal.h"

double rgma_get_monotonic_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

int64_t rgma_get_epoch_microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

bool rgma_generate_hex(char *text, size_t size, rgma_error *error) {
    unsigned char bytes[RGMA_KEY_SIZE];
    if (getentropy(bytes, sizeof bytes))
        return rgma_set_error(error, "no_randomness", "cannot get random bytes: %s", strerror(errno));
    for (size_t index = 0; index < size - 1; index++)
        text[index] = "0123456789abcdef"[bytes[index] % 16];
    text[size - 1] = '\0';
    return true;
}

char *rgma_format_string(const char *format, ...) {
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return length < 0 ? NULL : text;
}
