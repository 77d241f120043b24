#include "nnopbase/loops.h"
#include "nnopbase/rules.h"

#include <math.h>

static void check_norm(const struct tensor *x, const struct tensor *gamma, double epsilon,
                       const struct tensor *rstd) {
    expect_rank(x, 1, MAX_RANK);
    expect_rank(gamma, 1, rank(x));
    struct shape one_per_row = x->shape;
    for (int axis = -rank(gamma); axis < 0; axis++) {
        expect(dim(gamma, axis) == dim(x, axis), "gamma, %s, does not match the end of %s, %s",
               shape_text(gamma->shape), x->name, shape_text(x->shape));
        one_per_row = shape_with(one_per_row, axis, 1);
    }
    expect_shape(rstd, one_per_row);
    expect(epsilon >= 0, "epsilon is %g", epsilon);
}

static void normalize(float *x, const struct tensor *gamma, double epsilon, const struct tensor *y,
                      const struct tensor *rstd) {
    const float *weights = tensor_read(gamma);
    int64_t width = gamma->count;
    for (int64_t row = 0; row < rstd->count; row++) {
        float *values = x + row * width;
        float factor = 1 / sqrtf(loop_dot(values, values, width, false) / (float)width + (float)epsilon);
        // The kernel returns to the input's type before it applies gamma.
        for (int64_t i = 0; i < width; i++)
            values[i] = (float)number_rounded(gamma->type, values[i] * factor) * weights[i];
        tensor_set(rstd, row, factor);
    }
    tensor_write(y, x);
}

#define RMS_NORM(X)                                                                                          \
    X(TENSOR, x, FLOATS, VIEW)                                                                               \
    X(TENSOR, gamma, FLOATS, STRIDED)                                                                        \
    X(REAL, epsilon)                                                                                         \
    X(TENSOR, yOut, FLOATS, VIEW | OUT)                                                                      \
    X(TENSOR, rstdOut, ONLY(F32), VIEW | OUT)
ARGUMENTS(rms_norm, RMS_NORM);

static void check_rms_norm(const struct rms_norm *a) {
    expect_type(a->gamma, ONLY(a->x->type) | ONLY(F32));
    expect_like(a->yOut, a->x);
    check_norm(a->x, a->gamma, a->epsilon, a->rstdOut);
}

static void run_rms_norm(const struct rms_norm *a) {
    normalize(tensor_read(a->x), a->gamma, a->epsilon, a->yOut, a->rstdOut);
}

OPERATOR(RmsNorm, rms_norm, RMS_NORM, check_rms_norm, run_rms_norm, .tiled = true, .needs_workspace = true)

#define ADD_RMS_NORM(X)                                                                                      \
    X(TENSOR, x1, FLOATS, VIEW)                                                                              \
    X(TENSOR, x2, FLOATS, VIEW)                                                                              \
    X(TENSOR, gamma, FLOATS, STRIDED)                                                                        \
    X(REAL, epsilon)                                                                                         \
    X(TENSOR, yOut, FLOATS, VIEW | OUT)                                                                      \
    X(TENSOR, rstdOut, ONLY(F32), VIEW | OUT)                                                                \
    X(TENSOR, xOut, FLOATS, VIEW | OUT)
#define INPLACE_ADD_RMS_NORM(X)                                                                              \
    X(TENSOR, x1, FLOATS, IN_OUT)                                                                            \
    X(TENSOR, x2, FLOATS, IN_OUT)                                                                            \
    X(TENSOR, gamma, FLOATS)                                                                                 \
    X(REAL, epsilon)                                                                                         \
    X(TENSOR, rstdOut, ONLY(F32), OUT)
ARGUMENTS(add_rms_norm, ADD_RMS_NORM);

static void check_add_rms_norm(const struct add_rms_norm *a) {
    expect_like(a->x2, a->x1);
    expect_like(a->yOut, a->x1);
    expect_like(a->xOut, a->x1);
    expect_type(a->gamma, ONLY(a->x1->type));
    check_norm(a->x1, a->gamma, a->epsilon, a->rstdOut);
}

