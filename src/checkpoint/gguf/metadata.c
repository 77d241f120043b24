/* Translates GGUF's metadata into a config.json, so that one reader checks both, and overrides apply to both.
 * What the metadata leaves unsaid, such as biases, shows in the tensors. */
#include <limits.h>
#include <math.h>

#include "base/json_build.h"
#include "base/json_text.h"
#include "checkpoint/gguf/translation.h"

/* Keys that differ only in name. A 0 stands for a key that is left out. */
struct renamed_key {
    const char *stored, *key;
    bool required;
};

static const struct renamed_key model_keys[] = {
    {"context_length", "max_position_embeddings", true},
    {"embedding_length", "hidden_size", true},
    {"feed_forward_length", "intermediate_size", false},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps", true},
    {"attention.q_lora_rank", "q_lora_rank", false},
    {"attention.kv_lora_rank", "kv_lora_rank", false},
    {"rope.freq_base", "rope_theta", false},
    {"attention.scale", "attention_multiplier", false},
    {"embedding_scale", "embedding_multiplier", false},
    {"residual_scale", "residual_multiplier", false},
    {"logit_scale", "logits_scaling", false},
    {"expert_count", "n_routed_experts", false},
    {"expert_used_count", "num_experts_per_tok", false},
    {"expert_shared_count", "n_shared_experts", false},
    {"expert_shared_feed_forward_length", "shared_expert_intermediate_size", false},
    {"expert_group_count", "n_group", false},
    {"expert_group_used_count", "topk_group", false},
    {"expert_weights_scale", "routed_scaling_factor", false},
    {"expert_weights_norm", "norm_topk_prob", false},
    {"leading_dense_block_count", "first_k_dense_replace", false},
};

static const struct renamed_key yarn_keys[] = {
    {"rope.scaling.original_context_length", "original_max_position_embeddings", false},
    {"rope.scaling.yarn_beta_fast", "beta_fast", false},
    {"rope.scaling.yarn_beta_slow", "beta_slow", false},
    {"rope.scaling.attn_factor", "attn_factor", false},
    {"rope.scaling.yarn_attn_factor", "attn_factor", false},
};

static const struct renamed_key sampling_keys[] = {
    {"general.sampling.temp", "temperature", false},
    {"general.sampling.top_k", "top_k", false},
    {"general.sampling.top_p", "top_p", false},
    {"general.sampling.min_p", "min_p", false},
    {"general.sampling.penalty_repeat", "repetition_penalty", false},
};

static const struct refused_key refused_keys[] = {
    {"attention.causal", "bidirectional attention", 1},
    {"attention.clamp_kqv", "clipping of queries, keys and values", 0},
    {"attention.max_alibi_bias", "ALiBi", 0},
    {"attention.sliding_window", "sliding windows in this architecture", 0},
    {"attention.temperature_scale", "scaling queries by position", 0},
    {"attention.output_scale", "scaled attention", 0},
    {"attention.value_scale", "scaled values", 0},
    {"attention.rope_pattern", "layers without RoPE", 0},
    {"attention.shared_kv_layers", "layers that share keys and values", 0},
    {"attention.indexer.top_k", "sparse attention", 0},
    {"attn_logit_softcapping", "soft-capping", 0},
    {"router_logit_softcapping", "soft-capping", 0},
    {"final_logit_softcapping", "soft-capping", 0},
    {"rope.dimension_sections", "multimodal RoPE", 0},
    {"rope.freq_base_swa", "a RoPE for each type of layer", 0},
    {"rope.scaling.alpha", "dynamic RoPE", 0},
    {"rope.scaling.attn_factor", "a factor on RoPE without YaRN", 1},
    {"rope.scaling.yarn_ext_factor", "weighted extrapolation", 1},
    {"hidden_activation", "an activation named in GGUF (--json-model-override-args sets hidden_act)", 0},
    {"swiglu_clamp_exp", "a clamp named in GGUF (--json-model-override-args sets swiglu_limits)", 0},
    {"swiglu_clamp_shexp", "a clamp named in GGUF (--json-model-override-args sets swiglu_limits_shared)", 0},
    {"use_parallel_residual", "parallel attention and MLP", 0},
    {"expert_group_scale", "scaled groups of experts", 0},
    {"hash_layer_count", "hashed layers", 0},
    {"num_loops", "repeated layers", 1},
};

static const char *const inert_keys[] = {
    "pooling_type", "tensor_data_layout", "deepstack_mapping", "classifier.output_labels",
    /* Without the feature that they describe */
    "attention.temperature_length", "attention.sliding_window_pattern", "rope.scaling.finetuned",
    "rope.scaling.original_context_length", "rope.scaling.yarn_log_multiplier"};

