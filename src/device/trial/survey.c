/* Every operation of the device table, at shapes that are small but of the kinds that real models have. */
#include "device/cases.h"

enum { WIDTH = 512, INNER = 256, EXPERTS = 8, VOCABULARY = 32000 };

static const struct activation activations[] = {
    {ACTIVATION_NONE, 0, 0},        {ACTIVATION_SWIGLU, 0, 0},
    {ACTIVATION_GEGLU, 0, 0},       {ACTIVATION_SWIGLU_OAI, 1.702f, 7},
    {ACTIVATION_CLAMP_AFTER, 0, 7}, {ACTIVATION_CLAMP_BEFORE, 0, 7},
    {ACTIVATION_SITU, 4, 8},
};
_Static_assert(COUNT_OF(activations) == ACTIVATION_COUNT, "one of each");

/* One for each way in which the plain description can differ. */
static const struct {
    struct quant_format format;
    bool reordered;
} formats[] = {
    {{"W8A8 dynamic", CODES_LINEAR, 8, 128, 0, 0, SCALES_F32, OFFSET_NONE, INPUT_INT8}, false},
    {{"W8A8 static", CODES_LINEAR, 8, 128, 0, 0, SCALES_F32, OFFSET_NONE, INPUT_INT8_STATIC}, false},
    {{"W4A8 per channel", CODES_LINEAR, 4, 8, 0, 0, SCALES_F32, OFFSET_NONE, INPUT_INT8}, false},
    {{"W4A8 per group", CODES_LINEAR, 4, 8, 256, 0, SCALES_F32, OFFSET_NONE, INPUT_INT8}, false},
    {{"W8A16", CODES_LINEAR, 8, 128, 0, 0, SCALES_BF16, OFFSET_NONE, INPUT_ANY}, false},
    {{"AWQ", CODES_LINEAR, 4, 0, 128, 0, SCALES_F16, OFFSET_ZERO_POINT, INPUT_ANY}, false},
    {{"GPTQ", CODES_LINEAR, 4, 0, 128, 0, SCALES_F16, OFFSET_ZERO_POINT, INPUT_ANY}, true},
    {{"block FP8", CODES_E4M3, 8, 0, 128, 0, SCALES_F32, OFFSET_NONE, INPUT_ANY}, false},
    {{"MXFP8", CODES_E4M3, 8, 0, 32, 0, SCALES_E8M0, OFFSET_NONE, INPUT_MXFP8}, false},
    {{"MXFP4", CODES_E2M1, 4, 0, 32, 0, SCALES_E8M0, OFFSET_NONE, INPUT_ANY}, false},
    {{"W4A8 MXFP4", CODES_E2M1, 4, 0, 32, 0, SCALES_E8M0, OFFSET_NONE, INPUT_MXFP8}, false},
    {{"Q8_0", CODES_LINEAR, 8, 128, 32, 0, SCALES_F16, OFFSET_NONE, INPUT_ANY}, false},
    {{"Q4_0", CODES_LINEAR, 4, 8, 32, 0, SCALES_F16, OFFSET_NONE, INPUT_ANY}, false},
    {{"Q5_1", CODES_LINEAR, 5, 0, 32, 0, SCALES_F16, OFFSET_MINIMUM, INPUT_ANY}, false},
    {{"Q2_K", CODES_LINEAR, 2, 0, 256, 16, SCALES_F16, OFFSET_MINIMUM, INPUT_ANY}, false},
    {{"Q4_K", CODES_LINEAR, 4, 0, 256, 32, SCALES_F16, OFFSET_MINIMUM, INPUT_ANY}, false},
    {{"Q6_K", CODES_LINEAR, 6, 32, 256, 16, SCALES_F16, OFFSET_NONE, INPUT_ANY}, false},
    {{"IQ4_XS", CODES_IQ4_NL, 4, 0, 256, 32, SCALES_F16, OFFSET_NONE, INPUT_ANY}, false},
};

