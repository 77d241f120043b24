#include "checkpoint/config_tables.h"

/* clang-format off */
static const struct architecture architectures[] = {
    {.defaults = {.architecture = "LlamaForCausalLM", .model_type = "llama",
                  .vocab_size = 32000, .hidden_size = 4096, .intermediate_size = 11008, .layer_count = 32,
                  .head_count = 32, .context_length = 2048, .norm_epsilon = 1e-6f,
                  .end_tokens = {2}, .end_token_count = 1},
     .reads = READS_ATTENTION_BIAS | READS_MLP_BIAS},

    {.defaults = {.architecture = "MistralForCausalLM", .model_type = "mistral",
                  .vocab_size = 32000, .hidden_size = 4096, .intermediate_size = 14336, .layer_count = 32,
                  .head_count = 32, .kv_head_count = 8, .context_length = 131072, .norm_epsilon = 1e-6f,
                  .end_tokens = {2}, .end_token_count = 1},
     .reads = READS_WINDOW, .window = 4096},

    {.defaults = {.architecture = "Qwen2ForCausalLM", .model_type = "qwen2",
                  .vocab_size = 151936, .hidden_size = 4096, .intermediate_size = 22016, .layer_count = 32,
                  .head_count = 32, .kv_head_count = 32, .context_length = 32768, .norm_epsilon = 1e-6f,
                  .qkv_bias = true},
     .reads = READS_WINDOW | READS_WINDOW_SWITCH, .window = 4096, .first_window_layer = 28},

    {.defaults = {.architecture = "Qwen3ForCausalLM", .model_type = "qwen3",
                  .vocab_size = 151936, .hidden_size = 4096, .intermediate_size = 22016, .layer_count = 32,
                  .head_count = 32, .kv_head_count = 32, .head_size = 128, .context_length = 32768,
                  .norm_epsilon = 1e-6f, .qk_norm = true},
     .reads = READS_ATTENTION_BIAS | READS_WINDOW | READS_WINDOW_SWITCH, .window = 4096, .first_window_layer = 28},
};

static const char *const inert_keys[] = {
    /* Where the file came from */
    "_name_or_path", "_commit_hash", "transformers_version", "transformers.js_config", "unsloth_fixed",
    "unsloth_version", "is_llama_config", "auto_map",
    /* Training */
    "attention_dropout", "gradient_checkpointing", "initializer_range", "pretraining_tp",
    /* How transformers runs the model and what it returns */
    "_attn_implementation", "_attn_implementation_autoset", "attn_implementation", "_flash_attn_2_enabled",
    "chunk_size_feed_forward", "output_attentions", "output_hidden_states", "return_dict", "use_cache",
    "id2label", "label2id", "problem_type",
    /* The tokenizer's business */
    "bos_token_id", "pad_token_id", "sep_token_id", "unk_token_id", "tokenizer_class",
    /* Inert in a class that does not read them */
    "attention_bias", "bias", "mlp_bias", "sliding_window", "layer_types", "use_sliding_window",
    "max_window_layers",
};
/* clang-format on */

static const struct refused_key refused_keys[] = {
    {"quantization_config", "quantized weights", 0},
    {"compression_config", "quantized weights", 0},
    {"quantization", "quantized weights", 0},
    {"attn_logit_softcapping", "soft-capping", 0},
    {"final_logit_softcapping", "soft-capping", 0},
    {"clip_qkv", "clipping of queries, keys and values", 0},
    {"attention_multiplier", "another scale of attention", 0},
    {"query_pre_attn_scalar", "another scale of attention", 0},
    {"llama_4_scaling", "scaling queries by position", 0},
    {"embedding_multiplier", "scaled embeddings", 1},
    {"scale_emb", "scaled embeddings", 1},
    {"residual_multiplier", "scaled residuals", 1},
    {"scale_depth", "scaled residuals", 0},
    {"logit_scale", "scaled logits", 1},
    {"logits_scaling", "scaled logits", 1},
    {"num_experts", "mixtures of experts", 0},
    {"num_local_experts", "mixtures of experts", 0},
    {"n_routed_experts", "mixtures of experts", 0},
    {"attention_chunk_size", "chunked attention", 0},
    {"dual_chunk_attention_config", "dual chunk attention", 0},
    {"is_causal", "bidirectional attention", 1},
    {"is_encoder_decoder", "encoders", 0},
    {"add_cross_attention", "cross-attention", 0},
    {"alibi", "ALiBi", 0},
    {"no_rope_layers", "layers without RoPE", 0},
    {"use_mrope", "multimodal RoPE", 0},
    {"per_layer_config", "layers of different shapes", 0},
};

static const struct architecture *find_by_name(const json_t *names) {
    for (size_t i = 0; i < json_array_size(names); i++)
        for (size_t j = 0; j < COUNT_OF(architectures); j++)
            if (config_is_word(json_array_get(names, i), architectures[j].defaults.architecture))
                return &architectures[j];
    return NULL;
}

static const struct architecture *find_by_type(const json_t *type) {
    for (size_t i = 0; i < COUNT_OF(architectures); i++)
        if (config_is_word(type, architectures[i].defaults.model_type)) return &architectures[i];
    return NULL;
}

const struct architecture *config_find_architecture(struct config_fields *top, ud_error *error) {
    const json_t *names = config_value(top, "architectures"), *type = config_value(top, "model_type");
    if (names && !json_is_array(names)) {
        config_reject(top, "architectures", error, UD_ERR_INVALID, "must be a list of class names");
        return NULL;
    }
    const struct architecture *found = names ? find_by_name(names) : find_by_type(type);
    if (found) return found;

    struct buffer supported = {0};
    for (size_t i = 0; i < COUNT_OF(architectures); i++)
        buffer_printf(&supported, "%s%s", i ? ", " : "", architectures[i].defaults.architecture);
    config_reject(top, type && !names ? "model_type" : "architectures", error, UD_ERR_UNSUPPORTED,
                  "the supported architectures are %s; use a model of one of them",
                  buffer_string(&supported));
    buffer_free(&supported);
    return NULL;
}

bool config_screen_keys(struct config_fields *top, ud_error *error) {
    for (size_t i = 0; i < COUNT_OF(inert_keys); i++) config_value(top, inert_keys[i]);
    return config_refuse(top, refused_keys, COUNT_OF(refused_keys), error);
}
