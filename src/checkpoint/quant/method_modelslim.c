/* Ascend's ModelSlim. Its description maps each tensor's name to a type, among a few other keys. */
#include <stdio.h>
#include <stdlib.h>

#include "base/minifloat.h"
#include "checkpoint/quant/method.h"
#include "checkpoint/shards.h"

#define SECOND_SCALES "_scale_second"

enum { ROWS_SUMMED = 64 };

static const struct weight_type {
    const char *name;
    enum layout_id layout;
    int bits;
    enum quant_input input;
} weight_types[] = {
    {"W8A8", LAYOUT_MODELSLIM_STATIC, 8, INPUT_INT8_STATIC}, {"W8A8_DYNAMIC", LAYOUT_INT8, 8, INPUT_INT8},
    {"W4A8_DYNAMIC", LAYOUT_MODELSLIM_INT4, 4, INPUT_INT8},  {"W8A8_MXFP8", LAYOUT_FP8, 8, INPUT_MXFP8},
    {"W4A8_MXFP", LAYOUT_MODELSLIM_MXFP4, 4, INPUT_MXFP8},
};

/* Smoothing may give every norm a bias, but never moves these, which no device takes. */
static const char *const idle_biases[] = {".q_norm.bias", ".k_norm.bias", ".kv_a_layernorm.bias"};

static bool read_config(struct method_config *config, struct config_fields *fields,
                        const struct catalog *catalog, ud_error *error) {
    if (json_object_get(config_value(fields, "metadata"), "quarot"))
        return FAIL_KEY(
            fields, "metadata", error, UD_ERR_UNSUPPORTED,
            "Updraft does not support rotations of the activations; quantize without online QuaRot");
    const char *key;
    json_t *value;
    json_object_foreach(config->object, key, value) {
        if (strchr(key, '.')) config_value(fields, key);
    }
    for (size_t i = 0; i < catalog->count; i++)
        for (size_t j = 0; j < COUNT_OF(idle_biases); j++)
            if (name_ends_with(catalog->tensors[i].tensor.name, idle_biases[j]) &&
                !stored_check_zeros(&catalog->tensors[i], error))
                return false;
    return method_read_group_size(fields, "group_size", &config->recipe, error);
}

static const struct weight_type *find_type(const json_t *description, const char *weight, ud_error *error) {
    const json_t *given = json_object_get(description, weight);
    for (size_t i = 0; i < COUNT_OF(weight_types); i++)
        if (config_is_word(given, weight_types[i].name)) return &weight_types[i];
    struct buffer names = {0};
    for (size_t i = 0; i < COUNT_OF(weight_types); i++)
        buffer_printf(&names, "%s%s", i ? ", " : "", weight_types[i].name);
    error_set(error, UD_ERR_UNSUPPORTED,
              "its type is %.100s, but that of a quantized tensor must be one of %s; use a release in those",
              json_is_string(given) ? json_string_value(given) : "not given", buffer_string(&names));
    buffer_free(&names);
    return NULL;
}

/* The description's one size is that of the last layer to be saved, and older ones have none. So the scales'
 * shape decides, unless that size fits it. */
static int find_group_size(const struct stored_layer *layer, const struct stored_tensor *scales,
                           int described) {
    const size_t columns = layer->shape.columns;
    if (!scales || scales->rank != 2 || scales->shape[1] <= 1) return 0;
    const size_t groups = scales->shape[1];
    const bool trusted = described && (described != MX_BLOCK || DIV_UP(columns, (size_t)MX_BLOCK) == groups);
    return trusted || columns % groups ? described : (int)(columns / groups);
}

static bool choose(const struct method_config *config, const struct stored_layer *layer,
                   struct recipe *recipe, ud_error *error) {
    const struct weight_type *type = find_type(config->object, layer->weight, error);
    if (!type || !layer_check_zeros(layer, "_offset", error) ||
        !layer_check_zeros(layer, "_offset_second", error))
        return false;
    *recipe =
        (struct recipe){.layout = type->layout, .bits = type->bits, .block_rows = 1, .input = type->input};
    if (type->input == INPUT_MXFP8) {
        recipe->block_columns = MX_BLOCK;
        recipe->microscaled = true;
        return true;
    }
    if (type->input == INPUT_INT8_STATIC) {
        layer_set_aside(layer, "_scale"); /* deq_scale is what Ascend's kernels go by */
        return layer_need(layer, ".quant_bias", "I32", error) &&
               recipe_read_static_input(recipe, layer, ".input_offset", error);
    }
    /* Before version 1.0.0, an int4 took a byte. */
    const struct stored_tensor *codes = layer_peek(layer, "");
    if (codes && codes->rank == 2 && codes->shape[0] == layer->shape.rows) recipe->layout = LAYOUT_INT8;
    if (layer_peek(layer, SECOND_SCALES)) recipe->second_scales = SECOND_SCALES;
    recipe->block_columns =
        find_group_size(layer, layer_peek(layer, recipe->second_scales ? SECOND_SCALES : "_scale"),
                        config->recipe.block_columns);
    return true;
}