/* ---- Writing the config ---- */

/* Takes over `keys`, which is NULL after a failed allocation. */
static bool add(const struct translation *t, json_t *object, json_t *keys) {
    return json_object_update_new(object, keys) == 0 || FAIL_MEMORY(t->error, "the model's config");
}

#define SET(t, ...) add(t, (t)->config, json_pack(__VA_ARGS__))
#define SET_SCALING(t, ...) add(t, (t)->scaling, json_pack(__VA_ARGS__))

static bool rename_keys(struct translation *t, const struct renamed_key *keys, size_t count, json_t *object) {
    for (const struct renamed_key *row = keys; row < keys + count; row++) {
        if (row->required && !translation_require(t, row->stored)) return false;
        json_t *value = config_value(&t->fields, row->stored);
        const bool left_out = !value || (json_is_number(value) && json_number_value(value) == 0);
        if (!left_out && !add(t, object, json_pack("{sO}", row->key, value))) return false;
    }
    return true;
}

static bool has_in_any_layer(const struct translation *t, const char *name) {
    for (int layer = 0; layer < t->layout.layer_count; layer++)
        if (gguf_find(t->gguf, "blk.%d.%s", layer, name)) return true;
    return false;
}

static bool write_sizes(struct translation *t) {
    const struct gguf_layout *layout = &t->layout;
    const struct gguf_tensor *embedding = gguf_find(t->gguf, "token_embd.weight");
    const enum dtype dtype = embedding && !embedding->type->decode ? embedding->type->dtype : DTYPE_BF16;
    int vocab_size = (int)MIN(embedding ? embedding->shape[1] : t->gguf->header.lists[LIST_TOKENS].count,
                              (uint64_t)INT_MAX);
    if (!translation_int(t, "vocab_size", 1, INT_MAX, &vocab_size) ||
        !SET(t, "{si si si si si ss sb so sf}", "vocab_size", vocab_size, "num_hidden_layers",
             layout->layer_count, "num_attention_heads", layout->head_count, "num_key_value_heads",
             layout->kv_head_count, "head_dim", layout->head_size, "dtype", dtype_name(dtype),
             "tie_word_embeddings", !gguf_find(t->gguf, "output.weight"), "eos_token_id",
             gguf_end_tokens(t->gguf), "rope_theta", 10000.0))
        return false;
    if (t->architecture->traits & LATENT)
        return SET(t, "{si si si}", "qk_rope_head_dim", t->rotary_size, "qk_nope_head_dim",
                   layout->head_size - t->rotary_size, "v_head_dim", t->value_size);
    /* The share is multiplied out and rounded down. */
    return t->rotary_size == layout->head_size ||
           SET(t, "{sf}", "partial_rotary_factor", (t->rotary_size + 0.5) / layout->head_size);
}

static bool write_biases(struct translation *t) {
    const bool qkv = has_in_any_layer(t, "attn_q.bias") || has_in_any_layer(t, "attn_qkv.bias");
    const bool mlp = has_in_any_layer(t, "ffn_up.bias") || has_in_any_layer(t, "ffn_up_shexp.bias");
    return SET(t, "{sb sb sb}", "qkv_bias", qkv, "attention_bias", has_in_any_layer(t, "attn_output.bias"),
               "mlp_bias", mlp);
}

/* To Granite, an attention scale that is left out is the usual one, and RoPE has a switch. */
static bool write_multipliers(struct translation *t) {
    bool rotates = true;
    if (!(t->architecture->traits & MULTIPLIERS)) return true;
    if (!config_bool(&t->fields, "rope.scaling.finetuned", &rotates, t->error)) return false;
    if (!rotates)
        return FAIL_KEY(&t->fields, "rope.scaling.finetuned", t->error, UD_ERR_UNSUPPORTED,
                        "Updraft does not support Granite without RoPE");
    return SET(t, "{sf}", "attention_multiplier", 1 / sqrt(t->layout.head_size));
}

