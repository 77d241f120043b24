/* Tensors that are parts of others: one expert of a fused stack, its gate or its up, or a head's projection.
 */
#pragma once

#include "checkpoint/quant/format.h"

/* Takes a run of the source's rows, transposes it if asked, and keeps `count` of the rows that result. */
struct tensor_slice {
    const struct tensor *source; /* NULL for none */
    size_t first_row, row_count;
    bool transposed;
    size_t first, step, count;
    bool flat;     /* they are of one value each, and are given as one row */
    bool expanded; /* to floats, if the source is quantized */
};

/* Of a run of rows, as they are or transposed. */
struct tensor_slice slice_rows(const struct tensor *source, size_t first_row, size_t row_count,
                               bool transposed);

/* NULL gives no slice. */
struct tensor_slice slice_whole(const struct tensor *source);

/* The first (0) or second (1) half of a slice's rows; or, interleaved, its even or odd ones. */
struct tensor_slice slice_half(struct tensor_slice slice, int half, bool interleaved);

/* `count` of a slice's rows from `first`. */
struct tensor_slice slice_cut(struct tensor_slice slice, size_t first, size_t count);

/* The same of the values of a slice that is one row, or one column. No slice stays none. */
struct tensor_slice slice_cut_vector(struct tensor_slice slice, size_t first, size_t count);

size_t slice_columns(const struct tensor_slice *slice);

/* The format of a slice's codes, or NULL if it gives floats. Blocks run along rows, so a transposed one does.
 */
const struct quant_format *slice_format(const struct tensor_slice *slice);

/* It points into itself, so it stays where it was opened. */
struct tensor_view {
    struct tensor tensor;
    struct quantization quantization;
    struct tensor_slice slice;
    char *staged; /* a transposed run is read once, whole */
};

/* tensor_view_close is safe either way, and on a zeroed view. */
bool tensor_view_open(struct tensor_view *view, const struct tensor_slice *slice, ud_error *error);
void tensor_view_close(struct tensor_view *view);

/* A tensor over memory that the caller keeps alive. */
struct memory_tensor {
    struct tensor tensor;
    const void *elements;
};

struct memory_tensor tensor_in_memory(const char *name, enum dtype dtype, size_t rows, size_t columns,
                                      const void *elements);
