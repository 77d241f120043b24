/* One stored array of a quantized matrix: its codes, its scales or its zero points. Every writer lays these
 * out in one of four ways. A line is a row of the stored tensor, and fields fill words from the lowest bit
 * up.
 *
 *     transposed  packed_down
 *     no          no           a line holds a row's fields                     most arrays
 *     no          yes          a word holds one column's fields of some rows   ModelSlim's int4
 *     yes         no           a line holds a column's fields                  AWQ, and GPTQ's zero points
 *     yes         yes          a word holds one row's fields of some columns   GPTQ's codes */
#pragma once

#include <pthread.h>

#include "checkpoint/catalog.h"

struct plane_order {
    bool transposed, packed_down;
    bool evens_first; /* of the eight rows in a word of a transposed plane, as AWQ has them */
};

/* A few rows of a transposed tensor are spread over all of it, so it is read whole and kept while its matrix
 * loads. Only the few that were used last are kept. */
struct plane_cache {
    pthread_mutex_t mutex;
    struct cached_plane *latest;
};

void plane_cache_init(struct plane_cache *cache);
void plane_cache_free(struct plane_cache *cache);

struct plane {
    const struct stored_tensor *stored; /* NULL for none */
    struct plane_order order;
    size_t count, rows, columns; /* a stack of matrices of fields */
    int bits;                    /* of a field */
    uint32_t word_addend;        /* to each word of a transposed plane, before its fields are taken */
    struct plane_cache *cache;
};

/* The shape that `stored` must have. */
void plane_stored_shape(const struct plane *plane, uint64_t shape[3]);

/* These read rows of one matrix of the stack to places `stride` bytes apart, and are safe from many threads
 * at once. Fields have up to 8 bits. Floats are a float type, E8M0 in 8 bits, or the low half of 64 bits. */
bool plane_read_fields(const struct plane *plane, size_t matrix, size_t first_row, size_t row_count,
                       uint8_t *out, size_t stride, ud_error *error);
bool plane_read_floats(const struct plane *plane, size_t matrix, size_t first_row, size_t row_count,
                       float *out, size_t stride, ud_error *error);