static bool write_windows(struct translation *t) {
    const char *const pattern_key = "attention.sliding_window_pattern";
    int window = 0, period = t->architecture->window_period;
    if (!(t->architecture->traits & WINDOWS)) return true;
    if (!translation_int(t, "attention.sliding_window", 0, INT_MAX, &window)) return false;
    if (!window) return SET(t, "{sn}", "sliding_window");

    const json_t *pattern = config_value(&t->fields, pattern_key);
    if (!json_is_array(pattern) && !translation_int(t, pattern_key, 0, INT_MAX, &period)) return false;
    if (json_is_array(pattern) && json_array_size(pattern) < (size_t)t->layout.layer_count)
        return FAIL_KEY(&t->fields, pattern_key, t->error, UD_ERR_INVALID, "must cover all %d layers",
                        t->layout.layer_count);
    json_t *types = json_array();
    for (int layer = 0; layer < t->layout.layer_count; layer++) {
        const json_t *entry = json_array_get(pattern, (size_t)layer);
        const bool slides =
            entry ? json_is_true(entry) || json_integer_value(entry) : !period || layer % period < period - 1;
        types = json_appended(types, json_string(slides ? "sliding_attention" : "full_attention"));
    }
    return SET(t, "{si sb so}", "sliding_window", window, "use_sliding_window", true, "layer_types", types);
}

/* ---- RoPE ---- */

/* Llama 3's scaling is stored as what it divides each frequency by. */
static bool write_divisors(struct translation *t) {
    const struct gguf_tensor *tensor = gguf_find(t->gguf, "rope_freqs.weight");
    if (!tensor) return true;
    float divisors[MAX_HEAD_SIZE / 2];
    const size_t count = (size_t)t->rotary_size / 2;
    if (tensor->type->decode || tensor->type->dtype != DTYPE_F32 || tensor->size != count * sizeof(float) ||
        count > COUNT_OF(divisors))
        return FAIL(t->error, UD_ERR_INVALID, "tensor %s must hold %zu values in F32", tensor->name, count);
    if (!weight_file_read(tensor->file, tensor->offset, tensor->size, divisors, t->error)) return false;
    if (!dtype_all_finite(DTYPE_F32, divisors, count))
        return FAIL(t->error, UD_ERR_CORRUPT, "tensor %s holds a NaN or an infinity", tensor->name);
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++) list = json_appended(list, json_real(divisors[i]));
    return SET_SCALING(t, "{so}", "frequency_divisors", list);
}

/* Of DeepSeek's two weights on YaRN's magnitude only one is stored, over ten. Its models have them equal. */
static bool write_yarn(struct translation *t) {
    double tenth = 0;
    return rename_keys(t, yarn_keys, COUNT_OF(yarn_keys), t->scaling) &&
           config_real(&t->fields, "rope.scaling.yarn_log_multiplier", 0, 10, &tenth, t->error) &&
           (tenth == 0 || SET_SCALING(t, "{sf sf}", "mscale", 10 * tenth, "mscale_all_dim", 10 * tenth));
}

static bool write_scaling(struct translation *t) {
    enum { NONE, LINEAR, YARN };
    static const char *const kinds[] = {[NONE] = "none", [LINEAR] = "linear", [YARN] = "yarn"};
    int kind = LINEAR;
    double factor = 0;
    if (!config_choice(&t->fields, "rope.scaling.type", kinds, COUNT_OF(kinds), &kind, t->error) ||
        !config_real(&t->fields, "rope.scale_linear", 0, 1e6, &factor, t->error) ||
        !config_real(&t->fields, "rope.scaling.factor", 0, 1e6, &factor, t->error) ||
        (!json_object_get(t->config, "rope_scaling") && !SET(t, "{s{}}", "rope_scaling")))
        return false;
    if (json_equal(json_object_get(t->own_keys, "rope.freq_base_swa"),
                   json_object_get(t->config, "rope_theta")))
        config_value(&t->fields, "rope.freq_base_swa");
    t->scaling = json_object_get(t->config, "rope_scaling");
    if (kind != YARN) json_object_clear(t->scaling);
    if (kind == NONE || factor == 0)
        return SET_SCALING(t, "{ss}", "rope_type", "default") && write_divisors(t);
    return SET_SCALING(t, "{ss sf}", "rope_type", kinds[kind], "factor", factor) &&
           (kind != YARN || write_yarn(t)) && write_divisors(t);
}

/* ---- Experts ---- */

static bool write_routing(struct translation *t) {
    static const char *const scorings[] = {NULL, "softmax", "sigmoid", "softmax", "sqrtsoftplus"};
    enum { SOFTMAX_OF_THE_CHOSEN = 3 };
    int scoring = 0;
    const bool grouped = json_integer_value(json_object_get(t->config, "n_group")) > 1;
    return translation_require(t, "expert_used_count") &&
           translation_int(t, "expert_gating_func", 0, COUNT_OF(scorings) - 1, &scoring) &&
           (!scoring || SET(t, "{ss}", "scoring_func", scorings[scoring])) &&
           (scoring != SOFTMAX_OF_THE_CHOSEN || SET(t, "{sb}", "norm_topk_prob", true)) &&
           SET(t, "{ss}", "topk_method",
               has_in_any_layer(t, "exp_probs_b.bias") ? "noaux_tc"
               : grouped                               ? "group_limited_greedy"
                                                       : "greedy");
}

