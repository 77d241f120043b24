#include "checkpoint/config.h"

#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json_file.h"
#include "checkpoint/config_keys.h"
#include "checkpoint/vision/readers.h"

enum { MAX_VOCABULARY = 1 << 24 };

/* ---- config.json ---- */

static const struct size_key {
    const char *key;
    size_t offset;
    int max;
    bool derivable; /* null asks for the value that the other sizes imply */
} size_keys[] = {
    {"vocab_size", offsetof(struct model_config, vocab_size), MAX_VOCABULARY, false},
    {"hidden_size", offsetof(struct model_config, hidden_size), MAX_WIDTH, false},
    {"intermediate_size", offsetof(struct model_config, intermediate_size), MAX_WIDTH, false},
    {"num_hidden_layers", offsetof(struct model_config, layer_count), MAX_LAYERS, false},
    {"num_attention_heads", offsetof(struct model_config, head_count), MAX_WIDTH, false},
    {"num_key_value_heads", offsetof(struct model_config, kv_head_count), MAX_WIDTH, true},
    {"head_dim", offsetof(struct model_config, head_size), MAX_HEAD_SIZE, true},
    {"max_position_embeddings", offsetof(struct model_config, context_length), INT_MAX, false},
};

static bool read_sizes(struct model_config *config, struct config_fields *top, ud_error *error) {
    for (const struct size_key *row = size_keys; row < size_keys + COUNT_OF(size_keys); row++) {
        int *size = (int *)((char *)config + row->offset);
        if (!row->derivable && !config_not_null(top, row->key, error)) return false;
        if (!config_int(top, row->key, 1, row->max, size, error)) return false;
        if (config_is_null(top, row->key)) *size = 0;
    }
    return true;
}

static bool read_dtype(struct model_config *config, struct config_fields *top, ud_error *error) {
    const json_t *old = config_value(top, "torch_dtype"), *current = config_value(top, "dtype");
    if (!old && !current) return true;
    for (config->dtype = 0; config->dtype < DTYPE_COUNT; config->dtype++)
        if (config_is_word(current ? current : old, dtype_name(config->dtype))) return true;
    return FAIL_KEY(top, current ? "dtype" : "torch_dtype", error, UD_ERR_UNSUPPORTED,
                    "must be \"bfloat16\", \"float16\" or \"float32\"");
}

static bool read_layers(struct model_config *config, unsigned reads, struct config_fields *top,
                        ud_error *error) {
    config->layers =
        allocate_zeroed(config->layer_count, sizeof *config->layers, "the model's config", error);
    if (!config->layers) return false;
    if ((reads & READS_MLP_BIAS) && !config_bool(top, "mlp_bias", &config->mlp_bias, error)) return false;

    double epsilon = config->norm_epsilon;
    if (!config_not_null(top, "rms_norm_eps", error) ||
        !config_real(top, "rms_norm_eps", 1e-30, 1, &epsilon, error))
        return false;
    config->norm_epsilon = (float)epsilon;
    return config_bool(top, "tie_word_embeddings", &config->tied_head, error);
}

static bool read_multipliers(struct model_config *config, unsigned reads, struct config_fields *top,
                             ud_error *error) {
    config->embedding_scale = config->residual_scale = config->logit_scale = 1;
    if (!(reads & READS_MULTIPLIERS)) return true;
    const struct {
        const char *key;
        float *scale;
        bool divides;
    } rows[] = {
        {"attention_multiplier", &config->attention_scale, false},
        {"embedding_multiplier", &config->embedding_scale, false},
        {"residual_multiplier", &config->residual_scale, false},
        {"logits_scaling", &config->logit_scale, true},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        double value = 1;
        if (!config_not_null(top, rows[i].key, error) ||
            !config_real(top, rows[i].key, 1e-6, 1e6, &value, error))
            return false;
        *rows[i].scale = (float)(rows[i].divides ? 1 / value : value);
    }
    return true;
}

