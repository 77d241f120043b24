/* Log lines on stderr. A logger is passed to whoever needs one; NULL is silent. */
#pragma once

#include <stdbool.h>

#include "base/macros.h"

enum log_level { LOG_DEBUG, LOG_INFO, LOG_WARNING, LOG_ERROR, LOG_SILENT };

struct logger {
    enum log_level level; /* the least that is shown */
};

bool log_enabled(const struct logger *logger, enum log_level level);

/* Writes one line, from any thread. Control characters in the arguments become '?'. */
void log_line(const struct logger *logger, enum log_level level, const char *format, ...) PRINTF_LIKE(3, 4);
