// The dense quantized products. The double models operands of two dimensions.
#include "operators/product.h"

#define QUANTIZED (ONLY(I8) | INT4S | FP8 | ONLY(E2M1))
#define SCALES (ONLY(F32) | ONLY(BF16) | WORDS_64 | ONLY(E8M0))
#define OPERANDS(X)                                                                                          \
    X(TENSOR, x1, QUANTIZED, TRANSPOSED)                                                                     \
    X(TENSOR, x2, QUANTIZED, TRANSPOSED)
#define BIAS_AND_FLAGS(X)                                                                                    \
    X(TENSOR, bias, FLOATS | ONLY(I32), OPTIONAL)                                                            \
    X(FLAG, transposeX1)                                                                                     \
    X(FLAG, transposeX2)
#define RESULT(X) X(TENSOR, out, FLOATS | ONLY(I8) | ONLY(I32), OUT)
#define QUANT_MATMUL_V5(X)                                                                                   \
    OPERANDS(X)                                                                                              \
    X(TENSOR, x1Scale, ONLY(F32) | ONLY(E8M0), OPTIONAL)                                                     \
    X(TENSOR, x2Scale, SCALES)                                                                               \
    X(TENSOR, yScale, 0, ABSENT)                                                                             \
    X(TENSOR, x1Offset, 0, ABSENT)                                                                           \
    X(TENSOR, x2Offset, ONLY(F32), OPTIONAL)                                                                 \
    X(TENSOR, yOffset, ONLY(F32), OPTIONAL)                                                                  \
    BIAS_AND_FLAGS(X) X(INT64, groupSize)                                                                    \
    RESULT(X)
#define QUANT_MATMUL_V4(X)                                                                                   \
    OPERANDS(X)                                                                                              \
    X(TENSOR, x2Scale, SCALES & ~ONLY(E8M0))                                                                 \
    X(TENSOR, x2Offset, ONLY(F32), OPTIONAL)                                                                 \
    X(TENSOR, x1Scale, ONLY(F32), OPTIONAL)                                                                  \
    BIAS_AND_FLAGS(X) RESULT(X)
ARGUMENTS(quant_matmul, QUANT_MATMUL_V5);

#define INT8S ONLY(I8), ONLY(I8)
#define FLOAT ONLY(F32)
#define INTEGER_BIAS (NONE | ONLY(I32))

enum { V4_FORMS = 9 };

static const struct form forms[] = {
    // chips, scheme, x1, x2, x2Scale, x1Scale, bias, out
    {ALL_CHIPS, PER_CHANNEL, INT8S, WORDS_64, NONE, INTEGER_BIAS, ONLY(F16) | ONLY(I8)},
    {CHIP_950, PER_CHANNEL, INT8S, WORDS_64, NONE, INTEGER_BIAS, ONLY(BF16)},
    {ALL_CHIPS, PER_CHANNEL, INT8S, FLOAT | ONLY(BF16), NONE | FLOAT, INTEGER_BIAS | FLOAT | ONLY(BF16),
     ONLY(BF16)},
    {ALL_CHIPS, PER_CHANNEL, INT8S, FLOAT, FLOAT, INTEGER_BIAS | FLOAT | ONLY(F16), ONLY(F16)},
    {ALL_CHIPS, PER_CHANNEL, INT8S, FLOAT | ONLY(BF16), NONE, INTEGER_BIAS, ONLY(I32)},
    {ALL_CHIPS, PER_CHANNEL, ONLY(I4), ONLY(I4), WORDS_64, NONE, INTEGER_BIAS, ONLY(F16)},
    {CHIP_910, PER_CHANNEL, INT4S, INT4S, WORDS_64, NONE, INTEGER_BIAS, ONLY(F16)},
    {CHIP_910, PER_CHANNEL, INT4S, INT4S, FLOAT | ONLY(BF16), FLOAT, INTEGER_BIAS | FLOAT | ONLY(BF16),
     ONLY(BF16)},
    {CHIP_910, PER_CHANNEL, INT4S, INT4S, FLOAT, FLOAT, INTEGER_BIAS | FLOAT | ONLY(F16), ONLY(F16)},
    [V4_FORMS] = {CHIP_910, W4A8, ONLY(I8), ONLY(I32), WORDS_64, FLOAT, NONE, HALVES},
    {CHIP_950, PER_CHANNEL, FP8, FP8, WORDS_64, NONE, NONE | FLOAT, FLOATS},
    {CHIP_950, PER_CHANNEL, FP8, FP8, FLOAT, FLOAT, NONE | FLOAT, FLOATS},
    {CHIP_950, MX, FP8, FP8, ONLY(E8M0), ONLY(E8M0), NONE | FLOAT, FLOATS},
    {CHIP_950, MX, ONLY(E2M1), ONLY(E2M1), ONLY(E8M0), ONLY(E8M0), NONE | FLOAT, FLOATS},
    {CHIP_950, MX, ONLY(E4M3), ONLY(E2M1), ONLY(E8M0), ONLY(E8M0), NONE | ONLY(F16), ONLY(F16)},
    {CHIP_950, MX, ONLY(E4M3), ONLY(E2M1), ONLY(E8M0), ONLY(E8M0), NONE | ONLY(BF16), ONLY(BF16)},
};