/* SGLang's rule: the last of these keys that is present, or else max_position_embeddings, stretched. */
static bool read_context_length(struct model_config *config, struct config_fields *top, ud_error *error) {
    static const char *const keys[] = {"model_max_length", "max_seq_len", "seq_length",
                                       "max_sequence_length"};
    double length = config->context_length;
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (!config_real(top, keys[i], 1, FLT_MAX, &length, error)) return false;
    config->context_length = (int)fmin(fmax(length * config->rope.stretch, 1), MAX_CONTEXT_LENGTH);
    return true;
}

static bool add_end_tokens(struct model_config *config, struct config_fields *top, ud_error *error) {
    const json_t *given = config_value(top, "eos_token_id");
    size_t count = json_is_array(given) ? json_array_size(given) : given != NULL;
    for (size_t i = 0; i < count; i++) {
        const json_t *id = json_is_array(given) ? json_array_get(given, i) : given;
        if (!config_is_int(id, INT32_MIN, INT32_MAX))
            return FAIL_KEY(top, "eos_token_id", error, UD_ERR_INVALID,
                            "must be a token id or a list of them");
        int32_t token = (int32_t)json_number_value(id);
        int at = 0;
        while (at < config->end_token_count && config->end_tokens[at] != token) at++;
        if (at == MAX_END_TOKENS)
            return FAIL_KEY(top, "eos_token_id", error, UD_ERR_INVALID,
                            "a model may have at most %d end tokens", MAX_END_TOKENS);
        if (at == config->end_token_count) config->end_tokens[config->end_token_count++] = token;
    }
    return true;
}

static bool read_model(struct model_config *config, struct config_fields *top, struct buffer *unknown,
                       ud_error *error) {
    const struct config_class *family = config_find_class(top, error);
    if (!family || !config_refuse_features(top, error)) return false;
    *config = family->defaults;
    if (json_object_get(top->object, "eos_token_id")) config->end_token_count = 0;

    if (!read_sizes(config, top, error) || !read_dtype(config, top, error) ||
        !read_layers(config, family->reads, top, error) ||
        !config_read_attention(config, family, top, unknown, error) ||
        !read_multipliers(config, family->reads, top, error) ||
        !config_read_experts(config, family, top, error) ||
        !config_read_activations(config, family, top, error) || !read_context_length(config, top, error) ||
        !add_end_tokens(config, top, error) || !vision_config_read(config, top, unknown, error) ||
        !config_screen_rest(top, error))
        return false;
    config_list_unread(top, unknown);
    return true;
}

/* Spellings of one setting. To override any of them is to override all. */
static const char *const *const synonyms[] = {
    (const char *const[]){"rope_parameters", "rope_scaling", NULL},
    (const char *const[]){"rope_is_neox_style", "rope_interleaved", "rope_interleave", NULL},
    (const char *const[]){"attention_bias", "bias", NULL},
    (const char *const[]){"dtype", "torch_dtype", NULL},
    expert_count_keys,
    top_k_keys,
    spare_layer_keys,
};

static bool apply_overrides(json_t *root, const json_t *overrides, ud_error *error) {
    for (size_t i = 0; i < COUNT_OF(synonyms); i++) {
        bool overridden = false;
        for (const char *const *key = synonyms[i]; *key; key++)
            overridden |= !!json_object_get(overrides, *key);
        for (const char *const *key = synonyms[i]; *key && overridden; key++) json_object_del(root, *key);
    }
    json_t *copy = json_deep_copy(overrides); /* hoisting changes it */
    bool merged = copy && json_object_update(root, copy) == 0;
    json_decref(copy);
    if (!merged) return FAIL_MEMORY(error, "the model's config");
    return rope_config_hoist(root, error);
}