const struct quant_method modelslim_method = {
    .name = "modelslim",
    .inert_keys =
        (const char *const[]){"version", "model_quant_type", "optional", "is_rot_used", "kv_cache_type",
                              "kv_quant_type", "fa_quant_type", "reduce_quant_type", NULL},
    .inert_endings =
        (const char *const[]){".scale_bias", "norm.module.weight", "norm.module.bias", ".kv_cache_scale",
                              ".kv_cache_offset", ".fa_q.scale", ".fa_k.scale", ".fa_v.scale", ".fa_q.offset",
                              ".fa_k.offset", ".fa_v.offset", NULL},
    .adds_biases = true,
    .read_config = read_config,
    .choose = choose,
};

/* ---- The bias of a static layer: quant_bias = bias / deq_scale - input_offset * the sum of a row's codes
 * ---- */

struct folded_bias {
    struct tensor tensor;
    const struct stored_tensor *codes;
    struct plane scales;
    double input_offset;
    double folded[];
};

static bool read_bias(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                      ud_error *error) {
    const struct folded_bias *bias = (const struct folded_bias *)tensor;
    const size_t rows = tensor->columns, columns = bias->codes->size / rows;
    if (!tensor_check_rows(tensor, first_row, row_count, error)) return false;
    if (row_count == 0) return true;
    float *values = out;
    int8_t *codes = allocate_zeroed(ROWS_SUMMED, columns, tensor->name, error);
    bool read = codes && plane_read_floats(&bias->scales, 0, 0, rows, values, sizeof *values, error);
    for (size_t row = 0; read && row < rows; row++) {
        if (row % ROWS_SUMMED == 0)
            read = weight_file_read(bias->codes->file, bias->codes->offset + row * columns,
                                    MIN(rows - row, (size_t)ROWS_SUMMED) * columns, codes, error);
        int32_t sum = 0;
        for (size_t i = 0; i < columns; i++) sum += codes[row % ROWS_SUMMED * columns + i];
        read = read && (isfinite(values[row]) || FAIL_STORED(bias->scales.stored, error, UD_ERR_CORRUPT,
                                                             "holds a NaN or an infinity; " USE_SOUND_COPY));
        values[row] = (float)((bias->folded[row] + bias->input_offset * sum) * values[row]);
    }
    free(codes);
    return read;
}

struct tensor *modelslim_unfold_bias(const struct stored_layer *layer, size_t rows, ud_error *error) {
    const struct stored_tensor *codes = layer_peek(layer, ""), *scales = layer_peek(layer, ".deq_scale");
    const struct stored_tensor *folded = layer_peek(layer, ".quant_bias");
    if (!codes || !scales || !scales->used || codes->shape[0] != rows) {
        stored_reject(folded, error, UD_ERR_INVALID,
                      "belongs to no W8A8 layer of %zu rows; " USE_MATCHING_FILES, rows);
        return NULL;
    }
    struct folded_bias *bias =
        allocate_zeroed(1, sizeof *bias + rows * sizeof *bias->folded, layer->weight, error);
    if (!bias) return NULL;
    bias->tensor = (struct tensor){folded->tensor.name, DTYPE_F32, 1, rows, read_bias, NULL};
    bias->codes = codes;
    bias->scales = (struct plane){
        .stored = scales, .count = 1, .rows = rows, .columns = 1, .bits = (int)scales->type->bits};
    layer_set_aside(layer, ".bias");
    if (layer_read_numbers(layer, ".quant_bias", rows, bias->folded, error) &&
        layer_read_numbers(layer, ".input_offset", 1, &bias->input_offset, error))
        return &bias->tensor;
    free(bias);
    return NULL;
}
