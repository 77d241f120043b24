#include "checkpoint/config_tables.h"

#include <limits.h>

const char *const expert_count_keys[] = {"n_routed_experts", "num_local_experts", "num_experts", NULL};
const char *const top_k_keys[] = {"num_experts_per_tok", "experts_per_token", NULL};
const char *const spare_layer_keys[] = {"num_nextn_predict_layers", "num_mtp_layers", NULL};

/* clang-format off */
static const struct config_class classes[] = {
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
     .reads = READS_WINDOW | READS_WINDOW_SWITCH | READS_WINDOW_LAYERS,
     .window = 4096, .max_window_layers = 28},

    {.defaults = {.architecture = "Qwen3ForCausalLM", .model_type = "qwen3",
                  .vocab_size = 151936, .hidden_size = 4096, .intermediate_size = 22016, .layer_count = 32,
                  .head_count = 32, .kv_head_count = 32, .head_size = 128, .context_length = 32768,
                  .norm_epsilon = 1e-6f, .qk_norm = true},
     .reads = READS_ATTENTION_BIAS | READS_WINDOW | READS_WINDOW_SWITCH | READS_WINDOW_LAYERS,
     .window = 4096, .max_window_layers = 28},

    {.defaults = {.architecture = "GraniteForCausalLM", .model_type = "granite",
                  .vocab_size = 32000, .hidden_size = 4096, .intermediate_size = 11008, .layer_count = 32,
                  .head_count = 32, .context_length = 2048, .norm_epsilon = 1e-6f,
                  .end_tokens = {2}, .end_token_count = 1},
     .reads = READS_ATTENTION_BIAS | READS_MLP_BIAS | READS_MULTIPLIERS},

    {.defaults = {.architecture = "GraniteMoeForCausalLM", .model_type = "granitemoe",
                  .vocab_size = 32000, .hidden_size = 4096, .intermediate_size = 11008, .layer_count = 32,
                  .head_count = 32, .context_length = 2048, .norm_epsilon = 1e-6f,
                  .experts = {.routing = {.experts = 8, .top_k = 2, .renormalize = true}},
                  .end_tokens = {2}, .end_token_count = 1},
     .reads = READS_ATTENTION_BIAS | READS_MULTIPLIERS, .experts = EXPERTS_EVERYWHERE},

    {.defaults = {.architecture = "MixtralForCausalLM", .model_type = "mixtral",
                  .vocab_size = 32000, .hidden_size = 4096, .intermediate_size = 14336, .layer_count = 32,
                  .head_count = 32, .kv_head_count = 8, .context_length = 131072, .norm_epsilon = 1e-5f,
                  .experts = {.routing = {.experts = 8, .top_k = 2, .renormalize = true}},
                  .end_tokens = {2}, .end_token_count = 1},
     .reads = READS_WINDOW, .rope_theta = 1e6, .experts = EXPERTS_EVERYWHERE},

    {.defaults = {.architecture = "Qwen2MoeForCausalLM", .model_type = "qwen2_moe",
                  .vocab_size = 151936, .hidden_size = 2048, .intermediate_size = 5632, .layer_count = 24,
                  .head_count = 16, .kv_head_count = 16, .context_length = 32768, .norm_epsilon = 1e-6f,
                  .qkv_bias = true,
                  .experts = {.routing = {.experts = 60, .top_k = 4}, .expert_size = 1408,
                              .shared_size = 5632, .shared_gate = true}},
     .reads = READS_QKV_BIAS | READS_WINDOW | READS_WINDOW_SWITCH | READS_WINDOW_LAYERS,
     .window = 4096, .max_window_layers = 28, .windows_alternate = true, .experts = EXPERTS_QWEN},

    {.defaults = {.architecture = "Qwen3MoeForCausalLM", .model_type = "qwen3_moe",
                  .vocab_size = 151936, .hidden_size = 2048, .intermediate_size = 6144, .layer_count = 24,
                  .head_count = 32, .kv_head_count = 4, .context_length = 32768, .norm_epsilon = 1e-6f,
                  .qk_norm = true,
                  .experts = {.routing = {.experts = 128, .top_k = 8}, .expert_size = 768}},
     .reads = READS_ATTENTION_BIAS | READS_WINDOW | READS_WINDOW_SWITCH, .window = 4096, .experts = EXPERTS_QWEN},

    {.defaults = {.architecture = "GptOssForCausalLM", .model_type = "gpt_oss",
                  .vocab_size = 201088, .hidden_size = 2880, .intermediate_size = 2880, .layer_count = 36,
                  .head_count = 64, .kv_head_count = 8, .head_size = 64, .context_length = 131072,
                  .norm_epsilon = 1e-5f, .qkv_bias = true, .output_bias = true, .sinks = true,
                  .experts = {.routing = {.experts = 128, .top_k = 4, .renormalize = true}, .router_bias = true,
                              .expert_bias = true, .fused_transposed = true, .interleaved = true}},
     .reads = READS_ATTENTION_BIAS | READS_WINDOW,
     .window = 128, .max_window_layers = INT_MAX, .windows_alternate = true, .rope_theta = 150000,
     .rope_scaling = "{\"rope_type\": \"yarn\", \"factor\": 32, \"truncate\": false,"
                     " \"original_max_position_embeddings\": 4096}",
     .experts = EXPERTS_EVERYWHERE, .silu_means_oai = true},

    /* transformers lacks this class. The defaults are those of the code that comes with its models. */
    {.defaults = {.architecture = "DeepseekForCausalLM", .model_type = "deepseek",
                  .vocab_size = 102400, .hidden_size = 4096, .intermediate_size = 11008, .layer_count = 30,
                  .head_count = 32, .kv_head_count = 32, .context_length = 2048, .norm_epsilon = 1e-6f,
                  .experts = {.expert_size = 1407}, .end_tokens = {100001}, .end_token_count = 1},
     .reads = READS_ATTENTION_BIAS, .experts = EXPERTS_DEEPSEEK},

    {.defaults = {.architecture = "DeepseekV2ForCausalLM", .model_type = "deepseek_v2",
                  .vocab_size = 102400, .hidden_size = 4096, .intermediate_size = 11008, .layer_count = 32,
                  .head_count = 32, .context_length = 2048, .norm_epsilon = 1e-6f,
                  .experts = {.routing = {.experts = 64}, .expert_size = 1407},
                  .end_tokens = {2}, .end_token_count = 1},
     .reads = READS_ATTENTION_BIAS | READS_MLP_BIAS | READS_LATENT,
     .experts = EXPERTS_DEEPSEEK, .shared_experts = 2},

    {.defaults = {.architecture = "DeepseekV3ForCausalLM", .model_type = "deepseek_v3",
                  .vocab_size = 129280, .hidden_size = 7168, .intermediate_size = 18432, .layer_count = 61,
                  .head_count = 128, .kv_head_count = 128, .context_length = 4096, .norm_epsilon = 1e-6f,
                  .experts = {.routing = {.experts = 256, .top_k = 8, .scoring = SCORING_SIGMOID, .groups = 8,
                                          .kept_groups = 4, .renormalize = true, .scale = 2.5f},
                              .expert_size = 2048, .selection_bias = true},
                  .spare_layers = 1, .end_tokens = {1}, .end_token_count = 1},
     .reads = READS_ATTENTION_BIAS | READS_LATENT,
     .experts = EXPERTS_DEEPSEEK, .first_sparse_layer = 3, .shared_experts = 1},

    {.defaults = {.architecture = "DeepseekOCRForCausalLM", .model_type = "deepseek_vl_v2",
                  .vocab_size = 102400, .hidden_size = 4096, .intermediate_size = 11008, .layer_count = 30,
                  .head_count = 32, .kv_head_count = 32, .context_length = 2048, .norm_epsilon = 1e-6f,
                  .experts = {.expert_size = 1407}, .vision.kind = VISION_DEEPSEEK_OCR,
                  .end_tokens = {100001}, .end_token_count = 1},
     .reads = READS_ATTENTION_BIAS | READS_LATENT, .experts = EXPERTS_DEEPSEEK},

    {.defaults = {.architecture = "Qwen3VLForConditionalGeneration", .model_type = "qwen3_vl",
                  .vocab_size = 151936, .hidden_size = 4096, .intermediate_size = 22016, .layer_count = 32,
                  .head_count = 32, .kv_head_count = 32, .head_size = 128, .context_length = 128000,
                  .norm_epsilon = 1e-6f, .qk_norm = true, .vision.kind = VISION_QWEN3_VL},
     .reads = READS_ATTENTION_BIAS, .rope_theta = 5e5},

    {.defaults = {.architecture = "Qwen3VLMoeForConditionalGeneration", .model_type = "qwen3_vl_moe",
                  .vocab_size = 151936, .hidden_size = 2048, .intermediate_size = 5632, .layer_count = 24,
                  .head_count = 16, .kv_head_count = 16, .context_length = 128000, .norm_epsilon = 1e-6f,
                  .qk_norm = true, .vision.kind = VISION_QWEN3_VL,
                  .experts = {.routing = {.experts = 60, .top_k = 4, .renormalize = true}, .expert_size = 1408,
                              .fused_transposed = true}},
     .reads = READS_ATTENTION_BIAS, .rope_theta = 5e5, .experts = EXPERTS_QWEN},
};