#define HEADS(size) .heads = {8, 2, size, size, false}
#define LATENT .heads = {16, 1, 576, 512, true}, .query_head_size = 192
#define ROUTING(...) .routing = {__VA_ARGS__}

static const struct op_case fixed_cases[] = {
    {OP_GATHER_ROWS, .width = WIDTH},
    {OP_COPY_COLUMNS, .width = WIDTH},
    {OP_ADD_NORM, .width = WIDTH},
    {OP_ADD_NORM, .width = WIDTH, .scaled = true},
    {OP_ADD_NORM, .width = WIDTH, .biased = true},
    {OP_ATTENTION, HEADS(64)},
    {OP_ATTENTION, HEADS(80)},
    {OP_ATTENTION, HEADS(128)},
    {OP_ATTENTION, LATENT},
    {OP_ATTENTION, HEADS(80), .window = 5},
    {OP_ATTENTION, HEADS(128), .window = 5},
    {OP_ATTENTION, HEADS(64), .sinks = true},
    {OP_ATTENTION, HEADS(64), .window = 5, .sinks = true},
    {OP_ATTENTION, HEADS(128), .tree = true},
    {OP_ATTENTION, LATENT, .tree = true},
    {OP_SPLIT_QKV, HEADS(64), .rotary_size = 64},
    {OP_SPLIT_QKV, HEADS(80), .rotary_size = 80},
    {OP_SPLIT_QKV, HEADS(128), .rotary_size = 128, .head_norms = true},
    {OP_SPLIT_QKV, HEADS(128), .rotary_size = 64, .interleaved = true},
    {OP_SPLIT_LATENT, LATENT, .rotary_size = 64, .interleaved = true},
    {OP_COPY_KV, HEADS(128)},
    {OP_COPY_KV, LATENT},
    {OP_ROUTE, ROUTING(64, 6, SCORING_SOFTMAX, 1, 1, 1, false, 1)},
    {OP_ROUTE, ROUTING(128, 8, SCORING_SOFTMAX, 1, 1, 1, true, 1)},
    {OP_ROUTE, ROUTING(160, 6, SCORING_SOFTMAX, 8, 3, 1, false, 16)},
    {OP_ROUTE, ROUTING(64, 4, SCORING_SIGMOID, 1, 1, 1, false, 1)},
    {OP_ROUTE, ROUTING(256, 8, SCORING_SIGMOID, 8, 4, 2, true, 2.5f), .biased = true},
    {OP_ROUTE, ROUTING(256, 6, SCORING_SQRT_SOFTPLUS, 1, 1, 1, true, 1.5f), .biased = true},
    {OP_PERMUTE, ROUTING(.experts = 128, .top_k = 8), .width = WIDTH},
    {OP_PERMUTE, ROUTING(.experts = 64, .top_k = 6), .width = WIDTH, .shared = true},
    {OP_PERMUTE, ROUTING(.experts = 60, .top_k = 4), .width = WIDTH, .shared = true, .shared_gate = true},
    {OP_VISION, .vision = VISION_LAYER_NORM, .width = WIDTH},
    {OP_VISION, .vision = VISION_GELU, .width = WIDTH},
    {OP_VISION, .vision = VISION_PLACE_ROWS, .width = WIDTH},
    {OP_VISION, .vision = VISION_ROTATE, .heads = {4, 4, 72, 72, false}},
    {OP_VISION, .vision = VISION_ATTEND, .heads = {4, 4, 72, 72, false}},
    {OP_VISION, .vision = VISION_ATTEND_GRID, .heads = {4, 4, 64, 64, false}},
    {OP_VISION, .vision = VISION_ATTEND_WINDOWS, .heads = {4, 4, 64, 64, false}},
    {OP_PICK_TOKENS, .width = VOCABULARY},
    {OP_REPLAY, HEADS(80), .rotary_size = 80},
    {OP_REPLAY, HEADS(128), .rotary_size = 128, .head_norms = true},
    {OP_REPLAY, HEADS(64), .rotary_size = 64, .window = 5, .sinks = true},
    {OP_REPLAY, LATENT, .rotary_size = 64, .interleaved = true},
};

