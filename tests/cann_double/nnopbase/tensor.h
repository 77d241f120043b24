// A view of device memory, and how kernels read and write one. An `index` counts a view's elements in
// row-major order, whatever its strides.
#pragma once

#include "nnopbase/numbers.h"
#include "runtime/memory.h"

enum { MAX_RANK = 8, FORMAT_ND = 2 };

struct shape {
    int rank;
    int64_t dims[MAX_RANK];
};

#define SHAPE(...) ((struct shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})

struct tensor {
    enum type type;
    int format;
    struct shape shape;
    int64_t strides[MAX_RANK], offset, storage; // in elements
    uintptr_t address;
    int64_t count;
    bool contiguous;
    // Set once it is an operator's argument.
    const char *name;
    char *data;
    const bool *wrong; // whether what is written is to be falsified
};

struct array {
    int64_t count;
    int64_t values[];
};

struct scalar {
    enum type type;
    double value;
};

struct list {
    int64_t count;
    const void *tensors[]; // handles
};

int64_t shape_count(struct shape shape);
bool shapes_equal(struct shape a, struct shape b);
struct shape shape_with(struct shape shape, int axis, int64_t size);
struct shape shape_without(struct shape shape, int axis);
struct shape shape_appended(struct shape shape, int64_t size);
// In scratch memory.
const char *shape_text(struct shape shape);

// A negative axis counts from the end.
static inline int64_t dim(const struct tensor *tensor, int axis) {
    return tensor->shape.dims[axis < 0 ? axis + tensor->shape.rank : axis];
}

static inline int rank(const struct tensor *tensor) {
    return tensor->shape.rank;
}

// Sets `count` and `contiguous` from the shape and strides.
void tensor_refresh(struct tensor *tensor);
// The bytes from its first element to its last.
struct span tensor_span(const struct tensor *tensor);
bool tensors_identical(const struct tensor *a, const struct tensor *b);
// May say yes for views that interleave in an unusual way.
bool tensors_overlap(const struct tensor *a, const struct tensor *b);
bool tensor_overlaps_itself(const struct tensor *tensor);

// Other views of the same memory.
struct tensor tensor_broadcast(const struct tensor *tensor, struct shape shape);
struct tensor tensor_swapped(const struct tensor *tensor, int axis, int other_axis);
struct tensor tensor_with_axis_last(const struct tensor *tensor, int axis);
struct tensor tensor_narrowed(const struct tensor *tensor, int axis, int64_t first, int64_t count);
struct tensor tensor_entry(const struct tensor *tensor, int64_t index); // of the first axis, which goes
// An INT32 tensor as the INT4 values that are packed along one axis, whose stride must be 1.
struct tensor tensor_unpacked(const struct tensor *tensor, int axis);
// A contiguous FLOAT tensor over host memory.
struct tensor tensor_over(float *values, struct shape shape);

int64_t tensor_position(const struct tensor *tensor, int64_t index); // from `data`
uint64_t tensor_bits(const struct tensor *tensor, int64_t index);
double tensor_get(const struct tensor *tensor, int64_t index);
int64_t tensor_integer(const struct tensor *tensor, int64_t index);
void tensor_set(const struct tensor *tensor, int64_t index, double value);
// All the elements, in scratch memory.
float *tensor_read(const struct tensor *tensor);
void tensor_write(const struct tensor *tensor, const float *values);
// Keeps every bit when the types are the same, and converts otherwise.
void tensor_copy(const struct tensor *to, int64_t to_index, const struct tensor *from, int64_t from_index,
                 int64_t count);
