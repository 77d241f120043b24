#include "checkpoint/config_classes.h"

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
/* clang-format on */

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
