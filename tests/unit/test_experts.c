/* The public runner as another engine would call it, against the formulas in double precision. */
#include <stdlib.h>

#include "base/dtype.h"
#include "base/macros.h"
#include "base/random.h"
#include "kernels/formulas.h"
#include "unit/unit.h"
#include "updraft/experts.h"

enum { EXPERTS = 5, HIDDEN = 19, INNER = 11, TOP_K = 3, TOKENS = 1500 /* more than one slice */ };

/* Float32 sums of 19 and 11 terms of about this size stay well inside it. */
static const double TOLERANCE = 2e-5;

static const struct {
    ud_activation public;
    struct activation formula;
} activations[] = {
    {UD_SWIGLU, {ACTIVATION_SWIGLU, 0, 0}},
    {UD_GEGLU, {ACTIVATION_GEGLU, 0, 0}},
    {UD_SWIGLU_OAI, {ACTIVATION_SWIGLU_OAI, 1.702f, 0.75f}},
    {UD_SWIGLU_CLAMP_AFTER, {ACTIVATION_CLAMP_AFTER, 0, 0.5f}},
    {UD_SWIGLU_CLAMP_BEFORE, {ACTIVATION_CLAMP_BEFORE, 0, 0.5f}},
    {UD_SITU, {ACTIVATION_SITU, 0.8f, 1.5f}},
    {UD_SITU, {ACTIVATION_SITU, 4, 0}},
};

static struct {
    float w13[EXPERTS][2 * INNER][HIDDEN], w2[EXPERTS][HIDDEN][INNER];
    float w13_bias[EXPERTS][2 * INNER], w2_bias[EXPERTS][HIDDEN];
    float input[TOKENS * TOP_K][HIDDEN], shares[TOKENS][TOP_K];
} data;
static int32_t ids[TOKENS][TOP_K];
static float output[TOKENS * TOP_K][HIDDEN];

/* Every value is exact in each type. Expert 2 gets no rows, and some choices are -1. */
static int draw_data(void **state) {
    static const int32_t choices[] = {0, 1, 1, 1, 3, 4, -1};
    for (size_t i = 0; i < sizeof data / sizeof(float); i++)
        ((float *)&data)[i] = (float)((int)(random_at(1, i) % 193) - 96) / 128;
    for (size_t i = 0; i < (size_t)TOKENS * TOP_K; i++)
        ids[i / TOP_K][i % TOP_K] = choices[random_at(2, i) % COUNT_OF(choices)];
    ud_error error;
    *state = ud_compute_open(NULL, &error);
    return *state ? 0 : 1;
}

static int close_compute(void **state) {
    ud_compute_close(*state);
    return 0;
}

static ud_experts_weights weights_for(size_t activation, bool interleaved, bool biased) {
    ud_experts_weights weights = UD_EXPERTS_WEIGHTS_INIT;
    weights.experts = EXPERTS;
    weights.hidden_size = HIDDEN;
    weights.intermediate_size = INNER;
    weights.w13 = data.w13;
    weights.w2 = data.w2;
    weights.w13_bias = biased ? data.w13_bias : NULL;
    weights.w2_bias = biased ? data.w2_bias : NULL;
    weights.interleaved = interleaved;
    weights.activation = activations[activation].public;
    weights.alpha = activations[activation].formula.alpha;
    weights.limit = activations[activation].formula.limit;
    return weights;
}

static ud_experts *pack(ud_compute *compute, const ud_experts_weights *weights) {
    ud_error error;
    ud_experts *layer = ud_experts_pack(compute, weights, &error);
    if (!layer) fail_msg("%s", error.message);
    return layer;
}

static double project(const ud_experts_weights *weights, int expert, int row, const float *input) {
    double sum = weights->w13_bias ? data.w13_bias[expert][row] : 0;
    for (int k = 0; k < HIDDEN; k++) sum += (double)data.w13[expert][row][k] * input[k];
    return sum;
}

