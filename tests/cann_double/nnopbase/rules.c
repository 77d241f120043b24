#include "nnopbase/rules.h"

#include <string.h>

void expect_type(const struct tensor *tensor, uint64_t types) {
    require(!tensor || type_in(tensor->type, types), NN_INVALID,
            "%s is %s, but with these arguments on %s it must be %s", tensor->name, type_name(tensor->type),
            settings.soc_name, type_names(types));
}

void expect_rank(const struct tensor *tensor, int least, int most) {
    expect(!tensor || (rank(tensor) >= least && rank(tensor) <= most),
           "%s is %s, but must have %d to %d dimensions", tensor->name, shape_text(tensor->shape), least,
           most);
}

void expect_shape(const struct tensor *tensor, struct shape shape) {
    expect(!tensor || shapes_equal(tensor->shape, shape), "%s is %s, not %s", tensor->name,
           shape_text(tensor->shape), shape_text(shape));
}

void expect_either_shape(const struct tensor *tensor, struct shape one, struct shape other) {
    expect(!tensor || shapes_equal(tensor->shape, one) || shapes_equal(tensor->shape, other),
           "%s is %s, not %s or %s", tensor->name, shape_text(tensor->shape), shape_text(one),
           shape_text(other));
}

void expect_like(const struct tensor *tensor, const struct tensor *model) {
    expect_type(tensor, ONLY(model->type));
    expect_shape(tensor, model->shape);
}

void expect_absent(const struct tensor *tensor, const char *when) {
    expect(!tensor, "%s must be NULL %s", tensor->name, when);
}

void expect_present(const void *argument, const char *name, const char *when) {
    require(argument, NN_NULL, "%s is required %s", name, when);
}

void expect_range(const char *name, int64_t value, int64_t least, int64_t most) {
    expect(least != most || value == least, "%s is %" PRId64 ", not %" PRId64, name, value, least);
    expect(value >= least && value <= most, "%s is %" PRId64 ", not from %" PRId64 " to %" PRId64, name,
           value, least, most);
}

void expect_multiple(const char *name, int64_t value, int64_t unit) {
    expect(value % unit == 0, "%s is %" PRId64 ", not a multiple of %" PRId64, name, value, unit);
}

void expect_text(const char *name, const char *text, const char *wanted) {
    expect(!text || strcmp(text, wanted) == 0, "%s is '%s', but the double models only '%s'", name, text,
           wanted);
}

int expect_axis(const struct tensor *tensor, int64_t axis) {
    expect_rank(tensor, 1, MAX_RANK);
    expect_range("dim", axis, -rank(tensor), rank(tensor) - 1);
    return (int)(axis < 0 ? axis + rank(tensor) : axis);
}

struct shape expect_broadcast(struct shape a, struct shape b) {
    struct shape longer = a.rank >= b.rank ? a : b, shorter = a.rank >= b.rank ? b : a;
    for (int axis = 0; axis < shorter.rank; axis++) {
        int64_t size = shorter.dims[axis], *result = &longer.dims[axis + longer.rank - shorter.rank];
        expect(size == *result || size == 1 || *result == 1, "%s and %s do not broadcast", shape_text(a),
               shape_text(b));
        if (size != 1) *result = size;
    }
    return longer;
}

void expect_broadcasts_to(const struct tensor *tensor, struct shape shape) {
    expect(!tensor || shapes_equal(expect_broadcast(tensor->shape, shape), shape),
           "%s, %s, does not broadcast to %s", tensor->name, shape_text(tensor->shape), shape_text(shape));
}

void expect_castable(enum type type, const struct tensor *out) {
    bool castable = type_is_float(type) ? type_is_float(out->type) : type == BOOL || out->type != BOOL;
    require(castable, NN_INVALID, "the result is %s, which cannot be stored in %s, of %s", type_name(type),
            out->name, type_name(out->type));
}

int64_t index_at(const struct tensor *indices, int64_t at, int64_t limit) {
    int64_t index = tensor_integer(indices, at);
    expect_of_data(index >= 0 && index < limit, "%s[%" PRId64 "] is %" PRId64 ", outside [0, %" PRId64 ")",
                   indices->name, at, index, limit);
    return index;
}

int64_t total_of(const struct tensor *counts, int64_t rows) {
    int64_t total = 0;
    for (int64_t i = 0; i < counts->count; i++) total += index_at(counts, i, rows - total + 1);
    return total;
}
