#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/credentials.h"
#include "base/utf8.h"

static void format_message(ud_error *error, const char *suffix, const char *format, va_list arguments) {
    char head[sizeof error->message];
    vsnprintf(head, sizeof head, format, arguments);
    size_t length = strlen(head);
    if (*suffix) snprintf(head + length, sizeof head - length, ": %s", suffix);
    utf8_make_printable(head);
    credentials_hide(head);
    memcpy(error->message, head, strlen(head) + 1);
}

void error_set(ud_error *error, ud_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    format_message(error, "", format, arguments);
    va_end(arguments);
    error->status = status;
}

void error_prefix(ud_error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    format_message(error, error->message, format, arguments);
    va_end(arguments);
}

void error_set_errno(ud_error *error, int code, const char *format, ...) {
    char scratch[128];
    va_list arguments;
    va_start(arguments, format);
    format_message(error, strerror_r(code, scratch, sizeof scratch), format, arguments);
    va_end(arguments);
    error->status = code == ENOENT ? UD_ERR_NOT_FOUND : code == ENOMEM ? UD_ERR_MEMORY : UD_ERR_IO;
}

void error_set_memory(ud_error *error, const char *what) {
    error_set(error, UD_ERR_MEMORY, "out of memory for %s", what);
}

void *allocate_zeroed(size_t count, size_t item_size, const char *what, ud_error *error) {
    void *memory = calloc(MAX(count, (size_t)1), item_size);
    if (!memory) error_set_memory(error, what);
    return memory;
}
