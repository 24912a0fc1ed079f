/* ISO 8601 formatting. Digits are written directly, because printf would dominate the cost of reading a row. */
#include <time.h>

#include "internal.h"

#define MICROSECONDS_PER_SECOND 1000000

static char *write_digits(char *text, int number, int digit_count, char separator) {
    for (int index = digit_count - 1; index >= 0; index--, number /= 10)
        text[index] = (char)('0' + number % 10);
    text[digit_count] = separator;
    return text + digit_count + 1;
}

size_t rgma_format_time(char *text, int64_t microseconds, rgma_time_format format) {
    int fraction = (int)((microseconds % MICROSECONDS_PER_SECOND + MICROSECONDS_PER_SECOND) % MICROSECONDS_PER_SECOND);
    time_t seconds = (time_t)(microseconds / MICROSECONDS_PER_SECOND - (microseconds % MICROSECONDS_PER_SECOND < 0));
    struct tm utc;
    if (!gmtime_r(&seconds, &utc) || utc.tm_year + 1900 < 1 || utc.tm_year + 1900 > 9999)
        return 0;
    char *end = text;
    if (format & RGMA_DATE) {
        end = write_digits(end, utc.tm_year + 1900, 4, '-');
        end = write_digits(end, utc.tm_mon + 1, 2, '-');
        end = write_digits(end, utc.tm_mday, 2, 'T');
    }
    if (format & RGMA_TIME) {
        end = write_digits(end, utc.tm_hour, 2, ':');
        end = write_digits(end, utc.tm_min, 2, ':');
        end = write_digits(end, utc.tm_sec, 2, '.');
        end = fraction ? write_digits(end, fraction, 6, '.') : end;
    }
    end--; /* Remove the trailing separator. */
    if (format == RGMA_DATETIME)
        *end++ = 'Z';
    *end = '\0';
    return (size_t)(end - text);
}