static const char *const inert_keys[] = {
    /* Where the file came from */
    "_name_or_path", "_commit_hash", "transformers_version", "transformers.js_config", "unsloth_fixed",
    "unsloth_version", "is_llama_config", "auto_map",
    /* Training */
    "attention_dropout", "gradient_checkpointing", "initializer_range", "pretraining_tp", "aux_loss_alpha",
    "seq_aux", "router_aux_loss_coef", "router_jitter_noise",
    /* How transformers runs the model and what it returns */
    "_attn_implementation", "_attn_implementation_autoset", "attn_implementation", "_flash_attn_2_enabled",
    "chunk_size_feed_forward", "output_attentions", "output_hidden_states", "return_dict", "use_cache",
    "id2label", "label2id", "problem_type", "output_router_logits", "ep_size",
    /* What other keys imply */
    "qk_head_dim", "initial_context_length",
    /* ModelSlim's description has it for each layer */
    "quantize",
    /* The tokenizer's business */
    "bos_token_id", "pad_token_id", "sep_token_id", "unk_token_id", "tokenizer_class",
    /* Inert in a class that does not read them */
    "attention_bias", "bias", "mlp_bias", "sliding_window", "layer_types", "use_sliding_window",
    "max_window_layers", "qkv_bias", "use_qk_norm",
    /* Inert without latent attention */
    "kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim",
};
/* clang-format on */

