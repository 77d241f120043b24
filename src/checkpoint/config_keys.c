#include "checkpoint/config_keys.h"

/* clang-format off */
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
