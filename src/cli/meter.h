/* Shows on stderr how far a long command has come: a line that is redrawn on a terminal, and otherwise a log
 * line at the start and now and then. --log-level error silences it. */
#pragma once

#include <stdint.h>

#include "base/log.h"

/* Set the first three fields, and `bar` for one on a terminal. */
struct meter {
    struct logger logger;
    const char *activity; /* such as "scoring" */
    const char *unit;     /* NULL for bytes */
    bool bar;
    double started_at, shown_at;
    bool drawn;
};

/* `context` is a struct meter, so that this can be a reporter's. */
void meter_update(void *context, uint64_t done, uint64_t total);

/* Clears the line, so that something else can be printed. */
void meter_erase(struct meter *meter);
