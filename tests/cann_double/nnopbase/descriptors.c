// Creating and destroying tensors, scalars, arrays and lists.
#include "nnopbase/tensor.h"
#include "runtime/handles.h"
#include "runtime/settings.h"

#include <stdlib.h>
#include <string.h>

// More elements than any card holds, and few enough that no later product overflows.
#define MAX_ELEMENTS 0x1p48

static void require_type(int type) {
    require(type_exists(type), NN_INVALID, "dataType %d is not one that the double models", type);
    require(!settings.old_release || !type_in(type, MICROSCALING), NN_INVALID, "this release has no %s",
            type_name(type));
}

static struct shape shape_from(const int64_t *dims, uint64_t count, const char *name) {
    require(count <= MAX_RANK, NN_INVALID, "%s has %" PRIu64 " dimensions, more than %d", name, count,
            MAX_RANK);
    require(dims || !count, NN_NULL, "%s is NULL", name);
    struct shape shape = {.rank = (int)count};
    double elements = 1;
    for (int axis = 0; axis < shape.rank; axis++) {
        require(dims[axis] >= 0, NN_INVALID, "%s[%d] is negative", name, axis);
        shape.dims[axis] = dims[axis];
        if (dims[axis]) elements *= (double)dims[axis];
    }
    require(elements <= MAX_ELEMENTS, NN_INVALID, "%s, %s, is too large", name, shape_text(shape));
    return shape;
}

static void set_strides(struct tensor *tensor, const int64_t *strides) {
    struct tensor packed = tensor_over(NULL, tensor->shape);
    double end = (double)tensor->offset + 1;
    for (int axis = 0; axis < rank(tensor); axis++) {
        int64_t stride = strides ? strides[axis] : packed.strides[axis];
        require(stride >= 0 && (double)stride <= MAX_ELEMENTS, NN_INVALID, "stride[%d] is %" PRId64, axis,
                stride);
        tensor->strides[axis] = stride;
        end += (double)stride * (double)(dim(tensor, axis) - 1);
    }
    tensor_refresh(tensor);
    require(!tensor->count || end <= (double)tensor->storage, NN_INVALID,
            "the view %s reaches %.0f elements, but storageDims holds %" PRId64, shape_text(tensor->shape),
            end, tensor->storage);
}

static const void *open_copy(enum handle_kind kind, const void *object, size_t bytes) {
    return handle_open(kind, memcpy(allocate(bytes), object, bytes));
}

static void destroy(enum handle_kind kind, const void *handle, const char *name) {
    if (!handle) return;
    free(handle_object(kind, handle, name));
    handle_close(handle);
}

POINTER_API(aclCreateTensor, ANY_TIME,
            (const int64_t *dims, uint64_t dim_count, int type, const int64_t *strides, int64_t offset,
             int format, const int64_t *storage_dims, uint64_t storage_dim_count, void *data),
            (dims, dim_count, type, strides, offset, format, storage_dims, storage_dim_count, data)) {
    require_type(type);
    require(offset >= 0, NN_INVALID, "offset is negative");
    require((uintptr_t)data % 32 == 0, NN_INVALID, "tensorData, at %p, is not aligned to 32 bytes", data);
    struct shape storage = shape_from(storage_dims, storage_dim_count, "storageDims");
    struct tensor tensor = {.type = type,
                            .format = format,
                            .shape = shape_from(dims, dim_count, "viewDims"),
                            .offset = offset,
                            .storage = shape_count(storage),
                            .address = (uintptr_t)data};
    set_strides(&tensor, strides);
    return open_copy(HANDLE_TENSOR, &tensor, sizeof tensor);
}

POINTER_API(aclCreateScalar, ANY_TIME, (const void *value, int type), (value, type)) {
    require(value, NN_NULL, "value is NULL");
    require_type(type);
    struct scalar scalar = {type, number_decode(type, bits_load(type, value, 0))};
    return open_copy(HANDLE_SCALAR, &scalar, sizeof scalar);
}

POINTER_API(aclCreateIntArray, ANY_TIME, (const int64_t *values, uint64_t count), (values, count)) {
    require(values || !count, NN_NULL, "value is NULL");
    struct array *array = allocate(sizeof *array + count * sizeof *values);
    while ((uint64_t)array->count < count) array->values[array->count++] = *values++;
    return handle_open(HANDLE_ARRAY, array);
}

POINTER_API(aclCreateTensorList, ANY_TIME, (const void *const *tensors, uint64_t count), (tensors, count)) {
    require(tensors || !count, NN_NULL, "value is NULL");
    for (uint64_t i = 0; i < count; i++) handle_object(HANDLE_TENSOR, tensors[i], "a member");
    struct list *list = allocate(sizeof *list + count * sizeof *tensors);
    while ((uint64_t)list->count < count) list->tensors[list->count++] = *tensors++;
    return handle_open(HANDLE_LIST, list);
}

API(aclDestroyTensor, ANY_TIME, (const void *tensor), (tensor)) {
    destroy(HANDLE_TENSOR, tensor, "tensor (a list destroys its members)");
}

API(aclDestroyScalar, ANY_TIME, (const void *scalar), (scalar)) {
    destroy(HANDLE_SCALAR, scalar, "scalar");
}

API(aclDestroyIntArray, ANY_TIME, (const void *array), (array)) {
    destroy(HANDLE_ARRAY, array, "array");
}

API(aclDestroyTensorList, ANY_TIME, (const void *handle), (handle)) {
    if (!handle) return;
    struct list *list = handle_object(HANDLE_LIST, handle, "array");
    while (list->count)
        destroy(HANDLE_TENSOR, list->tensors[--list->count], "a member (a list destroys its members)");
    destroy(HANDLE_LIST, handle, "array");
}
