// The experts' product. The double models one x, one weight and one out, grouped along M.
#include "operators/product.h"

#define OPERAND_TYPES (FLOATS | ONLY(I8) | INT4S | FP8 | ONLY(E2M1))
#define INPUTS(X)                                                                                            \
    X(LIST, x, OPERAND_TYPES, EMPTY)                                                                         \
    X(LIST, weight, OPERAND_TYPES, TRANSPOSED)                                                               \
    X(LIST, bias, FLOATS | ONLY(I32), OPTIONAL)                                                              \
    X(LIST, scale, ONLY(F32) | ONLY(BF16) | WORDS_64 | ONLY(E8M0), OPTIONAL | STRIDED)                       \
    X(LIST, offset, ONLY(F32), OPTIONAL)                                                                     \
    X(LIST, antiquantScale, HALVES, OPTIONAL)                                                                \
    X(LIST, antiquantOffset, HALVES, OPTIONAL)                                                               \
    X(LIST, perTokenScale, ONLY(F32) | ONLY(E8M0), OPTIONAL | EMPTY)                                         \
    X(TENSOR, groupList, ONLY(I64))                                                                          \
    X(LIST, activationInput, 0, ABSENT)                                                                      \
    X(LIST, activationQuantScale, 0, ABSENT)                                                                 \
    X(LIST, activationQuantOffset, 0, ABSENT)                                                                \
    X(INT64, splitItem)                                                                                      \
    X(INT64, groupType)                                                                                      \
    X(INT64, groupListType)                                                                                  \
    X(INT64, actType)
#define OUTPUTS(X)                                                                                           \
    X(LIST, out, FLOATS | ONLY(I8) | ONLY(I32), EMPTY | OUT)                                                 \
    X(LIST, activationFeatureOut, 0, ABSENT)                                                                 \
    X(LIST, dynQuantScaleOut, 0, ABSENT)
#define GROUPED_V4(X) INPUTS(X) OUTPUTS(X)
#define GROUPED_V5(X)                                                                                        \
    INPUTS(X) X(ARRAY, tuningConfig, 0, OPTIONAL)                                                            \
    OUTPUTS(X)
ARGUMENTS(grouped, GROUPED_V5);

enum list_type { CUMULATIVE, COUNTS, PAIRS };

#define INT8S ONLY(I8), ONLY(I8)
#define FLOAT ONLY(F32)
#define HALF ONLY(F16)
#define BRAIN ONLY(BF16)
#define INTEGER_BIAS (NONE | ONLY(I32))

static const struct form forms[] = {
    // chips, scheme, x, weight, scale or antiquantScale, perTokenScale, bias, out
    {ALL_CHIPS, PLAIN, FLOAT, FLOAT, NONE, NONE, NONE | FLOAT, FLOAT},
    {ALL_CHIPS, PLAIN, HALF, HALF, NONE, NONE, NONE | HALF, HALF},
    {ALL_CHIPS, PLAIN, BRAIN, BRAIN, NONE, NONE, NONE | FLOAT, BRAIN},
    {CHIP_950, PLAIN, HALF, HALF, NONE, NONE, FLOAT, HALF},
    {CHIP_950, PLAIN, BRAIN, BRAIN, NONE, NONE, BRAIN, BRAIN},
    {ALL_CHIPS, PER_CHANNEL, INT8S, ONLY(U64), NONE, INTEGER_BIAS, ONLY(I8)},
    {ALL_CHIPS, PER_CHANNEL, INT8S, BRAIN, NONE | FLOAT, INTEGER_BIAS, BRAIN},
    {ALL_CHIPS, PER_CHANNEL, INT8S, FLOAT, NONE | FLOAT, INTEGER_BIAS, HALF},
    {ALL_CHIPS, PER_CHANNEL, INT8S, NONE, NONE, INTEGER_BIAS, ONLY(I32)},
    {CHIP_950, PER_CHANNEL, INT8S, WORDS_64, NONE, INTEGER_BIAS, HALVES | ONLY(I8)},
    {CHIP_950, PER_CHANNEL, INT8S, BRAIN | FLOAT, NONE | FLOAT, INTEGER_BIAS | BRAIN | FLOAT, BRAIN},
    {CHIP_950, PER_CHANNEL, INT8S, FLOAT, NONE | FLOAT, HALF | FLOAT, HALF},
    {CHIP_950, PER_CHANNEL, FP8, FP8, WORDS_64, NONE, NONE, FLOATS},
    {CHIP_950, PER_CHANNEL, FP8, FP8, FLOAT, NONE | FLOAT, NONE, FLOATS},
    {CHIP_910, W4A8, ONLY(I8), INT4S, ONLY(U64), FLOAT, FLOAT, HALVES},
    {CHIP_910, PER_GROUP, INT4S, INT4S, ONLY(U64), NONE | FLOAT, NONE, HALVES},
    {CHIP_950, MX, FP8, FP8, ONLY(E8M0), ONLY(E8M0), NONE, FLOATS},
    {CHIP_950, MX, ONLY(E2M1), ONLY(E2M1), ONLY(E8M0), ONLY(E8M0), NONE | FLOAT, FLOATS},
    {ALL_CHIPS, WEIGHT_ONLY, HALF, ONLY(I8) | INT4S, HALF, NONE, NONE | HALF, HALF},
    {ALL_CHIPS, WEIGHT_ONLY, BRAIN, ONLY(I8) | INT4S, BRAIN, NONE, NONE | FLOAT, BRAIN},
    {CHIP_950, WEIGHT_ONLY, HALF, FP8, HALF, NONE, NONE | HALF, HALF},
    {CHIP_950, WEIGHT_ONLY, BRAIN, ONLY(I8) | INT4S | FP8, BRAIN, NONE, NONE | BRAIN | FLOAT, BRAIN},
};

