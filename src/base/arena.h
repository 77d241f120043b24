/* Large, long-lived memory straight from the system, all released together; {0} is an empty arena.
 * What it hands out is zero, aligned to a cache line, and costs nothing until it is touched. */
#pragma once

#include "base/error.h"

struct arena {
    bool huge_pages; /* for memory that will be filled from its start: far fewer faults and TLB misses */
    uint64_t nodes; /* the NUMA nodes, as bits, that its pages are spread over; 0 leaves that to the system */
    size_t used;    /* bytes handed out */
    struct arena_chunk *chunk;
};

/* `what` names the use in the error. */
void *arena_alloc(struct arena *arena, size_t count, size_t item_size, const char *what, ud_error *error);

void arena_free(struct arena *arena);
