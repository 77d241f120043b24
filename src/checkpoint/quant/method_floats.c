/* FP8 by tensor or by block, as DeepSeek, Qwen and transformers write it, and gpt-oss's MXFP4. */
#include "base/minifloat.h"
#include "checkpoint/quant/method.h"

static bool read_fp8(struct method_config *config, struct config_fields *fields,
                     const struct catalog *catalog, ud_error *error) {
    (void)catalog;
    static const char *const formats[] = {"e4m3"};
    int format;
    config->recipe = (struct recipe){.bits = 8};
    return config_choice(fields, "fmt", formats, COUNT_OF(formats), &format, error) &&
           (!config_value(fields, "weight_block_size") ||
            method_read_block(fields, "weight_block_size", &config->recipe, error));
}

static bool choose_fp8(const struct method_config *config, const struct stored_layer *layer,
                       struct recipe *recipe, ud_error *error) {
    (void)config, (void)error;
    recipe->layout = layer_peek(layer, layouts[LAYOUT_FP8].scales.suffix) ? LAYOUT_FP8 : LAYOUT_BLOCK_FP8;
    return true;
}

const struct quant_method fp8_method = {
    .name = "fp8",
    .inert_keys = (const char *const[]){"activation_scheme", "scale_fmt", "kv_cache_scheme", "ignored_layers",
                                        "modules_to_not_convert", "modules_to_convert", "dequantize", NULL},
    .inert_endings = (const char *const[]){".input_scale", "activation_scale", ".output_scale", ".kv_scale",
                                           ".q_scale", ".k_scale", ".v_scale", ".prob_scale", NULL},
    .read_config = read_fp8,
    .choose = choose_fp8,
};

static bool read_mxfp4(struct method_config *config, struct config_fields *fields,
                       const struct catalog *catalog, ud_error *error) {
    (void)fields, (void)catalog, (void)error;
    config->recipe = (struct recipe){.layout = LAYOUT_GPT_OSS_MXFP4,
                                     .bits = 4,
                                     .block_rows = 1,
                                     .block_columns = MX_BLOCK,
                                     .microscaled = true};
    return true;
}

const struct quant_method mxfp4_method = {
    .name = "mxfp4",
    .inert_keys = (const char *const[]){"modules_to_not_convert", "dequantize", NULL},
    .inert_endings = (const char *const[]){NULL},
    .read_config = read_mxfp4,
};
