/* One step's work: a ragged batch of rows, in which prefill chunks, decodes and draft trees mix. */
#pragma once

#include <stdint.h>

/* A sequence's rows are consecutive in the batch. */
struct batch_sequence {
    int first_row, row_count;
    const int32_t *pages; /* the page that holds each run of page_size indices */

    /* NULL unless the rows form a draft tree. Each row then sees the indices before `tree_start` through the
     * pages, and the rest through its path: the slots of its ancestors, root first, and last its own. */
    const int32_t *const *paths;
    int tree_start;
};

struct batch {
    int row_count, sequence_count;
    const struct batch_sequence *sequences;
    const int32_t *tokens;  /* per row */
    const int32_t *indices; /* per row: its index in the sequence; in a tree, what that would become */
    const int32_t *slots;   /* per row: where its key and value go, as page * page_size + offset */

    /* Or NULL. A token of -1 - n is pick n of the step before, which the host has not seen yet. */
    const struct device_picks *earlier_picks;
};

static inline int slot_in_pages(const int32_t *pages, int page_size, int index) {
    return pages[index / page_size] * page_size + index % page_size;
}
