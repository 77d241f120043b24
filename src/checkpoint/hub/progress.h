/* Shows how one file's download is going: a line that is redrawn on a terminal, otherwise a log line now and
 * then. */
#pragma once

#include <stdint.h>

#include "base/log.h"

struct progress {
    const struct logger *logger;
    const char *name;
    uint64_t start, total; /* in bytes */
    double started_at, shown_at;
    bool on_terminal, drawn;
};

/* The level at which to log why a download is waiting. Someone at a terminal is told even when only warnings
 * are on. */
enum log_level progress_level(const struct logger *logger);

void progress_begin(struct progress *progress, const struct logger *logger, const char *name, uint64_t done,
                    uint64_t total);
void progress_update(struct progress *progress, uint64_t done);

/* Clears the line, so that something else can be printed. The next update draws it again. */
void progress_erase(struct progress *progress);

struct size_text {
    char text[16];
};

/* Such as "269.1 MB". */
struct size_text progress_size_text(double bytes);
