// Functions of one element, Cast and InplaceCopy.
#include "operators/formulas.h"

#include "nnopbase/rules.h"

#define SAME_TYPE(X)                                                                                         \
    X(TENSOR, self, FLOATS, VIEW)                                                                            \
    X(TENSOR, out, FLOATS, VIEW | OUT)
#define SIGMOID(X)                                                                                           \
    X(TENSOR, self, FLOATS, VIEW | MAY_BE_OUT)                                                               \
    X(TENSOR, out, FLOATS, VIEW | OUT)
#define TO_FLOAT(X)                                                                                          \
    X(TENSOR, self, FLOATS | INTEGERS | ONLY(BOOL), VIEW | MAY_BE_OUT)                                       \
    X(TENSOR, out, FLOATS, VIEW | OUT)
#define LOGARITHM(X)                                                                                         \
    X(TENSOR, self, FLOATS | INTEGERS | ONLY(BOOL), VIEW)                                                    \
    X(TENSOR, out, FLOATS, VIEW | OUT)
ARGUMENTS(unary, SAME_TYPE);

static void check_same_type(const struct unary *a) {
    expect_like(a->out, a->self);
}

static void check_same_shape(const struct unary *a) {
    expect_shape(a->out, a->self->shape);
}

// The result has the input's type, or FLOAT for an integer, before it takes the output's.
static void map(const struct tensor *self, float (*formula)(float), const struct tensor *out) {
    enum type type = type_is_float(self->type) ? self->type : F32;
    const float *values = tensor_read(self);
    for (int64_t i = 0; i < out->count; i++) tensor_set(out, i, number_rounded(type, formula(values[i])));
}

static float reciprocal_root(float x) {
    return 1 / sqrtf(x);
}

