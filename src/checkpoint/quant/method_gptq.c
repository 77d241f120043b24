/* GPTQ and AWQ, which have most of their keys and tensors in common. */
#include <strings.h>

#include "checkpoint/quant/method.h"

enum { USUAL_GROUP_SIZE = 128 };

static const char *const inert_keys[] = {
    /* What the tensors show */
    "sym",
    "zero_point",
    "desc_act",
    "lm_head",
    "modules_to_not_convert",
    "modules_in_block_to_quantize",
    "block_name_to_quantize",
    "to_quant_block_names",
    /* Calibration */
    "damp_percent",
    "damp_auto_increment",
    "static_groups",
    "true_sequential",
    "act_group_aware",
    "mse",
    "dataset",
    "tokenizer",
    "batch_size",
    "pad_token_id",
    "model_seqlen",
    "module_name_preceding_first_block",
    "cache_block_outputs",
    /* AutoRound's calibration */
    "autoround_version",
    "provider",
    "iters",
    "lr",
    "minmax_lr",
    "seqlen",
    "nsamples",
    "amp",
    "gradient_accumulate_steps",
    "enable_minmax_tuning",
    "enable_norm_bias_tuning",
    "enable_quanted_input",
    "low_gpu_mem_usage",
    "scale_dtype",
    "data_type",
    /* Where the file came from */
    "meta",
    "method",
    "model_name_or_path",
    "model_file_base_name",
    /* How transformers runs it */
    "backend",
    "use_cuda_fp16",
    "use_exllama",
    "disable_exllama",
    "exllama_config",
    "max_input_length",
    "do_fuse",
    "fuse_max_seq_len",
    "modules_to_fuse",
    NULL,
};

static bool is_word_in_any_case(const json_t *value, const char *word) {
    return json_is_string(value) && strcasecmp(json_string_value(value), word) == 0;
}

/* Under each of its spellings the packing must be the usual one, or the second if there is one. */
static bool read_packing(struct config_fields *fields, const char *usual, const char *second, bool *is_second,
                         ud_error *error) {
    static const char *const keys[] = {"version", "format", "checkpoint_format"}, *const words[] = {"int32"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json_t *value = config_value(fields, keys[i]);
        if (!value) continue;
        *is_second = second && is_word_in_any_case(value, second);
        if (!*is_second && !is_word_in_any_case(value, usual))
            return FAIL_KEY(fields, keys[i], error, UD_ERR_UNSUPPORTED,
                            "must be %s%s%s; use a release in that packing", usual, second ? " or " : "",
                            second ? second : "");
    }
    int word;
    return config_choice(fields, "pack_dtype", words, COUNT_OF(words), &word, error);
}

static bool read_sizes(struct config_fields *fields, struct recipe *recipe, ud_error *error) {
    const char *bits = config_value(fields, "w_bit") ? "w_bit" : "bits";
    if (!config_int(fields, bits, 1, 32, &recipe->bits, error)) return false;
    const bool awq = recipe->layout == LAYOUT_AWQ;
    if (recipe->bits != 4 && (awq || (recipe->bits != 2 && recipe->bits != 3 && recipe->bits != 8)))
        return FAIL_KEY(fields, bits, error, UD_ERR_UNSUPPORTED, "must be %s", awq ? "4" : "2, 3, 4 or 8");
    return method_read_group_size(fields, "q_group_size", recipe, error) &&
           method_read_group_size(fields, "group_size", recipe, error);
}

/* GPTQModel's exceptions for some layers. Those that start with "-:" are left in floats, which shows. */
static bool read_dynamic(struct method_config *config, struct config_fields *fields, ud_error *error) {
    json_t *dynamic = config_value(fields, "dynamic"), *value;
    if (dynamic && !json_is_object(dynamic))
        return FAIL_KEY(fields, "dynamic", error, UD_ERR_INVALID, "must be an object");
    bool ok = method_allocate_groups(config, json_object_size(dynamic), error);
    const char *pattern;
    int index = 0;
    json_object_foreach(dynamic, pattern, value) {
        if (!ok || strncmp(pattern, "-:", 2) == 0) continue;
        if (!json_is_object(value))
            return FAIL_KEY(fields, "dynamic", error, UD_ERR_INVALID, "must map patterns to objects");
        struct config_fields exception;
        config->groups[index].recipe = config->recipe;
        ok = config_fields_open(&exception, value, pattern, error) &&
             read_sizes(&exception, &config->groups[index].recipe, error) &&
             method_screen_keys(&exception, inert_keys, error) &&
             name_rules_add_pattern(&config->rules, pattern + (strncmp(pattern, "+:", 2) == 0 ? 2 : 0),
                                    index++, error);
        config_fields_close(&exception);
    }
    return ok;
}

static bool read_gptq(struct method_config *config, struct config_fields *fields,
                      const struct catalog *catalog, ud_error *error) {
    (void)catalog;
    bool exact_zeros = false;
    if (!read_packing(fields, "gptq", "gptq_v2", &exact_zeros, error)) return false;
    config->recipe = (struct recipe){.layout = LAYOUT_GPTQ,
                                     .block_rows = 1,
                                     .block_columns = USUAL_GROUP_SIZE,
                                     .zero_points = true,
                                     .zero_points_less_one = !exact_zeros};
    return read_sizes(fields, &config->recipe, error) && read_dynamic(config, fields, error);
}

static bool read_awq(struct method_config *config, struct config_fields *fields,
                     const struct catalog *catalog, ud_error *error) {
    (void)catalog;
    bool unused;
    if (is_word_in_any_case(config_value(fields, "backend"), "llm-awq"))
        return FAIL_KEY(fields, "backend", error, UD_ERR_UNSUPPORTED,
                        "that packing is not supported; use a release in AutoAWQ's GEMM packing");
    config->recipe = (struct recipe){.layout = LAYOUT_AWQ,
                                     .bits = 4,
                                     .block_rows = 1,
                                     .block_columns = USUAL_GROUP_SIZE,
                                     .zero_points = true};
    return read_packing(fields, "gemm", NULL, &unused, error) && read_sizes(fields, &config->recipe, error) &&
           read_dynamic(config, fields, error);
}

static bool choose(const struct method_config *config, const struct stored_layer *layer,
                   struct recipe *recipe, ud_error *error) {
    int group;
    if (!name_rules_match(&config->rules, layer->module, &group, error)) return false;
    if (group != NO_RULE) *recipe = config->groups[group].recipe;
    return true;
}

static const char *const no_endings[] = {NULL};

/* Older versions of AutoGPTQ gave every layer a bias. */
const struct quant_method gptq_method = {"gptq", inert_keys, no_endings, true, read_gptq, choose};
const struct quant_method awq_method = {"awq", inert_keys, no_endings, false, read_awq, choose};