static bool read_model_object(struct model_config *config, json_t *root, const char *path,
                              const json_t *overrides, const struct logger *logger, ud_error *error) {
    struct config_fields top = {0};
    struct buffer unknown = {0};
    bool overridden = json_object_size(overrides) > 0;
    const char *note = overridden ? " with --json-model-override-args" : "";

    json_t *flat = json_deep_copy(overrides);
    bool ok = (!overridden || flat || FAIL_MEMORY(error, "the model's config")) &&
              vision_config_flatten(root, error) && vision_config_flatten(flat, error) &&
              rope_config_hoist(root, error) && (!overridden || apply_overrides(root, flat, error)) &&
              config_fields_open(&top, root, NULL, error);
    top.overrides = flat;
    ok = ok && read_model(config, &top, &unknown, error);
    if (!ok)
        error_prefix(error, "%s%s", path, note);
    else if (unknown.length)
        log_line(logger, LOG_WARNING, "%s%s: ignoring unknown keys: %s", path, note, buffer_string(&unknown));
    buffer_free(&unknown);
    config_fields_close(&top);
    json_decref(flat);
    return ok;
}

static bool load_model_file(struct model_config *config, const char *path, const json_t *overrides,
                            const struct logger *logger, ud_error *error) {
    json_t *root = json_file_load(path, error);
    bool ok = root && read_model_object(config, root, path, overrides, logger, error);
    json_decref(root);
    return ok;
}

/* ---- generation_config.json ---- */

static bool read_sampling(struct sampling_defaults *sampling, struct config_fields *top, ud_error *error) {
    double temperature = 1, top_p = 1, min_p = 0, repetition_penalty = 1;
    int top_k = -1;
    if (!config_real(top, "temperature", 0, 1e6, &temperature, error) ||
        !config_real(top, "top_p", 0, 1, &top_p, error) || !config_real(top, "min_p", 0, 1, &min_p, error) ||
        !config_real(top, "repetition_penalty", 0.01, 2, &repetition_penalty, error) ||
        !config_int(top, "top_k", -1, INT_MAX, &top_k, error))
        return false;
    /* To transformers a top_k of 0 is off, and a top_p of 0 keeps one token. A request may say neither. */
    *sampling = (struct sampling_defaults){.temperature = (float)temperature,
                                           .top_p = fmaxf((float)top_p, FLT_MIN),
                                           .min_p = (float)min_p,
                                           .repetition_penalty = (float)repetition_penalty,
                                           .top_k = top_k ? top_k : -1};
    return true;
}

static bool read_generation_object(struct model_config *config, json_t *root, const char *path,
                                   ud_error *error) {
    struct config_fields top;
    bool ok = config_fields_open(&top, root, NULL, error) && add_end_tokens(config, &top, error) &&
              read_sampling(&config->sampling, &top, error);
    if (!ok) error_prefix(error, "%s", path);
    config_fields_close(&top);
    return ok;
}

/* The file is optional. */
static bool load_generation_file(struct model_config *config, const char *path, ud_error *error) {
    json_t *root = NULL;
    bool found;
    if (!path_find(path, &found, error) || (found && !(root = json_file_load(path, error)))) return false;
    bool ok = read_generation_object(config, root, path, error);
    json_decref(root);
    return ok;
}

bool model_config_read(struct model_config *config, json_t *model, json_t *generation, const char *source,
                       json_t *overrides, const struct logger *logger, ud_error *error) {
    *config = (struct model_config){0};
    return read_model_object(config, model, source, overrides, logger, error) &&
           read_generation_object(config, generation, source, error);
}

bool model_config_load(struct model_config *config, const char *folder, json_t *overrides,
                       const struct logger *logger, ud_error *error) {
    *config = (struct model_config){0};
    char *model_path = path_join(folder, "config.json");
    char *generation_path = path_join(folder, "generation_config.json");
    bool ok = false;
    if (!model_path || !generation_path)
        error_set_memory(error, "the model's config");
    else if (path_examine(model_path, error) == PATH_ABSENT)
        error_set(error, UD_ERR_NOT_FOUND,
                  "%s is missing; give --model-path the folder of a model in Hugging Face's format",
                  model_path);
    else
        ok = load_model_file(config, model_path, overrides, logger, error) &&
             load_generation_file(config, generation_path, error) &&
             vision_config_load_processor(&config->vision, folder, logger, error);
    free(model_path);
    free(generation_path);
    return ok;
}

void model_config_free(struct model_config *config) {
    free(config->layers);
    free(config->rope.frequencies);
    *config = (struct model_config){0};
}
