#include "operators/product.h"

#include "runtime/queue.h"

#define FACTORS(X)                                                                                           \
    X(TENSOR, mat1, FLOATS, VIEW)                                                                            \
    X(TENSOR, mat2, FLOATS, VIEW)
#define RESULT(X)                                                                                            \
    X(TENSOR, out, FLOATS, VIEW | OUT)                                                                       \
    X(INT8, cubeMathType)
#define MATMUL(X) FACTORS(X) RESULT(X)
#define ADDMM(X)                                                                                             \
    X(TENSOR, self, FLOATS, VIEW | MAY_BE_OUT)                                                               \
    FACTORS(X) X(SCALAR, beta, NUMBERS & ~ONLY(BF16))                                                        \
    X(SCALAR, alpha, NUMBERS & ~ONLY(BF16))                                                                  \
    RESULT(X)
ARGUMENTS(matmul, ADDMM);

enum math_type { KEEP_TYPE, ALLOW_LESS_PRECISION, USE_FP16, USE_HF32 };

static enum type operand_type(const struct matmul *a) {
    return type_promoted(a->mat1->type, a->mat2->type);
}

static void expect_mixable(const struct tensor *a, const struct tensor *b) {
    expect(on_950() || (a->type == BF16) == (b->type == BF16),
           "%s is %s and %s is %s, which A2 and A3 cannot mix", a->name, type_name(a->type), b->name,
           type_name(b->type));
}

// A vector stands for a matrix of one row on the left, and of one column on the right.
static struct tensor as_matrices(const struct tensor *tensor, bool on_the_right) {
    if (rank(tensor) > 1) return *tensor;
    struct tensor row = tensor_broadcast(tensor, SHAPE(1, dim(tensor, 0)));
    return on_the_right ? tensor_swapped(&row, 0, 1) : row;
}

static struct shape batch_of(const struct tensor *left, const struct tensor *right) {
    return expect_broadcast(shape_without(shape_without(left->shape, -1), -1),
                            shape_without(shape_without(right->shape, -1), -1));
}

static void check_matmul(const struct matmul *a) {
    expect_rank(a->mat1, 1, 6);
    expect_rank(a->mat2, 1, 6);
    expect_mixable(a->mat1, a->mat2);
    expect_range("cubeMathType", a->cubeMathType, KEEP_TYPE, USE_HF32);
    expect(a->cubeMathType != USE_FP16 || operand_type(a) != BF16, "cubeMathType 2 is not for BF16");
    expect(a->cubeMathType != USE_HF32 || operand_type(a) == F32, "cubeMathType 3 is only for FLOAT");
    struct tensor left = as_matrices(a->mat1, false), right = as_matrices(a->mat2, true);
    expect(dim(&left, -1) == dim(&right, -2), "%s cannot be multiplied by %s", shape_text(left.shape),
           shape_text(right.shape));
    struct shape shape = batch_of(&left, &right);
    if (rank(a->mat1) > 1) shape = shape_appended(shape, dim(&left, -2));
    if (rank(a->mat2) > 1) shape = shape_appended(shape, dim(&right, -1));
    expect_shape(a->out, shape);
}

static void check_batch_matmul(const struct matmul *a) {
    expect_rank(a->mat1, 3, 3);
    expect_rank(a->mat2, 3, 3);
    check_matmul(a);
}

static void check_addmm(const struct matmul *a) {
    expect_rank(a->self, 1, 2);
    expect_rank(a->mat1, 2, 2);
    expect_rank(a->mat2, 2, 2);
    check_matmul(a);
    expect_mixable(a->self, a->mat1);
    expect_broadcasts_to(a->self, a->out->shape);
    expect_type(a->out, ONLY(type_promoted(a->self->type, operand_type(a))));
}

// Any cubeMathType but 0 cuts a FLOAT operand down to ten bits of fraction.
static struct tensor as_computed(const struct matmul *a, struct tensor matrix) {
    if (a->cubeMathType == KEEP_TYPE || matrix.type != F32) return matrix;
    float *values = tensor_read(&matrix);
    for (int64_t i = 0; i < matrix.count; i++)
        values[i] = (float)(a->cubeMathType == USE_FP16
                                ? number_rounded(F16, values[i])
                                : number_decode(F32, number_encode(F32, values[i]) & 0xFFFFE000));
    return tensor_over(values, matrix.shape);
}

static struct tensor matrix_at(const struct tensor *tensor, struct shape batch, int64_t index) {
    struct tensor view =
        tensor_broadcast(tensor, shape_appended(shape_appended(batch, dim(tensor, -2)), dim(tensor, -1)));
    for (int64_t count = shape_count(batch); rank(&view) > 2; index %= count) {
        count /= dim(&view, 0);
        view = tensor_entry(&view, index / count);
    }
    return view;
}

static float *product_at(const struct matmul *a, struct shape batch, int64_t index) {
    struct tensor left = as_matrices(a->mat1, false), right = as_matrices(a->mat2, true);
    left = as_computed(a, matrix_at(&left, batch, index));
    right = as_computed(a, matrix_at(&right, batch, index));
    return multiply(&left, &right, !queue_running_card()->consistent);
}

// Only BatchMatMul's page promises a FLOAT result that was not first rounded to the operands' type.
static void run_products(const struct matmul *a, enum type result_type) {
    struct tensor left = as_matrices(a->mat1, false), right = as_matrices(a->mat2, true);
    struct shape batch = batch_of(&left, &right);
    int64_t size = dim(&left, -2) * dim(&right, -1);
    for (int64_t index = 0; index < shape_count(batch); index++) {
        const float *sums = product_at(a, batch, index);
        for (int64_t i = 0; i < size; i++)
            tensor_set(a->out, index * size + i, number_rounded(result_type, sums[i]));
    }
}

static void run_matmul(const struct matmul *a) {
    run_products(a, operand_type(a));
}

static void run_batch_matmul(const struct matmul *a) {
    run_products(a, a->out->type == F32 ? F32 : operand_type(a));
}

static void run_addmm(const struct matmul *a) {
    const float *sums = product_at(a, (struct shape){0}, 0);
    struct tensor self = tensor_broadcast(a->self, a->out->shape);
    const float *addends = tensor_read(&self);
    float alpha = (float)a->alpha->value, beta = (float)a->beta->value;
    for (int64_t i = 0; i < a->out->count; i++)
        tensor_set(a->out, i, alpha * sums[i] + (beta != 0 ? beta * addends[i] : 0));
}

OPERATOR(Matmul, matmul, MATMUL, check_matmul, run_matmul, .needs_workspace = true)
OPERATOR(BatchMatMul, matmul, MATMUL, check_batch_matmul, run_batch_matmul, .needs_workspace = true)
OPERATOR(Addmm, matmul, ADDMM, check_addmm, run_addmm, .needs_workspace = true)