static bool add(struct case_list *list, enum op_kind kind, struct matrix_case matrix, ud_error *error) {
    return case_list_add(list, &(struct op_case){kind, .matrix = matrix}, error);
}

static struct matrix_case new_matrix(enum matrix_use use, enum dtype dtype, struct activation activation) {
    return (struct matrix_case){.use = use,
                                .part_rows = {INNER, activation.kind == ACTIVATION_NONE ? 0 : INNER},
                                .columns = WIDTH,
                                .group_count = use == MATRIX_HEADS || use == MATRIX_EXPERTS ? EXPERTS : 1,
                                .dtype = dtype,
                                .activation = activation};
}

static bool add_plain(struct case_list *list, enum dtype dtype, ud_error *error) {
    struct matrix_case qkv = new_matrix(MATRIX_LINEAR, dtype, activations[0]);
    qkv.part_rows[1] = qkv.part_rows[2] = INNER / 4;
    qkv.biased = true;
    struct matrix_case router = new_matrix(MATRIX_LINEAR, DTYPE_F32, activations[0]);
    router.precise = true;
    const struct op_case embed = {OP_EMBED, .matrix = new_matrix(MATRIX_TABLE, dtype, activations[0]),
                                  .scaled = true};
    bool added = case_list_add(list, &embed, error) && add(list, OP_LINEAR, qkv, error) &&
                 add(list, OP_LINEAR, router, error) &&
                 add(list, OP_LINEAR, new_matrix(MATRIX_HEADS, dtype, activations[0]), error);
    for (size_t i = 0; added && i < 2 * COUNT_OF(activations); i++) {
        struct matrix_case matrix =
            new_matrix(i % 2 ? MATRIX_EXPERTS : MATRIX_LINEAR, dtype, activations[i / 2]);
        matrix.biased = matrix.activation.kind == ACTIVATION_SWIGLU_OAI;
        added = add(list, OP_LINEAR, matrix, error) &&
                (matrix.activation.kind != ACTIVATION_SWIGLU || add(list, OP_FUSED_MLP, matrix, error));
    }
    return added;
}

/* Each as a dense product with a bias, and as experts' gates and ups. */
static bool add_quantized(struct case_list *list, enum dtype dtype, ud_error *error) {
    bool added = true;
    for (size_t i = 0; added && i < COUNT_OF(formats); i++) {
        struct matrix_case dense = new_matrix(MATRIX_LINEAR, dtype, activations[0]);
        struct matrix_case table = new_matrix(MATRIX_TABLE, dtype, activations[0]);
        struct matrix_case experts = new_matrix(MATRIX_EXPERTS, dtype, activations[1]);
        dense.formats[0] = table.formats[0] = experts.formats[0] = experts.formats[1] = formats[i].format;
        dense.reordered = experts.reordered = formats[i].reordered;
        dense.biased = true;
        const bool weights_only = formats[i].format.input == INPUT_ANY,
                   stored_in_tables = formats[i].format.group;
        added = add(list, OP_LINEAR, dense, error) && add(list, OP_LINEAR, experts, error) &&
                (weights_only || add(list, OP_FUSED_MLP, experts, error)) &&
                (!stored_in_tables || add(list, OP_EMBED, table, error));
    }
    return added;
}

bool case_list_add_survey(struct case_list *list, enum dtype dtype, ud_error *error) {
    bool added = add_plain(list, dtype, error) && add_quantized(list, dtype, error);
    for (size_t i = 0; added && i < COUNT_OF(fixed_cases); i++)
        added = case_list_add(list, &fixed_cases[i], error);
    return added;
}
