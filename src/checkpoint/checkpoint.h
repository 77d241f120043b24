/* A model's stored tensors, by name, whatever files they are in. */
#pragma once

#include "base/dtype.h"
#include "base/error.h"

struct catalog;
struct quantization;

/* Elements in row-major order. Owned by its checkpoint. */
struct tensor {
    const char *name;
    enum dtype dtype;
    size_t rows, columns; /* a vector is one row */

    /* Copies whole rows, as stored. Safe from many threads at once. */
    bool (*read)(const struct tensor *tensor, size_t first_row, size_t row_count, void *out, ud_error *error);

    const struct quantization *quantization; /* or NULL; see quant/format.h */
};

/* A vector, a matrix or a stack of matrices. */
struct tensor_shape {
    size_t rank;
    size_t count, rows, columns; /* those that the rank lacks are 1 */
};

/* A way of storing tensors, or a layer over another checkpoint, starts with one of these. */
struct checkpoint {
    const struct checkpoint_ops *ops;
    const char *method;      /* of quantization, as its files declare it, such as "awq" or "gguf"; or NULL */
    struct catalog *catalog; /* a folder's tensors as they are stored, of any type; or NULL */

    const _Atomic bool *cancelled; /* ends the loading of its weights; or NULL */
};

/* As the functions below. */
struct checkpoint_ops {
    void (*close)(struct checkpoint *checkpoint);
    bool (*has)(const struct checkpoint *checkpoint, const char *name);
    const struct tensor *(*take)(struct checkpoint *checkpoint, const char *name, struct tensor_shape shape,
                                 ud_error *error);
    const char *(*next_unused)(const struct checkpoint *checkpoint, size_t *cursor);
};

/* For implementations of `read`. */
static inline bool tensor_check_rows(const struct tensor *tensor, size_t first_row, size_t row_count,
                                     ud_error *error) {
    if (first_row <= tensor->rows && row_count <= tensor->rows - first_row) return true;
    return FAIL(error, UD_ERR_INTERNAL, "cannot read %zu rows from row %zu of tensor %s, which has %zu",
                row_count, first_row, tensor->name, tensor->rows);
}

/* Reads and checks the headers of model.safetensors, or of the shards that its index names. */
struct checkpoint *checkpoint_open(const char *folder, ud_error *error);

/* A checkpoint that makes up any tensor it is asked for, the same on every run, at a scale that keeps
 * activations finite. */
struct checkpoint *checkpoint_open_dummy(enum dtype dtype, ud_error *error);

void checkpoint_close(struct checkpoint *checkpoint);

/* Whether the files hold this tensor. Always false for a dummy. */
bool checkpoint_has(const struct checkpoint *checkpoint, const char *name);

/* These mark the tensor as used, and fail if it is missing, has another shape or cannot be read. A
 * stack of matrices is read as all their rows. */
const struct tensor *checkpoint_stack(struct checkpoint *checkpoint, const char *name, size_t count,
                                      size_t rows, size_t columns, ud_error *error);
const struct tensor *checkpoint_matrix(struct checkpoint *checkpoint, const char *name, size_t rows,
                                       size_t columns, ud_error *error);
const struct tensor *checkpoint_vector(struct checkpoint *checkpoint, const char *name, size_t length,
                                       ud_error *error);

/* The same for floats of any rank, such as a convolution's, read as a matrix of `columns`. */
const struct tensor *checkpoint_array(struct checkpoint *checkpoint, const char *name, size_t rank,
                                      const uint64_t *sizes, size_t columns, ud_error *error);

/* The name of the next tensor that nothing has asked for, or NULL. Start with `*cursor` at 0. */
const char *checkpoint_next_unused(const struct checkpoint *checkpoint, size_t *cursor);