static void add_expert(const ud_experts_weights *weights, struct activation activation, int expert,
                       const float *input, double share, double sums[HIDDEN]) {
    for (int i = 0; i < INNER; i++) {
        const double gate = project(weights, expert, weights->interleaved ? 2 * i : i, input);
        const double up = project(weights, expert, weights->interleaved ? 2 * i + 1 : INNER + i, input);
        const double gated = formula_of_gate(activation, gate) * formula_of_up(activation, up);
        for (int k = 0; k < HIDDEN; k++) sums[k] += share * gated * data.w2[expert][k][i];
    }
    for (int k = 0; weights->w2_bias && k < HIDDEN; k++) sums[k] += share * data.w2_bias[expert][k];
}

static void assert_row_near(const float *got, const double *expected) {
    for (int k = 0; k < HIDDEN; k++)
        if (!(fabs(got[k] - expected[k]) <= TOLERANCE)) fail_msg("%.9g is not %.9g", got[k], expected[k]);
}

static void run(ud_experts *layer, size_t first, size_t count, float *out) {
    ud_error error;
    assert_true(
        ud_experts_run(layer, count, data.input[first], TOP_K, ids[first], data.shares[first], out, &error));
}

static void test_every_activation_in_both_layouts(void **state) {
    for (size_t i = 0; i < 4 * COUNT_OF(activations); i++) {
        const ud_experts_weights weights = weights_for(i / 4, i & 1, i & 2);
        ud_experts *layer = pack(*state, &weights);
        run(layer, 0, TOKENS, output[0]);
        for (int token = 0; token < TOKENS; token += 7) {
            double sums[HIDDEN] = {0};
            for (int j = 0; j < TOP_K; j++)
                if (ids[token][j] >= 0)
                    add_expert(&weights, activations[i / 4].formula, ids[token][j], data.input[token],
                               data.shares[token][j], sums);
            assert_row_near(output[token], sums);
        }
        ud_experts_free(layer);
    }
}

static void test_both_kinds_of_group_list(void **state) {
    static const int64_t lists[][EXPERTS] = {[UD_GROUP_LIST_CUMULATIVE] = {0, 4000, 4000, 4399, 4400},
                                             [UD_GROUP_LIST_COUNTS] = {0, 4000, 0, 399, 1}};
    const ud_experts_weights weights = weights_for(2, true, true);
    ud_experts *layer = pack(*state, &weights);
    for (ud_group_list kind = 0; kind < COUNT_OF(lists); kind++) {
        ud_error error;
        memset(output, 0, sizeof output);
        assert_true(ud_experts_run_sorted(layer, COUNT_OF(output), data.input[0], lists[kind], kind,
                                          output[0], &error));
        for (int row = 0; row < (int)COUNT_OF(output); row++) {
            double sums[HIDDEN] = {0};
            if (row < 4400)
                add_expert(&weights, activations[2].formula,
                           row < 4000   ? 1
                           : row < 4399 ? 3
                                        : 4,
                           data.input[row], 1, sums);
            assert_row_near(output[row], sums);
        }
    }
    ud_experts_free(layer);
}

static void test_a_token_keeps_its_bits_alone_and_on_other_threads(void **state) {
    ud_error error;
    ud_options *options = ud_options_new();
    assert_true(ud_options_set(options, "threads", "3", &error));
    ud_compute *three = ud_compute_open(options, &error);
    const ud_experts_weights weights = weights_for(5, false, true);
    ud_experts *together = pack(three, &weights), *alone = pack(*state, &weights);
    run(together, 0, TOKENS, output[0]);
    for (size_t token = 0; token < TOKENS; token += 13) {
        float row[HIDDEN];
        run(alone, token, 1, row);
        assert_memory_equal(row, output[token], sizeof row);
    }
    ud_experts_free(together);
    ud_experts_free(alone);
    ud_compute_close(three);
    ud_options_free(options);
}