// A product, and the views that it points to.
struct dense {
    struct product product;
    struct tensor x, weight, scale;
};

static int64_t group_size_of(int64_t m, int64_t n, int64_t k) {
    return k | n << 16 | m << 32;
}

static struct tensor oriented(const struct tensor *tensor, bool transposed) {
    struct tensor matrix = expect_matrix(tensor);
    return transposed ? tensor_swapped(&matrix, 0, 1) : matrix;
}

static void describe(const struct quant_matmul *a, struct dense *dense) {
    struct product *p = &dense->product;
    *p = (struct product){.x = a->x1,
                          .weight = a->x2,
                          .out = a->out,
                          .scale = a->x2Scale,
                          .token_scale = a->x1Scale,
                          .offset = a->x2Offset,
                          .correction = a->yOffset,
                          .bias = a->bias};
    p->scheme = expect_form(forms, operator_version() == 4 ? V4_FORMS : COUNT_OF(forms), p);
    expect_rank(a->x1, 2, 2);
    expect_rank(a->x2, 2, 2);
    dense->x = oriented(a->x1, a->transposeX1);
    dense->weight = oriented(a->x2, a->transposeX2);
    p->x = &dense->x;
    p->weight = &dense->weight;

    bool by_group = rank(a->x2Scale) == 2;
    if (p->scheme == PER_CHANNEL && by_group && a->x1Scale && type_in(a->x1->type, FP8)) p->scheme = BLOCKS;
    if (p->scheme == W4A8 && by_group) p->group = W4A8_GROUP;
    if (p->scheme == BLOCKS || p->scheme == MX) {
        p->group = p->scheme == MX ? MX_BLOCK : BLOCK;
        expect_rank(a->x2Scale, 2, 3);
        dense->scale = a->transposeX2 ? tensor_swapped(a->x2Scale, 0, 1) : *a->x2Scale;
        p->scale = &dense->scale;
    }
}

static void check_w4a8(const struct quant_matmul *a, int64_t m, int64_t k, int64_t n) {
    expect_present(a->yOffset, "yOffset", "for INT8 times INT4");
    expect_shape(a->yOffset, SHAPE(n));
    if (rank(a->x2Scale) != 2) {
        expect_multiple("k", k, 2);
        expect_range("groupSize", a->groupSize, 0, 0);
        expect_shape(a->x1Scale, SHAPE(m));
        expect_shape(a->x2Scale, SHAPE(n));
        return;
    }
    expect(!a->transposeX2 && a->x2->contiguous, "x2 must not be transposed for INT8 times INT4 in groups");
    expect_range("groupSize", a->groupSize, W4A8_GROUP, W4A8_GROUP);
    expect_multiple("k", k, W4A8_GROUP);
    expect_range("k", k, 1, 29575);
    expect_shape(a->x1Scale, SHAPE(m, 1));
    expect_shape(a->x2Scale, SHAPE(k / W4A8_GROUP, n));
}

