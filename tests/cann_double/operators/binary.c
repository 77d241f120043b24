// Arithmetic on two tensors, or on a tensor and a scalar.
#include "nnopbase/rules.h"

#define SELF(X) X(TENSOR, self, ARITHMETIC, VIEW | MAY_BE_OUT)
#define RESULT(X) X(TENSOR, out, ARITHMETIC, VIEW | OUT)
#define SUM(X)                                                                                               \
    SELF(X) X(TENSOR, other, ARITHMETIC, VIEW | MAY_BE_OUT)                                                  \
    X(SCALAR, alpha, ARITHMETIC)                                                                             \
    RESULT(X)
#define PRODUCT(X)                                                                                           \
    SELF(X) X(TENSOR, other, ARITHMETIC, VIEW | MAY_BE_OUT)                                                  \
    RESULT(X)
ARGUMENTS(binary, SUM);

enum sign { PLUS, MINUS, TIMES, OVER };

// Floats are combined in float, whatever their own width.
static double combined(enum sign sign, enum type type, double a, double b, double alpha) {
    bool narrow = type_in(type, FLOATS);
    if (narrow) b = (float)b * (float)alpha;
    if (!narrow) b *= alpha;
    double exact = sign == PLUS ? a + b : sign == MINUS ? a - b : sign == TIMES ? a * b : a / b;
    return number_rounded(type, exact);
}

static void expect_alpha(const struct scalar *alpha, enum type type) {
    expect(!alpha || type_is_float(type) || !type_is_float(alpha->type),
           "alpha is %s, but the operands are %s", type_name(alpha->type), type_name(type));
}

static enum type result_type(const struct binary *a, enum sign sign) {
    enum type type = type_promoted(a->self->type, a->other->type);
    return sign == OVER && !type_is_float(type) ? F32 : type;
}

static void check_binary(const struct binary *a, enum sign sign) {
    expect_shape(a->out, expect_broadcast(a->self->shape, a->other->shape));
    expect_alpha(a->alpha, result_type(a, sign));
    expect_castable(result_type(a, sign), a->out);
}

static double operand(const struct tensor *tensor, int64_t index, enum type type) {
    double value = tensor_get(tensor, index);
    return tensor->type == type ? value : number_rounded(type, value);
}

static void run_binary(const struct binary *a, enum sign sign) {
    enum type type = result_type(a, sign);
    struct tensor self = tensor_broadcast(a->self, a->out->shape),
                  other = tensor_broadcast(a->other, a->out->shape);
    double alpha = a->alpha ? a->alpha->value : 1;
    for (int64_t i = 0; i < a->out->count; i++)
        tensor_set(a->out, i, combined(sign, type, operand(&self, i, type), operand(&other, i, type), alpha));
}

#define BINARY(title, PARAMETERS, sign)                                                                      \
    static void check_##title(const struct binary *a) {                                                      \
        check_binary(a, sign);                                                                               \
    }                                                                                                        \
    static void run_##title(const struct binary *a) {                                                        \
        run_binary(a, sign);                                                                                 \
    }                                                                                                        \
    OPERATOR(title, binary, PARAMETERS, check_##title, run_##title)

BINARY(Add, SUM, PLUS)
BINARY(Sub, SUM, MINUS)
BINARY(Mul, PRODUCT, TIMES)
BINARY(Div, PRODUCT, OVER)

#define SCALAR_SUM(X)                                                                                        \
    SELF(X) X(SCALAR, other, ARITHMETIC)                                                                     \
    X(SCALAR, alpha, ARITHMETIC)                                                                             \
    RESULT(X)
#define SCALAR_PRODUCT(X)                                                                                    \
    SELF(X) X(SCALAR, other, ARITHMETIC)                                                                     \
    RESULT(X)
ARGUMENTS(with_scalar, SCALAR_SUM);

// A scalar changes the tensor's type only if it is of a higher kind.
static enum type scalar_result_type(const struct with_scalar *a) {
    if (type_is_float(a->self->type)) return a->self->type;
    if (type_is_float(a->other->type)) return F32;
    return a->self->type == BOOL ? a->other->type : a->self->type;
}

static void check_adds(const struct with_scalar *a) {
    expect_shape(a->out, a->self->shape);
    expect_alpha(a->alpha, scalar_result_type(a));
    expect_castable(scalar_result_type(a), a->out);
}

static void check_muls(const struct with_scalar *a) {
    expect_type(a->out, ONLY(a->self->type));
    check_adds(a);
}

static void run_with_scalar(const struct with_scalar *a) {
    enum type type = scalar_result_type(a);
    enum sign sign = a->alpha ? PLUS : TIMES;
    double alpha = a->alpha ? a->alpha->value : 1;
    for (int64_t i = 0; i < a->out->count; i++)
        tensor_set(a->out, i, combined(sign, type, operand(a->self, i, type), a->other->value, alpha));
}

OPERATOR(Adds, with_scalar, SCALAR_SUM, check_adds, run_with_scalar)
OPERATOR(Muls, with_scalar, SCALAR_PRODUCT, check_muls, run_with_scalar)
