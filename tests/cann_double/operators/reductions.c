// Operators that work along an axis.
#include "nnopbase/rules.h"
#include "operators/formulas.h"

#define SOFTMAX(X)                                                                                           \
    X(TENSOR, self, FLOATS, VIEW)                                                                            \
    X(INT64, dim)                                                                                            \
    X(TENSOR, out, FLOATS, VIEW | OUT)
ARGUMENTS(softmax, SOFTMAX);

static void check_softmax(const struct softmax *a) {
    expect_axis(a->self, a->dim);
    expect_shape(a->out, a->self->shape);
}

static void run_softmax(const struct softmax *a) {
    int axis = expect_axis(a->self, a->dim);
    struct tensor self = tensor_with_axis_last(a->self, axis), out = tensor_with_axis_last(a->out, axis);
    float *values = tensor_read(&self);
    for (int64_t at = 0; at < self.count; at += dim(&self, -1)) softmax(values + at, dim(&self, -1));
    for (int64_t i = 0; i < out.count; i++) tensor_set(&out, i, number_rounded(self.type, values[i]));
}

OPERATOR(Softmax, softmax, SOFTMAX, check_softmax, run_softmax, .needs_workspace = true)

#define TOP_K(X)                                                                                             \
    X(TENSOR, self, NUMBERS, VIEW)                                                                           \
    X(INT64, k)                                                                                              \
    X(INT64, dim)                                                                                            \
    X(FLAG, largest)                                                                                         \
    X(FLAG, sorted)                                                                                          \
    X(TENSOR, valuesOut, NUMBERS, VIEW | OUT)                                                                \
    X(TENSOR, indicesOut, ONLY(I64), VIEW | OUT)
ARGUMENTS(top_k, TOP_K);

static void check_top_k(const struct top_k *a) {
    int axis = expect_axis(a->self, a->dim);
    expect_range("k", a->k, 0, dim(a->self, axis));
    expect(a->sorted, "sorted must be true");
    expect_type(a->valuesOut, ONLY(a->self->type));
    expect_shape(a->valuesOut, shape_with(a->self->shape, axis, a->k));
    expect_shape(a->indicesOut, a->valuesOut->shape);
}

static void run_top_k(const struct top_k *a) {
    int axis = expect_axis(a->self, a->dim);
    struct tensor self = tensor_with_axis_last(a->self, axis),
                  values = tensor_with_axis_last(a->valuesOut, axis),
                  indices = tensor_with_axis_last(a->indicesOut, axis);
    int64_t width = dim(&self, -1);
    double sign = a->largest ? 1 : -1;
    struct ranked *items = scratch(width, sizeof *items);
    for (int64_t row = 0; row < self.count / width; row++) {
        for (int64_t i = 0; i < width; i++)
            items[i] = (struct ranked){sign * tensor_get(&self, row * width + i), i};
        sort_ranked(items, width);
        for (int64_t i = 0; i < a->k; i++) {
            tensor_set(&values, row * a->k + i, sign * items[i].value);
            tensor_set(&indices, row * a->k + i, (double)items[i].index);
        }
    }
}

OPERATOR(Topk, top_k, TOP_K, check_top_k, run_top_k, .needs_workspace = true)

#define ARGMAX(X)                                                                                            \
    X(TENSOR, self, NUMBERS, STRIDED)                                                                        \
    X(INT64, dim)                                                                                            \
    X(FLAG, keepdim)                                                                                         \
    X(TENSOR, out, INDICES, STRIDED | OUT)
ARGUMENTS(arg_max, ARGMAX);

static void check_arg_max(const struct arg_max *a) {
    int axis = expect_axis(a->self, a->dim);
    expect_shape(a->out,
                 a->keepdim ? shape_with(a->self->shape, axis, 1) : shape_without(a->self->shape, axis));
}

static void run_arg_max(const struct arg_max *a) {
    struct tensor self = tensor_with_axis_last(a->self, expect_axis(a->self, a->dim));
    int64_t width = dim(&self, -1);
    for (int64_t row = 0; row < a->out->count; row++) {
        struct ranked best = {-INFINITY, 0};
        for (int64_t i = 0; i < width && !isnan(best.value); i++) {
            double value = tensor_get(&self, row * width + i);
            if (value > best.value || isnan(value)) best = (struct ranked){value, i};
        }
        tensor_set(a->out, row, (double)best.index);
    }
}

OPERATOR(ArgMax, arg_max, ARGMAX, check_arg_max, run_arg_max, .needs_workspace = true)

#define REDUCE_SUM(X)                                                                                        \
    X(TENSOR, self, ARITHMETIC, VIEW)                                                                        \
    X(ARRAY, dims)                                                                                           \
    X(FLAG, keepDims)                                                                                        \
    X(INT32, dtype)                                                                                          \
    X(TENSOR, out, ARITHMETIC, VIEW | OUT)
ARGUMENTS(reduce_sum, REDUCE_SUM);

// A bit for each axis. No dims means all of them.
static unsigned summed_axes(const struct reduce_sum *a) {
    unsigned axes = a->dims->count ? 0 : ~0U;
    for (int64_t i = 0; i < a->dims->count; i++) {
        int axis = expect_axis(a->self, a->dims->values[i]);
        expect(!(axes >> axis & 1), "dims has axis %d twice", axis);
        axes |= 1U << axis;
    }
    return axes;
}

static void check_reduce_sum(const struct reduce_sum *a) {
    unsigned axes = summed_axes(a);
    struct shape shape = a->self->shape;
    for (int axis = shape.rank - 1; axis >= 0; axis--)
        if (axes >> axis & 1) shape = a->keepDims ? shape_with(shape, axis, 1) : shape_without(shape, axis);
    expect_shape(a->out, shape);
    expect(a->dtype == (int)a->out->type, "dtype is %d, but out is %s", a->dtype, type_name(a->out->type));
}

static void run_reduce_sum(const struct reduce_sum *a) {
    unsigned axes = summed_axes(a);
    struct tensor self = *a->self;
    for (int axis = rank(&self) - 1; axis >= 0; axis--)
        if (axes >> axis & 1) self = tensor_with_axis_last(&self, axis);
    int64_t width = self.count / a->out->count;
    enum type sum_type = type_in(a->out->type, FLOATS) ? F32 : F64;
    for (int64_t row = 0; row < a->out->count; row++) {
        double sum = 0;
        for (int64_t i = 0; i < width; i++)
            sum = number_rounded(sum_type,
                                 sum + number_rounded(a->out->type, tensor_get(&self, row * width + i)));
        tensor_set(a->out, row, sum);
    }
}

OPERATOR(ReduceSum, reduce_sum, REDUCE_SUM, check_reduce_sum, run_reduce_sum, .needs_workspace = true)