static void check_mx(const struct quant_matmul *a, int64_t m, int64_t k, int64_t n) {
    int64_t pairs = ceil_div(k, 2 * MX_BLOCK);
    bool mixed = type_bits(a->x1->type) != type_bits(a->x2->type);
    expect(a->groupSize == group_size_of(1, 1, MX_BLOCK) || (mixed && a->groupSize == MX_BLOCK),
           "groupSize is %" PRId64 ", not 4295032864", a->groupSize);
    expect(a->x1->contiguous && a->x2->contiguous, "x1 and x2 must be contiguous, as their scales are");
    expect_shape(a->x1Scale, SHAPE(m, pairs, 2));
    expect_shape(a->x2Scale, a->transposeX2 ? SHAPE(n, pairs, 2) : SHAPE(pairs, n, 2));
    expect_shape(a->bias, mixed ? SHAPE(1, n) : SHAPE(n));
    if (a->x2->type == E2M1) expect_range("k", k, 3, INT32_MAX);
    if (!mixed) return;
    expect(a->transposeX2, "transposeX2 must be true for FP8 times FP4");
    expect_multiple("k", k, 8);
}

static void check_blocks(const struct quant_matmul *a, int64_t m, int64_t k, int64_t n) {
    int64_t down = ceil_div(k, BLOCK), across = ceil_div(n, BLOCK);
    expect(a->groupSize == group_size_of(1, BLOCK, BLOCK), "groupSize is %" PRId64 ", not 4303356032",
           a->groupSize);
    expect_shape(a->x1Scale, SHAPE(m, down));
    expect_shape(a->x2Scale, a->transposeX2 ? SHAPE(across, down) : SHAPE(down, across));
    expect_absent(a->bias, "with scales by block");
}

static void check_per_channel(const struct quant_matmul *a, int64_t m, int64_t n) {
    expect_range("groupSize", a->groupSize, 0, 0);
    expect_either_shape(a->x1Scale, SHAPE(m), SHAPE(type_in(a->x1->type, FP8) ? 1 : m));
    expect_either_shape(a->x2Scale, SHAPE(n), SHAPE(1));
    expect_either_shape(a->x2Offset, SHAPE(n), SHAPE(1));
    expect_shape(a->bias, SHAPE(n));
}

static void check_quant_matmul(const struct quant_matmul *a) {
    struct dense dense;
    describe(a, &dense);
    enum scheme scheme = dense.product.scheme;
    int64_t m = dim(&dense.x, 0), k = dim(&dense.x, 1), n = dim(&dense.weight, 1);
    expect(dim(&dense.weight, 0) == k, "x1 as %s cannot be multiplied by x2 as %s", shape_text(dense.x.shape),
           shape_text(dense.weight.shape));
    expect_shape(a->out, SHAPE(m, n));
    expect(!a->transposeX1 || (scheme == PER_CHANNEL && type_bits(dense.x.type) == 8),
           "transposeX1 must be false in this form");
    if (a->out->type != I8) expect_absent(a->x2Offset, "unless out is INT8");
    if (scheme != W4A8) expect_absent(a->yOffset, "except for INT8 times INT4");
    switch (scheme) {
    case W4A8: check_w4a8(a, m, k, n); break;
    case MX: check_mx(a, m, k, n); break;
    case BLOCKS: check_blocks(a, m, k, n); break;
    default: check_per_channel(a, m, n);
    }
}

static void run_quant_matmul(const struct quant_matmul *a) {
    struct dense dense;
    describe(a, &dense);
    product_run(&dense.product);
}

OPERATOR(QuantMatmulV4, quant_matmul, QUANT_MATMUL_V4, check_quant_matmul, run_quant_matmul, .version = 4,
         .needs_workspace = true)
OPERATOR(QuantMatmulV5, quant_matmul, QUANT_MATMUL_V5, check_quant_matmul, run_quant_matmul, RECENT,
         .version = 5, .needs_workspace = true)

#define WEIGHT_QUANT(X)                                                                                      \
    X(TENSOR, x, HALVES, TRANSPOSED)                                                                         \
    X(TENSOR, weight, QUANTIZED, TRANSPOSED)                                                                 \
    X(TENSOR, antiquantScale, HALVES | ONLY(E8M0), TRANSPOSED)                                               \
    X(TENSOR, antiquantOffset, HALVES, OPTIONAL | TRANSPOSED)                                                \
    X(TENSOR, quantScale, 0, ABSENT)                                                                         \
    X(TENSOR, quantOffset, 0, ABSENT)                                                                        \
    X(TENSOR, bias, FLOATS, OPTIONAL)                                                                        \
    X(INT32, antiquantGroupSize)                                                                             \
    X(TENSOR, y, HALVES, OUT)
ARGUMENTS(weight_quant, WEIGHT_QUANT);

