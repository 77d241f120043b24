#include <limits.h>
#include <math.h>

#include "checkpoint/config_readers.h"

/* ---- Heads ---- */

static bool settle_heads(struct model_config *config, ud_error *error) {
    const char *source = config->head_size ? "head_dim" : "hidden_size / num_attention_heads";
    if (!config->head_size) config->head_size = config->hidden_size / config->head_count;
    if (!config->kv_head_count) config->kv_head_count = config->head_count;

    if (config->head_size < 2 || config->head_size > MAX_HEAD_SIZE || config->head_size % 2)
        return FAIL(error, UD_ERR_INVALID, "%s is %d, but a head's size must be an even number from 2 to %d",
                    source, config->head_size, MAX_HEAD_SIZE);
    if (config->head_count % config->kv_head_count)
        return FAIL(error, UD_ERR_INVALID,
                    "num_key_value_heads is %d, but must divide num_attention_heads, %d",
                    config->kv_head_count, config->head_count);
    return true;
}

/* All of DeepSeek's classes have the same defaults. head_dim and num_key_value_heads play no part. */
static bool read_latent_heads(struct model_config *config, struct config_fields *top, int *rotary_size,
                              ud_error *error) {
    struct latent_config *latent = &config->latent;
    *latent = (struct latent_config){.kv_rank = 512, .query_rank = 1536, .value_size = 128};
    int still_size = 128;
    double share = 1;
    *rotary_size = 64;
    if (config_is_null(top, "q_lora_rank")) latent->query_rank = 0;
    if (!config_not_null(top, "kv_lora_rank", error) ||
        !config_int(top, "kv_lora_rank", 1, MAX_HEAD_SIZE / 2, &latent->kv_rank, error) ||
        !config_int(top, "q_lora_rank", 0, MAX_WIDTH, &latent->query_rank, error) ||
        !config_int(top, "v_head_dim", 1, MAX_HEAD_SIZE, &latent->value_size, error) ||
        !config_int(top, "qk_nope_head_dim", 1, MAX_HEAD_SIZE / 2, &still_size, error) ||
        !config_int(top, "qk_rope_head_dim", 2, MAX_HEAD_SIZE / 2, rotary_size, error) ||
        !config_real(top, "partial_rotary_factor", 0, 1, &share, error))
        return false;
    if (*rotary_size % 2) return FAIL_KEY(top, "qk_rope_head_dim", error, UD_ERR_INVALID, "must be even");
    if (share != 1)
        return FAIL_KEY(top, "partial_rotary_factor", error, UD_ERR_INVALID,
                        "in latent attention qk_rope_head_dim says how much of a head rotates");
    config->head_size = still_size + *rotary_size;
    config->kv_head_count = config->head_count;
    return true;
}

/* `rotary_size` is how much of a head RoPE is given. */
static bool read_heads(struct model_config *config, unsigned reads, struct config_fields *top,
                       int *rotary_size, ud_error *error) {
    bool latent = reads & READS_LATENT;
    if (latent && !config_bool(top, "use_mla", &latent, error)) return false;
    if (!(latent ? read_latent_heads(config, top, rotary_size, error) : settle_heads(config, error)))
        return false;
    if (!latent) *rotary_size = config->head_size;

    int cached_size = latent ? config->latent.kv_rank + *rotary_size : 0;
    int widest = MAX(MAX(config->head_size, config->latent.value_size), cached_size);
    if ((int64_t)config->head_count * widest > MAX_WIDTH)
        return FAIL(error, UD_ERR_INVALID,
                    "num_attention_heads is %d, but heads of size %d must hold at most %d values together",
                    config->head_count, widest, MAX_WIDTH);
    return true;
}

static bool read_biases(struct model_config *config, unsigned reads, struct config_fields *top,
                        ud_error *error) {
    if (reads & READS_QKV_BIAS) return config_bool(top, "qkv_bias", &config->qkv_bias, error);
    if (!(reads & READS_ATTENTION_BIAS)) return true;
    bool attention_bias = config->output_bias && !config_value(top, "bias");
    bool bias = false; /* SGLang takes either */
    if (!config_bool(top, "attention_bias", &attention_bias, error) ||
        !config_bool(top, "bias", &bias, error))
        return false;
    config->qkv_bias = config->output_bias = attention_bias || bias;
    return true;
}

/* ---- Windows ---- */

/* Entries past the last layer are let through, for an override that makes a model shallower. */
static bool read_layer_types(struct model_config *config, int window, struct config_fields *top,
                             ud_error *error) {
    const json_t *types = config_value(top, "layer_types");
    for (int layer = 0; types && layer < config->layer_count; layer++) {
        const json_t *type = json_array_get(types, layer);
        bool slides = config_is_word(type, "sliding_attention");
        if (!slides && !config_is_word(type, "full_attention"))
            return FAIL_KEY(top, "layer_types", error, UD_ERR_INVALID,
                            "must give \"full_attention\" or \"sliding_attention\" for layer %d of %d", layer,
                            config->layer_count);
        config->layers[layer].window = slides ? window : 0;
    }
    return true;
}

static bool read_windows(struct model_config *config, const struct config_class *family,
                         struct config_fields *top, ud_error *error) {
    if (!(family->reads & READS_WINDOW)) return true;

    bool enabled = !(family->reads & READS_WINDOW_SWITCH);
    int boundary = family->max_window_layers;
    if (!enabled && !config_bool(top, "use_sliding_window", &enabled, error)) return false;
    if ((family->reads & READS_WINDOW_LAYERS) &&
        !config_int(top, "max_window_layers", 0, INT_MAX, &boundary, error))
        return false;
    int window = enabled && !config_is_null(top, "sliding_window") ? family->window : 0;
    if (enabled && !config_int(top, "sliding_window", 1, INT_MAX, &window, error)) return false;
    window = MIN(window, MAX_CONTEXT_LENGTH);

    for (int layer = 0; layer < config->layer_count; layer++) {
        bool slides = family->windows_alternate ? layer < boundary && layer % 2 == 0 : layer >= boundary;
        config->layers[layer].window = slides ? window : 0;
    }
    return read_layer_types(config, window, top, error);
}

bool config_read_attention(struct model_config *config, const struct config_class *family,
                           struct config_fields *top, struct buffer *unknown, ud_error *error) {
    struct rope_defaults rope = {.theta = family->rope_theta,
                                 .scaling = family->rope_scaling,
                                 .max_positions = config->context_length,
                                 .multimodal = config->vision.kind == VISION_QWEN3_VL};
    if (!read_heads(config, family->reads, top, &rope.size, error) ||
        !read_biases(config, family->reads, top, error) || !read_windows(config, family, top, error))
        return false;
    bool latent = config->latent.kv_rank > 0;
    rope.interleaved = latent;
    if (!rope_config_read(&config->rope, top, &rope, unknown, error)) return false;
    config->attention_scale = (float)((latent ? config->rope.latent_gain : 1) / sqrt(config->head_size));
    return true;
}
