#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "base/credentials.h"
#include "base/utf8.h"

bool log_enabled(const struct logger *logger, enum log_level level) {
    return logger && level >= logger->level;
}

void log_line(const struct logger *logger, enum log_level level, const char *format, ...) {
    static const char *const labels[LOG_SILENT + 1] = {"debug: ", "", "warning: ", "error: ", ""};
    if (!log_enabled(logger, level)) return;

    char text[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    utf8_make_printable(text);
    credentials_hide(text);

    char stamp[32];
    struct tm local;
    time_t now = time(NULL);
    strftime(stamp, sizeof stamp, "%Y-%m-%d %H:%M:%S", localtime_r(&now, &local));
    fprintf(stderr, "[%s] %s%s\n", stamp, labels[level], text);
}