#define NARROW_INTEGERS (ONLY(I8) | INT4S)

static const struct form weight_only_forms[] = {
    // chips, scheme, x, weight, antiquantScale, none, bias, y
    {ALL_CHIPS, WEIGHT_ONLY, ONLY(F16), NARROW_INTEGERS, ONLY(F16), NONE, NONE | ONLY(F16), ONLY(F16)},
    {ALL_CHIPS, WEIGHT_ONLY, ONLY(BF16), NARROW_INTEGERS, ONLY(BF16), NONE, NONE | FLOAT, ONLY(BF16)},
    {CHIP_950, WEIGHT_ONLY, ONLY(F16), ONLY(E4M3) | ONLY(E2M1), ONLY(F16), NONE, NONE | ONLY(F16), ONLY(F16)},
    {CHIP_950, WEIGHT_ONLY, ONLY(BF16), QUANTIZED & ~ONLY(E5M2), ONLY(BF16), NONE, NONE | ONLY(BF16),
     ONLY(BF16)},
    {CHIP_950, WEIGHT_ONLY, ONLY(F16), ONLY(E2M1), ONLY(E8M0), NONE, NONE | ONLY(F16), ONLY(F16)},
    {CHIP_950, WEIGHT_ONLY, ONLY(BF16), ONLY(E2M1), ONLY(E8M0), NONE, NONE | ONLY(BF16), ONLY(BF16)},
};

static struct product weight_only_product(const struct weight_quant *a, const struct tensor *weight) {
    return (struct product){.scheme = WEIGHT_ONLY,
                            .group = a->antiquantGroupSize,
                            .x = a->x,
                            .weight = weight,
                            .out = a->y,
                            .scale = a->antiquantScale,
                            .offset = a->antiquantOffset,
                            .bias = a->bias};
}

static void check_weight_groups(const struct weight_quant *a, int64_t k, int64_t n) {
    int64_t group = a->antiquantGroupSize;
    const struct tensor *scale = a->antiquantScale;
    if (a->weight->type == E4M3) expect_range("antiquantGroupSize", group, 0, 0);
    if (a->weight->type == E2M1)
        expect_range("antiquantGroupSize", group, MX_BLOCK, scale->type == E8M0 ? MX_BLOCK : 256);
    if (!group) {
        int64_t count = scale->count == 1 ? 1 : n;
        expect_either_shape(scale, SHAPE(count), SHAPE(1, count));
        return;
    }
    expect_multiple("antiquantGroupSize", group, 32);
    expect_range("antiquantGroupSize", group, 32, scale->type == E8M0 ? MX_BLOCK : k - 1);
    expect_shape(scale, SHAPE(ceil_div(k, group), n));
    expect(scale->contiguous == a->weight->contiguous || dim(scale, 0) == 1 || n == 1,
           "antiquantScale must be transposed if weight is, and only then");
}

static void check_weight_quant(const struct weight_quant *a) {
    struct product product = weight_only_product(a, a->weight);
    expect_form(weight_only_forms, COUNT_OF(weight_only_forms), &product);
    expect_rank(a->x, 2, 2);
    expect_rank(a->weight, 2, 2);
    expect(!on_950() || a->x->contiguous, "x must be contiguous on the 950");
    struct tensor weight = expect_matrix(a->weight);
    int64_t k = dim(a->x, 1), n = dim(&weight, 1);
    expect_range("k", k, 1, on_950() ? INT32_MAX : UINT16_MAX);
    expect_range("n", n, 1, on_950() ? INT32_MAX : UINT16_MAX);
    expect_shape(&weight, SHAPE(k, n));
    expect_shape(a->y, SHAPE(dim(a->x, 0), n));
    expect_either_shape(a->bias, SHAPE(n), SHAPE(1, n));
    expect_like(a->antiquantOffset, a->antiquantScale);
    if (type_is_float(weight.type)) expect_absent(a->antiquantOffset, "with float weights");
    check_weight_groups(a, k, n);
}

static void run_weight_quant(const struct weight_quant *a) {
    struct tensor weight = expect_matrix(a->weight);
    struct product product = weight_only_product(a, &weight);
    product_run(&product);
}

OPERATOR(WeightQuantBatchMatmulV2, weight_quant, WEIGHT_QUANT, check_weight_quant, run_weight_quant,
         .needs_workspace = true)
