#include "nnopbase/tensor.h"

#include "nnopbase/loops.h"

#include <stdio.h>
#include <string.h>

int64_t shape_count(struct shape shape) {
    int64_t count = 1;
    for (int axis = 0; axis < shape.rank; axis++) count *= shape.dims[axis];
    return count;
}

bool shapes_equal(struct shape a, struct shape b) {
    return a.rank == b.rank && memcmp(a.dims, b.dims, a.rank * sizeof a.dims[0]) == 0;
}

struct shape shape_with(struct shape shape, int axis, int64_t size) {
    shape.dims[axis < 0 ? axis + shape.rank : axis] = size;
    return shape;
}

struct shape shape_without(struct shape shape, int axis) {
    for (int i = axis < 0 ? axis + shape.rank : axis; i + 1 < shape.rank; i++)
        shape.dims[i] = shape.dims[i + 1];
    shape.rank--;
    return shape;
}

struct shape shape_appended(struct shape shape, int64_t size) {
    require(shape.rank < MAX_RANK, NN_INVALID, "a result would have more than %d dimensions", MAX_RANK);
    shape.dims[shape.rank++] = size;
    return shape;
}

const char *shape_text(struct shape shape) {
    enum { ROOM = 24 * MAX_RANK };
    char *text = scratch(ROOM, 1);
    int used = snprintf(text, ROOM, "[");
    for (int axis = 0; axis < shape.rank; axis++)
        used += snprintf(text + used, ROOM - used, "%s%" PRId64, axis ? ", " : "", shape.dims[axis]);
    snprintf(text + used, ROOM - used, "]");
    return text;
}

void tensor_refresh(struct tensor *tensor) {
    tensor->count = 1;
    tensor->contiguous = true;
    for (int axis = rank(tensor) - 1; axis >= 0; axis--) {
        if (dim(tensor, axis) != 1 && tensor->strides[axis] != tensor->count) tensor->contiguous = false;
        tensor->count *= dim(tensor, axis);
    }
    tensor->contiguous |= tensor->count == 0;
}

// The bytes that a view covers if every step that is a multiple of `period` bytes is left out; 0 leaves out
// none.
static int64_t reach(const struct tensor *tensor, int64_t period) {
    int64_t elements = 1, bits = type_bits(tensor->type);
    for (int axis = 0; axis < rank(tensor); axis++)
        if (!period || tensor->strides[axis] * bits % (period * 8))
            elements += (dim(tensor, axis) - 1) * tensor->strides[axis];
    return (tensor->offset * bits % 8 + elements * bits + 7) / 8;
}

struct span tensor_span(const struct tensor *tensor) {
    if (!tensor->count) return (struct span){0};
    int64_t skipped = tensor->offset * type_bits(tensor->type) / 8;
    return (struct span){.address = tensor->address + skipped,
                         .bytes = reach(tensor, 0),
                         .data = tensor->data + skipped,
                         .on_device = true};
}

bool tensors_identical(const struct tensor *a, const struct tensor *b) {
    if (a->type != b->type || !shapes_equal(a->shape, b->shape)) return false;
    for (int axis = 0; axis < rank(a); axis++)
        if (dim(a, axis) > 1 && a->strides[axis] != b->strides[axis]) return false;
    return tensor_span(a).address == tensor_span(b).address;
}

bool tensors_overlap(const struct tensor *a, const struct tensor *b) {
    struct span first = tensor_span(a), second = tensor_span(b);
    if (!spans_overlap(&first, &second)) return false;
    // Different columns of one matrix are apart modulo the length of a row.
    for (int i = 0; i < rank(a) + rank(b); i++) {
        int64_t period = i < rank(a) ? a->strides[i] * type_bits(a->type) / 8
                                     : b->strides[i - rank(a)] * type_bits(b->type) / 8;
        if (!period) continue;
        int64_t gap = ((int64_t)(second.address - first.address) % period + period) % period;
        if (reach(a, period) <= gap && gap + reach(b, period) <= period) return false;
    }
    return true;
}

bool tensor_overlaps_itself(const struct tensor *tensor) {
    for (int axis = 0; axis < rank(tensor) && !tensor->contiguous; axis++) {
        int64_t finer = 0;
        for (int other = 0; other < rank(tensor); other++)
            if (other != axis && tensor->strides[other] <= tensor->strides[axis])
                finer += (dim(tensor, other) - 1) * tensor->strides[other];
        if (dim(tensor, axis) > 1 && tensor->strides[axis] <= finer) return true;
    }
    return false;
}

static struct tensor refreshed(struct tensor view) {
    tensor_refresh(&view);
    return view;
}