// The product of all the experts, and the views that it points to. Its weight and what goes with it have the
// experts first.
struct experts {
    struct product product;
    struct tensor x, weight;
    int64_t count, m, k, n;
};

static void describe(const struct grouped *a, struct experts *e) {
    struct product *p = &e->product;
    bool weight_only = a->antiquantScale != NULL;
    expect_absent(weight_only ? a->scale : a->antiquantOffset,
                  weight_only ? "with antiquantScale" : "without antiquantScale");
    *p = (struct product){.x = a->x,
                          .weight = a->weight,
                          .out = a->out,
                          .token_scale = a->perTokenScale,
                          .bias = a->bias,
                          .scale = weight_only ? a->antiquantScale : a->scale,
                          .offset = weight_only ? a->antiquantOffset : a->offset};
    p->scheme = expect_form(forms, COUNT_OF(forms), p);
    expect(weight_only == (p->scheme == WEIGHT_ONLY),
           "antiquantScale is for float x with quantized weights, and scale for the rest");
    expect_rank(a->x, 2, 2);
    expect_rank(a->weight, 3, 3);
    e->x = expect_matrix(a->x);
    e->weight = expect_matrix(a->weight);
    e->count = dim(&e->weight, 0);
    e->m = dim(&e->x, 0);
    e->k = dim(&e->x, 1);
    e->n = dim(&e->weight, 2);
    p->x = &e->x;
    p->weight = &e->weight;

    bool by_group = p->scale && rank(p->scale) == 3;
    if (p->scheme == PER_CHANNEL && by_group && a->perTokenScale && type_in(a->x->type, FP8))
        p->scheme = BLOCKS;
    if (p->scheme == MX || p->scheme == BLOCKS) {
        p->group = p->scheme == MX ? MX_BLOCK : BLOCK;

    } else if (by_group) {
        expect_multiple("k", e->k, dim(p->scale, 1));
        p->group = e->k / dim(p->scale, 1);
    }
    if (p->scheme == W4A8) {
        p->correction = p->bias;
        p->bias = NULL;
    }
}

static void check_w4a8(const struct grouped *a, const struct experts *e) {
    expect(a->weight->contiguous, "weight must not be transposed for INT8 times INT4");
    expect_multiple("n", e->n, 8);
    if (a->offset) {
        expect_type(a->out, ONLY(F16));
        expect_shape(a->scale, SHAPE(e->count, 1, e->n));
        expect_shape(a->offset, a->scale->shape);
        return;
    }
    expect_multiple("k", e->k, W4A8_GROUP);
    expect_range("k", e->k, 1, 18432);
    expect_shape(a->scale, SHAPE(e->count, e->k / W4A8_GROUP, e->n));
}

static void check_weight_only(const struct grouped *a, const struct experts *e) {
    int64_t group = e->product.group;
    expect(!group || e->weight.type == I4, "only INT4 weights can have scales by group");
    expect_shape(a->antiquantScale, group ? SHAPE(e->count, e->k / group, e->n) : SHAPE(e->count, e->n));
    expect_like(a->antiquantOffset, a->antiquantScale);
    if (!on_950()) expect_present(a->antiquantOffset, "antiquantOffset", "on A2 and A3");
    if (!a->weight->contiguous) expect_multiple("the group size", group, 2);
    if (group && on_950())
        expect(group == 32 || group == 64 || group == 128 || group == 256,
               "the group size is %" PRId64 ", not 32, 64, 128 or 256", group);
    if (!type_in(a->weight->type, FP8)) return;
    expect_absent(a->antiquantOffset, "with FP8 weights");
    expect(!a->weight->contiguous, "FP8 weights must be transposed");
}

// The page gives a transposed weight's scales in the shape that they have in memory, but the operator's own
// checks want them described as the weight is: K first, and transposed by strides.
static void check_block_scales(const struct grouped *a, struct shape shape) {
    expect_present(a->scale, "scale", "for weights in blocks");
    expect_shape(a->scale, shape);
    expect(a->weight->contiguous ? a->scale->contiguous : tensor_swapped(a->scale, 1, 2).contiguous,
           "scale must be transposed if weight is, and only then");
}

