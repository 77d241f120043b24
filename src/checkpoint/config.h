/* config.json and generation_config.json, read into the plain description that models are wired from.
 * A key is applied, listed as inert, or refused by name. */
#pragma once

#include <jansson.h>

#include "base/dtype.h"
#include "base/error.h"
#include "base/log.h"
#include "checkpoint/experts_config.h"
#include "checkpoint/rope_config.h"
#include "checkpoint/vision_config.h"

enum { MAX_END_TOKENS = 32 };

/* The model author's sampling settings. What generation_config.json leaves out has its neutral value. */
struct sampling_defaults {
    float temperature, top_p, min_p, repetition_penalty;
    int32_t top_k; /* -1 is off */
};

struct layer_config {
    int window;                   /* how many positions a token sees, itself included; 0 is all */
    bool sparse;                  /* it has experts instead of one MLP */
    struct activation activation; /* of the MLP or the routed experts */
    struct activation shared_activation;
};

/* Latent attention. A head's query and key are head_size values, of which the last rope.rotary_size rotate.
 */
struct latent_config {
    int kv_rank;    /* 0 for ordinary attention */
    int query_rank; /* 0 if queries are projected in one step */
    int value_size;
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
    bool sinks;
    float attention_scale;                              /* of q . k */
    float embedding_scale, residual_scale, logit_scale; /* factors, the second on what each block adds */
    struct layer_config *layers;
    int spare_layers; /* stored after the last, for drafting; their tensors are inert */
    struct rope_config rope;
    struct latent_config latent;
    struct experts_config experts;
    struct vision_config vision;

    int32_t end_tokens[MAX_END_TOKENS];
    int end_token_count;
    struct sampling_defaults sampling;
};

/* `overrides`, which may be NULL, is --json-model-override-args. model_config_free is safe either way. */
bool model_config_load(struct model_config *config, const char *folder, json_t *overrides,
                       const struct logger *logger, ud_error *error);

/* The same from the two files' objects, which messages call `source`. It changes `model`. */
bool model_config_read(struct model_config *config, json_t *model, json_t *generation, const char *source,
                       json_t *overrides, const struct logger *logger, ud_error *error);
void model_config_free(struct model_config *config);