static const struct refused_key refused_keys[] = {
    {"quantization", "MLX's quantized weights", 0},
    {"attn_logit_softcapping", "soft-capping", 0},
    {"final_logit_softcapping", "soft-capping", 0},
    {"clip_qkv", "clipping of queries, keys and values", 0},
    {"query_pre_attn_scalar", "another scale of attention", 0},
    {"llama_4_scaling", "scaling queries by position", 0},
    {"scale_emb", "scaled embeddings", 1},
    {"scale_depth", "scaled residuals", 0},
    {"logit_scale", "scaled logits", 1},
    {"num_hash_layers", "hashed layers", 0},
    {"n_hash_layers", "hashed layers", 0},
    {"mlp_layer_types", "hashed layers or a list of MLP types", 0},
    {"index_topk", "sparse attention", 0},
    {"lm_head", "a model without its head", 1},
    {"rm_head", "reward heads", 0},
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

/* Refused in a class that does not read them. */
static const struct refused_key foreign_keys[] = {
    {"attention_multiplier", "another scale of attention in this architecture", 0},
    {"embedding_multiplier", "scaled embeddings in this architecture", 1},
    {"residual_multiplier", "scaled residuals in this architecture", 1},
    {"logits_scaling", "scaled logits in this architecture", 1},
    {"use_mla", "latent attention in this architecture", 0},
    {"num_experts", "experts in this architecture", 0},
    {"num_local_experts", "experts in this architecture", 0},
    {"n_routed_experts", "experts in this architecture", 0},
    {"scoring_func", "routing in this architecture", 0},
    {"topk_method", "routing in this architecture", 0},
    {"n_shared_experts", "such shared experts in this architecture", 0},
    {"shared_expert_intermediate_size", "such shared experts in this architecture", 0},
    {"shared_intermediate_size", "such shared experts in this architecture", 0},
};

static const struct config_class *find_by_name(const json_t *names) {
    for (size_t i = 0; i < json_array_size(names); i++)
        for (size_t j = 0; j < COUNT_OF(classes); j++)
            if (config_is_word(json_array_get(names, i), classes[j].defaults.architecture))
                return &classes[j];
    return NULL;
}

static const struct config_class *find_by_type(const json_t *type) {
    for (size_t i = 0; i < COUNT_OF(classes); i++)
        if (config_is_word(type, classes[i].defaults.model_type)) return &classes[i];
    return NULL;
}

const struct config_class *config_find_class(struct config_fields *top, ud_error *error) {
    const json_t *names = config_value(top, "architectures"), *type = config_value(top, "model_type");
    if (names && !json_is_array(names)) {
        config_reject(top, "architectures", error, UD_ERR_INVALID, "must be a list of class names");
        return NULL;
    }
    const struct config_class *found = names ? find_by_name(names) : find_by_type(type);
    if (found) return found;

    struct buffer supported = {0};
    for (size_t i = 0; i < COUNT_OF(classes); i++)
        buffer_printf(&supported, "%s%s", i ? ", " : "", classes[i].defaults.architecture);
    config_reject(top, type && !names ? "model_type" : "architectures", error, UD_ERR_UNSUPPORTED,
                  "the supported architectures are %s; use a model of one of them",
                  buffer_string(&supported));
    buffer_free(&supported);
    return NULL;
}

/* These describe the stored tensors, and checkpoint_open reads them from the file. */
static bool check_quantization(struct config_fields *top, ud_error *error) {
    static const char *const keys[] = {"quantization_config", "compression_config"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json_t *value = config_value(top, keys[i]);
        if (config_is_switched_off(value, 0)) continue;
        if (!json_is_object(value)) return FAIL_KEY(top, keys[i], error, UD_ERR_INVALID, "must be an object");
        if (config_is_overridden(top, keys[i]))
            return FAIL_KEY(top, keys[i], error, UD_ERR_UNSUPPORTED,
                            "an override cannot change how the weights are stored; edit config.json, or use "
                            "--quantization");
    }
    return true;
}

bool config_refuse_features(struct config_fields *top, ud_error *error) {
    return check_quantization(top, error) && config_refuse(top, refused_keys, COUNT_OF(refused_keys), error);
}

void config_screen_inert(struct config_fields *fields) {
    for (size_t i = 0; i < COUNT_OF(inert_keys); i++) config_value(fields, inert_keys[i]);
}

bool config_screen_rest(struct config_fields *top, ud_error *error) {
    config_screen_inert(top);
    return config_refuse(top, foreign_keys, COUNT_OF(foreign_keys), error);
}