/* A level may round the inputs of a bfloat16 product, each by 2^-9 of its size. */
static void test_narrow_types(void **state) {
    for (ud_dtype dtype = UD_FLOAT16; dtype <= UD_BFLOAT16; dtype++) {
        static uint16_t w13[sizeof data.w13 / sizeof(float)], w2[sizeof data.w2 / sizeof(float)];
        dtype_convert(w13, dtype == UD_FLOAT16 ? DTYPE_F16 : DTYPE_BF16, data.w13, DTYPE_F32, COUNT_OF(w13));
        dtype_convert(w2, dtype == UD_FLOAT16 ? DTYPE_F16 : DTYPE_BF16, data.w2, DTYPE_F32, COUNT_OF(w2));
        ud_experts_weights weights = weights_for(3, false, false); /* whose gated values are at most 1/4 */
        ud_experts *wide = pack(*state, &weights);
        weights.dtype = dtype;
        weights.w13 = w13;
        weights.w2 = w2;
        ud_experts *narrow = pack(*state, &weights);
        run(wide, 0, 50, output[0]);
        run(narrow, 0, 50, output[50]);
        const double bound = TOLERANCE + (dtype == UD_BFLOAT16 ? TOP_K * INNER * 0.25 * 0x1p-9 : 0);
        for (int i = 0; i < 50 * HIDDEN; i++)
            assert_true(fabsf(output[i / HIDDEN][i % HIDDEN] - output[50 + i / HIDDEN][i % HIDDEN]) <= bound);
        ud_experts_free(wide);
        ud_experts_free(narrow);
    }
}

