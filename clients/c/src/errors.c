/* Functions that populate rgma_error. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "internal.h"

static void format_error(rgma_error *error, const char *code, bool temporary, const char *format, va_list arguments) {
    *error = (rgma_error){.temporary = temporary, .row = -1};
    snprintf(error->code, sizeof error->code, "%s", code);
    vsnprintf(error->message, sizeof error->message, format, arguments);
}

bool rgma_set_error(rgma_error *error, const char *code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    format_error(error, code, false, format, arguments);
    va_end(arguments);
    return false;
}

bool rgma_set_temporary_error(rgma_error *error, const char *code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    format_error(error, code, true, format, arguments);
    va_end(arguments);
    return false;
}

bool rgma_set_servlet_error(rgma_error *error, const json_t *servlet_error) {
    const char *code, *message, *column = "";
    int temporary;
    json_int_t row = -1;
    if (json_unpack((json_t *)servlet_error, "{s:s, s:s, s:b, s?I, s?s}", "code", &code, "message", &message,
                    "temporary", &temporary, "row", &row, "column", &column))
        return rgma_set_temporary_error(error, "unreachable", "the error response is not in the servlet's format");
    rgma_set_error(error, code, "%s", message);
    error->temporary = temporary;
    error->row = row;
    snprintf(error->column, sizeof error->column, "%s", column);
    return false;
}

/* Temporary, because a permanent error guarantees that nothing was stored. */
bool rgma_set_memory_error(rgma_error *error) { return rgma_set_temporary_error(error, "no_memory", "out of memory"); }

bool rgma_has_code(const rgma_error *error, const char *code) { return strcmp(error->code, code) == 0; }
