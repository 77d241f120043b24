// Activations in which one half of the input gates the other.
#include "nnopbase/rules.h"
#include "operators/formulas.h"

static void check_halving(const struct tensor *x, int64_t dim_argument, const struct tensor *out) {
    int axis = expect_axis(x, dim_argument);
    expect_multiple("the dimension that is split", dim(x, axis), 2);
    expect_type(out, ONLY(x->type));
    expect_shape(out, shape_with(x->shape, axis, dim(x, axis) / 2));
}

static float *read_half(const struct tensor *x, int64_t dim_argument, bool second) {
    int axis = expect_axis(x, dim_argument);
    int64_t size = dim(x, axis) / 2;
    struct tensor half = tensor_narrowed(x, axis, second ? size : 0, size);
    return tensor_read(&half);
}

#define SWIGLU(X)                                                                                            \
    X(TENSOR, x, FLOATS, EMPTY)                                                                              \
    X(INT64, dim)                                                                                            \
    X(TENSOR, out, FLOATS, EMPTY | OUT)
ARGUMENTS(swiglu, SWIGLU);

static void check_swiglu(const struct swiglu *a) {
    check_halving(a->x, a->dim, a->out);
}

static void run_swiglu(const struct swiglu *a) {
    const float *gate = read_half(a->x, a->dim, false), *up = read_half(a->x, a->dim, true);
    for (int64_t i = 0; i < a->out->count; i++) tensor_set(a->out, i, silu(gate[i]) * up[i]);
}

OPERATOR(SwiGlu, swiglu, SWIGLU, check_swiglu, run_swiglu)

#define GEGLU(X)                                                                                             \
    X(TENSOR, self, FLOATS, VIEW)                                                                            \
    X(INT64, dim)                                                                                            \
    X(INT64, approximate)                                                                                    \
    X(FLAG, activateLeft)                                                                                    \
    X(TENSOR, out, FLOATS, VIEW | OUT)                                                                       \
    X(TENSOR, outGelu, FLOATS, VIEW | OUT)
ARGUMENTS(geglu, GEGLU);

static void check_geglu(const struct geglu *a) {
    expect_range("approximate", a->approximate, 0, 1);
    check_halving(a->self, a->dim, a->out);
    expect_like(a->outGelu, a->out);
}

static void run_geglu(const struct geglu *a) {
    const float *gate = read_half(a->self, a->dim, !a->activateLeft),
                *up = read_half(a->self, a->dim, a->activateLeft);
    for (int64_t i = 0; i < a->out->count; i++) {
        float gelu =
            (float)number_rounded(a->out->type, a->approximate ? gelu_tanh(gate[i]) : gelu_erf(gate[i]));
        tensor_set(a->outGelu, i, gelu);
        tensor_set(a->out, i, gelu * up[i]);
    }
}

OPERATOR(GeGluV3, geglu, GEGLU, check_geglu, run_geglu)

#define CLIPPED(X)                                                                                           \
    X(TENSOR, x, FLOATS)                                                                                     \
    X(TENSOR, groupIndex, ONLY(I64), OPTIONAL)                                                               \
    X(INT64, dim)                                                                                            \
    X(REAL, alpha)                                                                                           \
    X(REAL, limit)                                                                                           \
    X(REAL, bias)                                                                                            \
    X(FLAG, interleaved)                                                                                     \
    X(TENSOR, out, FLOATS, OUT)
ARGUMENTS(clipped, CLIPPED);

static void check_clipped(const struct clipped *a) {
    check_halving(a->x, a->dim, a->out);
    expect(a->limit > 0, "limit is %g, and must be positive", a->limit);
    expect_rank(a->groupIndex, 1, 1);
    if (a->groupIndex) expect_range("the length of groupIndex", a->groupIndex->count, 1, 1024);
}

static void run_clipped(const struct clipped *a) {
    int64_t width = 1; // the axis that is split and all after it count as one
    for (int axis = expect_axis(a->x, a->dim); axis < rank(a->out); axis++) width *= dim(a->out, axis);
    int64_t rows = a->out->count / width;
    if (a->groupIndex) rows = total_of(a->groupIndex, rows);
    const float *x = tensor_read(a->x);
    float limit = (float)a->limit;
    for (int64_t i = 0; i < rows * width; i++) {
        int64_t at = a->interleaved ? 2 * i : i + i / width * width;
        float gate = x[at], up = x[at + (a->interleaved ? 1 : width)];
        bool supported = isfinite(gate) && isfinite(up);
        gate = fminf(gate, limit);
        up = fmaxf(-limit, fminf(up, limit));
        tensor_set(a->out, i,
                   supported ? gate * sigmoid((float)a->alpha * gate) * (up + (float)a->bias) : NAN);
    }
}

OPERATOR(ClippedSwiglu, clipped, CLIPPED, check_clipped, run_clipped, RECENT)
