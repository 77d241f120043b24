/* config.json and generation_config.json, read into the plain description that models are wired from.
 * A key is applied, listed as inert, or refused by name. */
#pragma once

#include <jansson.h>

#include "base/dtype.h"
#include "base/error.h"
#include "base/log.h"
#include "checkpoint/rope_config.h"

enum { MAX_END_TOKENS = 32 };

/* The model author's sampling settings. What generation_config.json leaves out has its neutral value. */
struct sampling_defaults {
    float temperature, top_p, min_p, repetition_penalty;
    int32_t top_k; /* -1 is off */
};

struct model_config {
    const char *architecture; /* as in "architectures" */
    const char *model_type;
    enum dtype dtype; /* what the weights are said to be */

    int vocab_size, hidden_size, intermediate_size, layer_count;
    int head_count, kv_head_count, head_size;
    int context_length; /* with RoPE scaling taken into account */
    float norm_epsilon;
    bool tied_head;
    bool qkv_bias, output_bias, mlp_bias;
    bool qk_norm;
    int *windows; /* per layer: how many positions a token sees, itself included; 0 is all */
    struct rope_config rope;

    int32_t end_tokens[MAX_END_TOKENS];
    int end_token_count;
    struct sampling_defaults sampling;
};

/* `overrides`, which may be NULL, is --json-model-override-args. model_config_free is safe either way. */
bool model_config_load(struct model_config *config, const char *folder, json_t *overrides,
                       const struct logger *logger, ud_error *error);
void model_config_free(struct model_config *config);