#define ASSERT_PACKING_REFUSED(field, value)                                                                 \
    do {                                                                                                     \
        ud_error error;                                                                                      \
        ud_experts_weights weights = weights_for(2, false, false);                                           \
        weights.field = value;                                                                               \
        assert_null(ud_experts_pack(*state, &weights, &error));                                              \
        assert_contains(error.message, #field " is");                                                        \
    } while (0)

static void test_bad_weights_are_refused_by_name(void **state) {
    ASSERT_PACKING_REFUSED(size, 8);
    ASSERT_PACKING_REFUSED(experts, 0);
    ASSERT_PACKING_REFUSED(hidden_size, -1);
    ASSERT_PACKING_REFUSED(intermediate_size, INT32_MAX);
    ASSERT_PACKING_REFUSED(dtype, (ud_dtype)3);
    ASSERT_PACKING_REFUSED(w2, NULL);
    ASSERT_PACKING_REFUSED(activation, (ud_activation)(UD_RELU_SQUARED + 1));
    ASSERT_PACKING_REFUSED(alpha, 0);
    ASSERT_PACKING_REFUSED(limit, NAN);
    ASSERT_PACKING_REFUSED(codes, (ud_codes)(UD_CODES_E2M1 + 1));
    ASSERT_PACKING_REFUSED(inputs, UD_INPUTS_INT8);
    ASSERT_PACKING_REFUSED(block_columns, 32);
    ASSERT_PACKING_REFUSED(w2_scales, data.w2);
    ASSERT_PACKING_REFUSED(e8m0_scales, true);
}

static void test_bad_calls_are_refused_and_write_nothing(void **state) {
    static const int64_t bad_counts[][EXPERTS] = {{1, -1}, {3, 0, 2}, {1, INT64_MAX}},
                         falling[EXPERTS] = {2, 1, 2, 2, 2};
    const ud_experts_weights weights = weights_for(0, false, false);
    ud_experts *layer = pack(*state, &weights);
    ud_error error;
    float out[4 * HIDDEN] = {0};
    for (int32_t id = -2; id <= EXPERTS; id += EXPERTS + 2) {
        assert_false(ud_experts_run(layer, 2, data.input[0], 1, (const int32_t[]){0, id}, data.shares[0], out,
                                    &error));
        assert_contains(error.message, "for token 1");
    }
    assert_false(ud_experts_run(layer, 1, data.input[0], 0, ids[0], data.shares[0], out, &error));
    assert_contains(error.message, "top_k");
    for (size_t i = 0; i < COUNT_OF(bad_counts); i++) {
        assert_false(
            ud_experts_run_sorted(layer, 4, data.input[0], bad_counts[i], UD_GROUP_LIST_COUNTS, out, &error));
        assert_contains(error.message, "group_list");
    }
    assert_false(
        ud_experts_run_sorted(layer, 4, data.input[0], falling, UD_GROUP_LIST_CUMULATIVE, out, &error));
    assert_true(ud_experts_run(layer, 0, NULL, TOP_K, NULL, NULL, NULL, &error));
    assert_memory_equal(out, (float[4 * HIDDEN]){0}, sizeof out);
    ud_experts_free(layer);
}

static ud_experts_batch batch_of(size_t tokens, float *out) {
    ud_experts_batch batch = UD_EXPERTS_BATCH_INIT;
    batch.tokens = tokens;
    batch.top_k = TOP_K;
    batch.input = data.input;
    batch.topk_ids = ids[0];
    batch.topk_weights = data.shares[0];
    batch.output = out;
    return batch;
}

static void assert_unpacked_keeps_the_bits(ud_compute *compute, const ud_experts_weights *weights) {
    ud_experts *layer = pack(compute, weights);
    ud_error error;
    for (size_t tokens = 1; tokens <= 64; tokens *= 4) {
        const ud_experts_batch packed = batch_of(tokens, output[0]),
                               unpacked = batch_of(tokens, output[tokens]);
        assert_true(ud_experts_apply(compute, layer, &packed, &error));
        assert_true(ud_experts_apply_unpacked(compute, weights, &unpacked, &error));
        assert_memory_equal(packed.output, unpacked.output, tokens * sizeof *output);
    }
    ud_experts_free(layer);
}

/* tests/python/ holds the results to formulas. There are more forms here than spare workspaces. */
static void test_unpacked_weights_give_the_bits_of_packed_ones(void **state) {
    for (ud_activation activation = UD_GEGLU_ERF; activation <= UD_RELU_SQUARED; activation++) {
        ud_experts_weights weights = weights_for(0, activation == UD_GEGLU_ERF, true);
        weights.activation = activation;
        assert_unpacked_keeps_the_bits(*state, &weights);
    }
    for (ud_codes codes = UD_CODES_NONE; codes <= UD_CODES_E2M1; codes++) {
        ud_experts_weights weights = weights_for(2, true, true);
        weights.codes = codes;
        weights.w13_scales = weights.w2_scales = codes ? data.shares : NULL;
        weights.block_columns = codes ? 8 : 0;
        assert_unpacked_keeps_the_bits(*state, &weights);
    }
}

#define ASSERT_BATCH_REFUSED(field, value)                                                                   \
    do {                                                                                                     \
        ud_experts_batch batch = batch_of(2, output[0]);                                                     \
        batch.field = (value);                                                                               \
        assert_false(ud_experts_apply_unpacked(*state, &weights, &batch, &error));                           \
        assert_contains(error.message, #field " ");                                                          \
    } while (0)

static void test_bad_batches_are_refused_by_name(void **state) {
    const ud_experts_weights weights = weights_for(0, false, true);
    ud_error error;
    ASSERT_BATCH_REFUSED(size, 8);
    ASSERT_BATCH_REFUSED(tokens, SIZE_MAX);
    ASSERT_BATCH_REFUSED(dtype, (ud_dtype)3);
    ASSERT_BATCH_REFUSED(topk_ids, NULL);
    ASSERT_BATCH_REFUSED(output, data.input[1]);
    ASSERT_BATCH_REFUSED(scale, INFINITY);
    ASSERT_BATCH_REFUSED(weights_on_input, true);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_activation_in_both_layouts),
        cmocka_unit_test(test_both_kinds_of_group_list),
        cmocka_unit_test(test_a_token_keeps_its_bits_alone_and_on_other_threads),
        cmocka_unit_test(test_narrow_types),
        cmocka_unit_test(test_bad_weights_are_refused_by_name),
        cmocka_unit_test(test_bad_calls_are_refused_and_write_nothing),
        cmocka_unit_test(test_unpacked_weights_give_the_bits_of_packed_ones),
        cmocka_unit_test(test_bad_batches_are_refused_by_name),
    };
    return cmocka_run_group_tests(tests, draw_data, close_compute);
}