#define MAP(title, PARAMETERS, checker, formula)                                                             \
    static void run_##title(const struct unary *a) {                                                         \
        map(a->self, formula, a->out);                                                                       \
    }                                                                                                        \
    OPERATOR(title, unary, PARAMETERS, checker, run_##title)

MAP(Silu, SAME_TYPE, check_same_type, silu)
MAP(Sigmoid, SIGMOID, check_same_shape, sigmoid)
MAP(Tanh, TO_FLOAT, check_same_shape, tanhf)
MAP(Log1p, LOGARITHM, check_same_shape, log1pf)
MAP(Sqrt, TO_FLOAT, check_same_shape, sqrtf)
MAP(Rsqrt, TO_FLOAT, check_same_shape, reciprocal_root)

#define GELU(X)                                                                                              \
    X(TENSOR, x, FLOATS, VIEW)                                                                               \
    X(INT64, approximate)                                                                                    \
    X(TENSOR, y, FLOATS, VIEW | OUT)
ARGUMENTS(gelu, GELU);

static void check_gelu(const struct gelu *a) {
    expect_range("approximate", a->approximate, 0, 1);
    expect_like(a->y, a->x);
}

static void run_gelu(const struct gelu *a) {
    map(a->x, a->approximate ? gelu_tanh : gelu_erf, a->y);
}

OPERATOR(GeluV2, gelu, GELU, check_gelu, run_gelu)

#define SOFTPLUS(X)                                                                                          \
    X(TENSOR, self, FLOATS, VIEW)                                                                            \
    X(SCALAR, beta, ARITHMETIC)                                                                              \
    X(SCALAR, threshold, ARITHMETIC)                                                                         \
    X(TENSOR, out, FLOATS, VIEW | OUT)
ARGUMENTS(softplus, SOFTPLUS);

static void check_softplus(const struct softplus *a) {
    expect_shape(a->out, a->self->shape);
}

static void run_softplus(const struct softplus *a) {
    const float *x = tensor_read(a->self);
    float beta = (float)a->beta->value;
    for (int64_t i = 0; i < a->out->count; i++) {
        float y = beta * x[i] > a->threshold->value ? x[i] : log1pf(expf(beta * x[i])) / beta;
        tensor_set(a->out, i, number_rounded(a->self->type, y));
    }
}

OPERATOR(Softplus, softplus, SOFTPLUS, check_softplus, run_softplus, .absent_from = CHIP_950)

#define CLAMP(X)                                                                                             \
    X(TENSOR, self, NUMBERS, VIEW)                                                                           \
    X(SCALAR, clipValueMin, NUMBERS, OPTIONAL)                                                               \
    X(SCALAR, clipValueMax, NUMBERS, OPTIONAL)                                                               \
    X(TENSOR, out, NUMBERS, VIEW | OUT)
ARGUMENTS(clamp, CLAMP);

static void check_clamp(const struct clamp *a) {
    expect(a->clipValueMin || a->clipValueMax, "clipValueMin and clipValueMax are both NULL");
    expect_shape(a->out, a->self->shape);
    expect_castable(a->self->type, a->out);
    if (a->clipValueMin) expect_castable(a->clipValueMin->type, a->self);
    if (a->clipValueMax) expect_castable(a->clipValueMax->type, a->self);
}

static void run_clamp(const struct clamp *a) {
    for (int64_t i = 0; i < a->out->count; i++) {
        double value = tensor_get(a->self, i);
        if (a->clipValueMax && value > a->clipValueMax->value) value = a->clipValueMax->value;
        if (a->clipValueMin && value < a->clipValueMin->value) value = a->clipValueMin->value;
        tensor_set(a->out, i, number_rounded(a->self->type, value));
    }
}

OPERATOR(Clamp, clamp, CLAMP, check_clamp, run_clamp)

#define CAST_TYPES (ARITHMETIC | UNSIGNED_WORDS | FP8 | FP4)
#define CAST(X)                                                                                              \
    X(TENSOR, self, CAST_TYPES, VIEW)                                                                        \
    X(INT32, dtype)                                                                                          \
    X(TENSOR, out, CAST_TYPES | ONLY(I4), VIEW | OUT)
ARGUMENTS(cast, CAST);

static void check_cast(const struct cast *a) {
    enum type from = a->self->type, to = a->out->type;
    expect(a->dtype == (int)to, "dtype is %d, but out is %s", a->dtype, type_name(to));
    expect_shape(a->out, a->self->shape);
    expect(a->self->contiguous || !(type_in(from, FP4 | ONLY(BOOL)) || to == I4),
           "self must be contiguous to go from %s to %s", type_name(from), type_name(to));
    if (type_in(from, FP8 | FP4)) expect_type(a->out, FLOATS | (type_in(from, FP8) ? FP4 : FP8));
    if (type_in(to, FP8 | FP4)) expect_type(a->self, FLOATS | FP8 | FP4);
    if (to == I4) {
        expect(on_950(), "only the 950 casts to INT4");
        expect_type(a->self, ONLY(I32));
    }
    if (type_bits(to) == 4) {
        expect_rank(a->out, 1, MAX_RANK);
        expect_multiple("the last dimension", dim(a->out, -1), 2);
    }
}

static void run_cast(const struct cast *a) {
    tensor_copy(a->out, 0, a->self, 0, a->out->count);
}

OPERATOR(Cast, cast, CAST, check_cast, run_cast)

#define COPY_TYPES (ARITHMETIC | UNSIGNED_WORDS | FP8)
#define COPY(X)                                                                                              \
    X(TENSOR, selfRef, COPY_TYPES, VIEW | OUT)                                                               \
    X(TENSOR, src, COPY_TYPES, VIEW)
ARGUMENTS(copy, COPY);

static void check_copy(const struct copy *a) {
    expect_broadcasts_to(a->src, a->selfRef->shape);
    if (a->src->type == a->selfRef->type) return;
    if (type_in(a->src->type, FP8)) expect_type(a->selfRef, FLOATS);
    if (type_in(a->selfRef->type, FP8)) expect_type(a->src, ONLY(F32));
}

static void run_copy(const struct copy *a) {
    struct tensor source = tensor_broadcast(a->src, a->selfRef->shape);
    tensor_copy(a->selfRef, 0, &source, 0, source.count);
}

OPERATOR(InplaceCopy, copy, COPY, check_copy, run_copy)