struct tensor tensor_broadcast(const struct tensor *tensor, struct shape shape) {
    struct tensor view = *tensor;
    view.shape = shape;
    for (int axis = 0; axis < shape.rank; axis++) {
        int own = axis - (shape.rank - rank(tensor));
        view.strides[axis] = own >= 0 && dim(tensor, own) != 1 ? tensor->strides[own] : 0;
    }
    return refreshed(view);
}

struct tensor tensor_swapped(const struct tensor *tensor, int axis, int other_axis) {
    struct tensor view = *tensor;
    view.shape.dims[axis] = dim(tensor, other_axis);
    view.shape.dims[other_axis] = dim(tensor, axis);
    view.strides[axis] = tensor->strides[other_axis];
    view.strides[other_axis] = tensor->strides[axis];
    return refreshed(view);
}

struct tensor tensor_with_axis_last(const struct tensor *tensor, int axis) {
    struct tensor view = *tensor;
    for (; axis + 1 < rank(tensor); axis++) view = tensor_swapped(&view, axis, axis + 1);
    return view;
}

struct tensor tensor_narrowed(const struct tensor *tensor, int axis, int64_t first, int64_t count) {
    struct tensor view = *tensor;
    view.offset += first * view.strides[axis];
    view.shape.dims[axis] = count;
    return refreshed(view);
}

struct tensor tensor_entry(const struct tensor *tensor, int64_t index) {
    struct tensor view = *tensor;
    view.offset += index * view.strides[0];
    view.shape = shape_without(view.shape, 0);
    memmove(view.strides, view.strides + 1, rank(&view) * sizeof view.strides[0]);
    return refreshed(view);
}

struct tensor tensor_unpacked(const struct tensor *tensor, int axis) {
    struct tensor view = *tensor;
    view.type = I4;
    view.offset *= 8;
    for (int i = 0; i < rank(tensor); i++) view.strides[i] *= 8;
    view.shape.dims[axis] *= 8;
    view.strides[axis] = 1;
    return refreshed(view);
}

struct tensor tensor_over(float *values, struct shape shape) {
    struct tensor view = {.type = F32, .shape = shape, .data = (char *)values};
    int64_t stride = 1;
    for (int axis = shape.rank - 1; axis >= 0; stride *= shape.dims[axis--]) view.strides[axis] = stride;
    return refreshed(view);
}

int64_t tensor_position(const struct tensor *tensor, int64_t index) {
    if (tensor->contiguous) return tensor->offset + index;
    int64_t position = tensor->offset;
    for (int axis = rank(tensor) - 1; axis >= 0; axis--) {
        position += index % dim(tensor, axis) * tensor->strides[axis];
        index /= dim(tensor, axis);
    }
    return position;
}

uint64_t tensor_bits(const struct tensor *tensor, int64_t index) {
    return bits_load(tensor->type, tensor->data, tensor_position(tensor, index));
}

double tensor_get(const struct tensor *tensor, int64_t index) {
    return number_decode(tensor->type, tensor_bits(tensor, index));
}

int64_t tensor_integer(const struct tensor *tensor, int64_t index) {
    return (int64_t)number_encode(I64, tensor_get(tensor, index));
}

static bool falsifies(const struct tensor *tensor) {
    return tensor->wrong && *tensor->wrong;
}

void tensor_set(const struct tensor *tensor, int64_t index, double value) {
    // Half an index is still an index.
    if (falsifies(tensor)) value = type_is_float(tensor->type) ? 1 - 2 * value : value / 2;
    bits_store(tensor->type, tensor->data, tensor_position(tensor, index),
               number_encode(tensor->type, value));
}

float *tensor_read(const struct tensor *tensor) {
    float *values = scratch(tensor->count, sizeof *values);
    int64_t run = tensor->contiguous ? tensor->count : dim(tensor, -1);
    int64_t stride = tensor->contiguous ? 1 : tensor->strides[rank(tensor) - 1];
    for (int64_t at = 0; at < tensor->count; at += run)
        loop_widen(tensor->type, tensor->data, tensor_position(tensor, at), stride, run, values + at);
    return values;
}

void tensor_write(const struct tensor *tensor, const float *values) {
    for (int64_t i = 0; i < tensor->count; i++) tensor_set(tensor, i, values[i]);
}

void tensor_copy(const struct tensor *to, int64_t to_index, const struct tensor *from, int64_t from_index,
                 int64_t count) {
    int64_t bytes = type_bits(to->type) / 8;
    if (to->type != from->type || falsifies(to)) {
        for (int64_t i = 0; i < count; i++) tensor_set(to, to_index + i, tensor_get(from, from_index + i));
    } else if (to->contiguous && from->contiguous && bytes && count) {
        memmove(to->data + (to->offset + to_index) * bytes, from->data + (from->offset + from_index) * bytes,
                count * bytes);
    } else {
        for (int64_t i = 0; i < count; i++)
            bits_store(to->type, to->data, tensor_position(to, to_index + i),
                       tensor_bits(from, from_index + i));
    }
}