/* Older files do not state the width of Qwen's experts. */
static bool write_qwen_layout(struct translation *t) {
    json_t *dense = json_array();
    json_int_t widths[2] = {0};
    for (int layer = 0; layer < t->layout.layer_count; layer++) {
        const struct gguf_tensor *routed = gguf_find(t->gguf, "blk.%d.ffn_down_exps.weight", layer);
        const struct gguf_tensor *shared = gguf_find(t->gguf, "blk.%d.ffn_down_shexp.weight", layer);
        if (routed) widths[0] = (json_int_t)routed->shape[0];
        if (shared) widths[1] = (json_int_t)shared->shape[0];
        if (gguf_find(t->gguf, "blk.%d.ffn_down.weight", layer))
            dense = json_appended(dense, json_integer(layer));
    }
    return SET(t, "{so sI}", "mlp_only_layers", dense, "shared_expert_intermediate_size", widths[1]) &&
           (!widths[0] || SET(t, "{sI}", "moe_intermediate_size", widths[0]));
}

static bool write_experts(struct translation *t, bool sparse) {
    const struct gguf_architecture *architecture = t->architecture;
    const bool has_dense_layers =
        (architecture->traits & LISTS_DENSE_LAYERS) || json_object_get(t->config, "first_k_dense_replace");
    int width = 0;
    return translation_int(t, "expert_feed_forward_length", 0, MAX_WIDTH, &width) &&
           (!sparse || write_routing(t)) &&
           (!width || !sparse ||
            SET(t, "{si}", has_dense_layers ? "moe_intermediate_size" : "intermediate_size", width));
}

/* ---- The whole ---- */

/* GGUF has one name for classes that transformers tells apart. */
static const char *model_type(const struct translation *t, bool sparse, const json_t *overrides) {
    const char *type = sparse ? t->architecture->sparse_type : t->architecture->dense_type;
    const bool windowed = json_is_integer(json_object_get(t->config, "sliding_window")) ||
                          json_is_number(json_object_get(overrides, "sliding_window"));
    if (strcmp(type, "llama") == 0 && windowed) return "mistral";
    if ((t->architecture->traits & LATENT) && has_in_any_layer(t, "exp_probs_b.bias")) return "deepseek_v3";
    return type;
}

static bool write_config(struct translation *t, const json_t *overrides) {
    const bool sparse = json_number_value(json_object_get(t->own_keys, "expert_count")) > 0;
    if (!(t->config = json_parse_string(t->architecture->keys, 0, NULL)))
        return FAIL_MEMORY(t->error, "the model's config");
    if (!write_sizes(t) || !write_biases(t) || !write_multipliers(t) || !write_windows(t) ||
        ((t->architecture->traits & LISTS_DENSE_LAYERS) && !write_qwen_layout(t)) ||
        !rename_keys(t, model_keys, COUNT_OF(model_keys), t->config) || !write_scaling(t) ||
        !write_experts(t, sparse) || !SET(t, "{ss}", "model_type", model_type(t, sparse, overrides)))
        return false;
    for (size_t i = 0; i < COUNT_OF(inert_keys); i++) config_value(&t->fields, inert_keys[i]);
    return config_refuse(&t->fields, refused_keys, COUNT_OF(refused_keys), t->error);
}

static json_t *write_generation(const struct translation *t) {
    json_t *generation = json_object();
    for (const struct renamed_key *row = sampling_keys; row < sampling_keys + COUNT_OF(sampling_keys); row++)
        if (!add(t, generation,
                 json_pack("{sO?}", row->key, json_object_get(t->gguf->header.metadata, row->stored)))) {
            json_decref(generation);
            return NULL;
        }
    return generation;
}

bool gguf_read_config(const struct gguf *gguf, struct model_config *config, json_t *overrides,
                      const struct logger *logger, ud_error *error) {
    *config = (struct model_config){0};
    struct translation t = {.gguf = gguf, .error = error};
    json_t *generation = translation_begin(&t) && write_config(&t, overrides) ? write_generation(&t) : NULL;
    const bool ok =
        generation ? model_config_read(config, t.config, generation, gguf->path, overrides, logger, error)
                   : FAIL_IN(error, "%s", gguf->path);
    struct buffer unknown = {0};
    if (ok) config_list_unread(&t.fields, &unknown);
    if (unknown.length)
        log_line(logger, LOG_WARNING, "%s: ignoring unknown keys: %s", gguf->path, buffer_string(&unknown));
    buffer_free(&unknown);
    json_decref(generation);
    translation_end(&t);
    return ok;
}
