/* Strided tensors over device memory. They are plain values: making one launches and allocates nothing. */
#pragma once

#include "base/dtype.h"
#include "device/ascend/cann.h"

enum { MAX_RANK = 5 };

struct shape {
    int rank;
    int64_t sizes[MAX_RANK];
};

#define SHAPE(...) ((struct shape){COUNT_OF(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})

/* {0} is no tensor. Offset and strides count elements. */
struct view {
    char *memory;
    aclDataType type;
    struct shape shape;
    int64_t offset, strides[MAX_RANK];
};

static inline bool view_exists(struct view view) {
    return view.shape.rank > 0;
}

static inline int64_t view_width(struct view view) {
    return view.shape.sizes[view.shape.rank - 1];
}

aclDataType type_of_dtype(enum dtype dtype);
size_t type_bytes(aclDataType type, int64_t count);

int64_t shape_count(struct shape shape);
struct shape shape_with(struct shape shape, int dim, int64_t size);

struct view view_of(void *memory, aclDataType type, struct shape shape);
bool view_is_dense(struct view view);

/* Of a dense view. */
size_t view_bytes(struct view view);
char *view_address(struct view view);
struct view view_reshape(struct view view, struct shape shape);

struct view view_narrow(struct view view, int dim, int64_t first, int64_t count);
struct view view_swap(struct view view, int dim, int other);
/* Keeps one index of a dimension, which goes. */
struct view view_at(struct view view, int dim, int64_t index);
/* Makes two dimensions of one, the second of this size. */
struct view view_split(struct view view, int dim, int64_t inner);
/* Puts a dimension of size 1 before this one. */
struct view view_lift(struct view view, int dim);
