#include "device/ascend/view.h"

aclDataType type_of_dtype(enum dtype dtype) {
    return dtype == DTYPE_F32    ? ACL_FLOAT
           : dtype == DTYPE_F16  ? ACL_FLOAT16
           : dtype == DTYPE_BF16 ? ACL_BF16
                                 : ACL_FLOAT8_E4M3FN;
}

size_t type_bytes(aclDataType type, int64_t count) {
    static const uint8_t bits[] = {
        [ACL_FLOAT] = 32,      [ACL_FLOAT16] = 16,   [ACL_INT8] = 8,  [ACL_INT32] = 32,
        [ACL_INT64] = 64,      [ACL_UINT64] = 64,    [ACL_BF16] = 16, [ACL_FLOAT8_E4M3FN] = 8,
        [ACL_FLOAT8_E8M0] = 8, [ACL_FLOAT4_E2M1] = 4};
    return DIV_UP((size_t)count * bits[type], 8);
}

int64_t shape_count(struct shape shape) {
    int64_t count = 1;
    for (int dim = 0; dim < shape.rank; dim++) count *= shape.sizes[dim];
    return count;
}

struct shape shape_with(struct shape shape, int dim, int64_t size) {
    shape.sizes[dim] = size;
    return shape;
}

struct view view_of(void *memory, aclDataType type, struct shape shape) {
    return view_reshape((struct view){.memory = memory, .type = type}, shape);
}

bool view_is_dense(struct view view) {
    int64_t stride = 1;
    for (int dim = view.shape.rank - 1; dim >= 0; stride *= view.shape.sizes[dim--])
        if (view.shape.sizes[dim] > 1 && view.strides[dim] != stride) return false;
    return true;
}

size_t view_bytes(struct view view) {
    return type_bytes(view.type, shape_count(view.shape));
}

char *view_address(struct view view) {
    return view.memory ? view.memory + type_bytes(view.type, view.offset) : NULL;
}

struct view view_reshape(struct view view, struct shape shape) {
    int64_t stride = 1;
    view.shape = shape;
    for (int dim = shape.rank - 1; dim >= 0; stride *= shape.sizes[dim--]) view.strides[dim] = stride;
    return view;
}

struct view view_narrow(struct view view, int dim, int64_t first, int64_t count) {
    view.offset += first * view.strides[dim];
    view.shape.sizes[dim] = count;
    return view;
}

struct view view_swap(struct view view, int dim, int other) {
    struct view swapped = view;
    swapped.shape.sizes[dim] = view.shape.sizes[other];
    swapped.shape.sizes[other] = view.shape.sizes[dim];
    swapped.strides[dim] = view.strides[other];
    swapped.strides[other] = view.strides[dim];
    return swapped;
}

struct view view_at(struct view view, int dim, int64_t index) {
    view = view_narrow(view, dim, index, 1);
    for (; dim + 1 < view.shape.rank; dim++) view = view_swap(view, dim, dim + 1);
    view.shape.rank--;
    return view;
}

struct view view_lift(struct view view, int dim) {
    const int last = view.shape.rank++;
    view.shape.sizes[last] = 1;
    view.strides[last] = dim < last ? view.strides[dim] * view.shape.sizes[dim] : 1;
    for (int at = last; at > dim; at--) view = view_swap(view, at, at - 1);
    return view;
}

struct view view_split(struct view view, int dim, int64_t inner) {
    view = view_lift(view, dim);
    view.shape.sizes[dim] = view.shape.sizes[dim + 1] / inner;
    view.shape.sizes[dim + 1] = inner;
    view.strides[dim] = inner * view.strides[dim + 1];
    return view;
}