static void check_scales(const struct grouped *a, const struct experts *e) {
    const struct product *p = &e->product;
    struct shape token_scales = SHAPE(e->m);
    switch (p->scheme) {
    case W4A8: check_w4a8(a, e); break;
    case WEIGHT_ONLY: check_weight_only(a, e); break;
    case PER_GROUP:
        expect(a->weight->contiguous, "weight must not be transposed for INT4 times INT4");
        expect_multiple("n", e->n, 8);
        expect_multiple("the group size", p->group, 2);
        expect_shape(a->scale, p->group ? SHAPE(e->count, e->k / p->group, e->n) : SHAPE(e->count, e->n));
        break;
    case BLOCKS:
        check_block_scales(a, SHAPE(e->count, ceil_div(e->k, BLOCK), ceil_div(e->n, BLOCK)));
        token_scales = SHAPE(e->m, ceil_div(e->k, BLOCK));
        break;
    case MX:
        if (a->x->type == E2M1) expect_range("k", e->k, 3, INT32_MAX);
        check_block_scales(a, SHAPE(e->count, ceil_div(e->k, 2 * MX_BLOCK), e->n, 2));
        token_scales = SHAPE(e->m, ceil_div(e->k, 2 * MX_BLOCK), 2);
        break;
    default: expect_shape(a->scale, SHAPE(e->count, e->n));
    }
    expect_shape(a->perTokenScale, token_scales);
    expect(!a->scale || a->scale->contiguous || p->scheme == MX || p->scheme == BLOCKS,
           "scale must be contiguous");
    if (p->scheme != W4A8) expect_absent(a->offset, "except for INT8 times INT4");
}

static void check_grouped(const struct grouped *a) {
    struct experts e;
    describe(a, &e);
    expect_range("splitItem", a->splitItem, 2, 3);
    expect_range("groupType", a->groupType, 0, 0);
    expect_range("groupListType", a->groupListType, CUMULATIVE, operator_version() == 4 ? COUNTS : PAIRS);
    expect_range("actType", a->actType, 0, 0);
    expect_range("the number of experts", e.count, 1, 1024);
    expect_shape(a->groupList, a->groupListType == PAIRS ? SHAPE(e.count, 2) : SHAPE(e.count));
    expect_shape(&e.weight, SHAPE(e.count, e.k, e.n));
    expect_shape(a->out, SHAPE(e.m, e.n));
    expect_shape(a->bias, SHAPE(e.count, e.n));
    check_scales(a, &e);
}

static const struct tensor *in_scratch(struct tensor view) {
    struct tensor *copy = scratch(1, sizeof *copy);
    *copy = view;
    return copy;
}

static void run_expert(struct product p, int64_t expert, int64_t first, int64_t rows) {
    const struct tensor **by_expert[] = {&p.weight, &p.scale, &p.offset, &p.correction, &p.bias};
    const struct tensor **by_row[] = {&p.x, &p.out, &p.token_scale};
    for (size_t i = 0; i < COUNT_OF(by_expert); i++)
        if (*by_expert[i]) *by_expert[i] = in_scratch(tensor_entry(*by_expert[i], expert));
    for (size_t i = 0; i < COUNT_OF(by_row); i++)
        if (*by_row[i]) *by_row[i] = in_scratch(tensor_narrowed(*by_row[i], 0, first, rows));
    product_run(&p);
    scratch_free(scratch_take());
}

static void run_grouped(const struct grouped *a) {
    struct experts e;
    describe(a, &e);
    // The W4A8 kernel does not look at groupListType.
    enum list_type type = e.product.scheme == W4A8 && !a->offset ? COUNTS : a->groupListType;
    for (int64_t i = 0, first = 0; i < e.count; i++) {
        int64_t expert = type == PAIRS ? index_at(a->groupList, 2 * i, e.count) : i;
        int64_t rows = tensor_integer(a->groupList, type == PAIRS ? 2 * i + 1 : i);
        expect_of_data(rows >= 0, "groupList holds %" PRId64, rows);
        if (type == CUMULATIVE) rows -= first;
        expect_of_data(rows >= 0 && rows <= e.m - first,
                       "groupList gives expert %" PRId64 " %" PRId64 " rows from row %" PRId64
                       ", but x has %" PRId64,
                       expert, rows, first, e.m);
        if (rows) run_expert(e.product, expert, first, rows);
        first += rows;
    }
}

OPERATOR(GroupedMatmulV4, grouped, GROUPED_V4, check_grouped, run_grouped, .version = 4,
         .needs_workspace = true)
OPERATOR(GroupedMatmulV5, grouped, GROUPED_V5, check_grouped, run_grouped, RECENT, .version = 5,
         .needs_workspace = true)
