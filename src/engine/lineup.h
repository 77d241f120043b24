/* Waiting sequences in one order: by standing, highest first, and then by arrival. Every operation takes log
 * n time and no memory, so that a step costs no more for a long queue. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct sequence;

/* The orders that a scheduler keeps. Those by priority are empty under any other policy. */
enum lineup_kind {
    READY_BY_ARRIVAL, /* those that lack neither their prompt's prefill nor features */
    READY_BY_PRIORITY,
    PICTURED_BY_ARRIVAL, /* those with pictures, which an encoder may have to work for */
    PICTURED_BY_PRIORITY,
    LINEUP_KINDS
};

/* A sequence has one for each kind. They link up as a treap. */
struct lineup_place {
    struct sequence *before, *after;
    int64_t standing;
    bool taken;
};

struct lineup {
    enum lineup_kind kind;
    struct sequence *top;
};

/* Either does nothing if it has been done already. */
void lineup_add(struct lineup *lineup, struct sequence *sequence, int64_t standing);
void lineup_remove(struct lineup *lineup, struct sequence *sequence);

/* The one that follows `previous`, or with NULL the first. NULL at the end. */
struct sequence *lineup_next(const struct lineup *lineup, const struct sequence *previous);