static void run_add_rms_norm(const struct add_rms_norm *a) {
    float *sum = tensor_read(a->x1);
    const float *other = tensor_read(a->x2);
    for (int64_t i = 0; i < a->x1->count; i++) sum[i] = (float)number_rounded(a->x1->type, sum[i] + other[i]);
    tensor_write(a->xOut ? a->xOut : a->x2, sum);
    normalize(sum, a->gamma, a->epsilon, a->yOut ? a->yOut : a->x1, a->rstdOut);
}

OPERATOR(AddRmsNorm, add_rms_norm, ADD_RMS_NORM, check_add_rms_norm, run_add_rms_norm,
         .needs_workspace = true)
OPERATOR(InplaceAddRmsNorm, add_rms_norm, INPLACE_ADD_RMS_NORM, check_add_rms_norm, run_add_rms_norm, RECENT,
         .needs_workspace = true)

#define LAYER_NORM(X)                                                                                        \
    X(TENSOR, input, FLOATS, VIEW)                                                                           \
    X(ARRAY, normalizedShape)                                                                                \
    X(TENSOR, weightOptional, FLOATS, STRIDED | OPTIONAL)                                                    \
    X(TENSOR, biasOptional, FLOATS, STRIDED | OPTIONAL)                                                      \
    X(REAL, eps)                                                                                             \
    X(TENSOR, out, FLOATS, VIEW | OUT)                                                                       \
    X(TENSOR, meanOutOptional, 0, ABSENT)                                                                    \
    X(TENSOR, rstdOutOptional, 0, ABSENT)
ARGUMENTS(layer_norm, LAYER_NORM);

static struct shape normalized_shape(const struct layer_norm *a) {
    struct shape shape = {0};
    for (int i = 0; i < a->normalizedShape->count; i++)
        shape = shape_appended(shape, a->normalizedShape->values[i]);
    return shape;
}

static void check_layer_norm(const struct layer_norm *a) {
    expect_range("the length of normalizedShape", a->normalizedShape->count, 1, rank(a->input));
    struct shape shape = normalized_shape(a);
    for (int back = 1; back <= shape.rank; back++)
        expect(shape.dims[shape.rank - back] == dim(a->input, -back),
               "normalizedShape, %s, does not match the end of input, %s", shape_text(shape),
               shape_text(a->input->shape));
    expect_shape(a->weightOptional, shape);
    expect_shape(a->biasOptional, shape);
    expect_type(a->weightOptional, ONLY(a->input->type) | ONLY(F32));
    expect_type(a->biasOptional,
                a->weightOptional ? ONLY(a->weightOptional->type) : ONLY(a->input->type) | ONLY(F32));
    expect_like(a->out, a->input);
}

static void run_layer_norm(const struct layer_norm *a) {
    int64_t width = shape_count(normalized_shape(a));
    const float *weights = a->weightOptional ? tensor_read(a->weightOptional) : NULL;
    const float *biases = a->biasOptional ? tensor_read(a->biasOptional) : NULL;
    float *all = tensor_read(a->input);
    for (float *row = all; row < all + a->input->count; row += width) {
        float sum = 0;
        for (int64_t i = 0; i < width; i++) sum += row[i];
        for (int64_t i = 0; i < width; i++) row[i] -= sum / (float)width;
        float factor = 1 / sqrtf(loop_dot(row, row, width, false) / (float)width + (float)a->eps);
        for (int64_t i = 0; i < width; i++)
            row[i] = row[i] * factor * (weights ? weights[i] : 1) + (biases ? biases[i] : 0);
    }
    tensor_write(a->out, all);
}

OPERATOR(LayerNorm, layer_norm, LAYER_NORM, check_layer_norm, run_layer_norm, .needs_workspace = true)
