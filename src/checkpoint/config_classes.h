/* The architectures, each with its defaults and the keys that it reads. docs/models.md lists the same. */
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/config_fields.h"

/* Keys that only some classes read. For the others they are inert or refused. */
enum optional_keys {
    READS_ATTENTION_BIAS = 1,
    READS_QKV_BIAS = 2,
    READS_MLP_BIAS = 4,
    READS_WINDOW = 8,         /* sliding_window, layer_types */
    READS_WINDOW_SWITCH = 16, /* use_sliding_window */
    READS_WINDOW_LAYERS = 32, /* max_window_layers */
    READS_MULTIPLIERS = 64,   /* Granite's four */
    READS_LATENT = 128,       /* use_mla and the sizes of latent attention */
};

/* Whose keys say which layers have experts, and how wide they are. */
enum experts_layout { EXPERTS_NONE, EXPERTS_EVERYWHERE, EXPERTS_QWEN, EXPERTS_DEEPSEEK };

/* One of transformers' config classes, with its defaults. */
struct config_class {
    /* A zero kv_head_count or head_size is derived, and context_length is max_position_embeddings. */
    struct model_config defaults;
    unsigned reads;

    int window, max_window_layers;
    bool windows_alternate;   /* even layers below max_window_layers slide, rather than all from it on */
    double rope_theta;        /* 0 is 10,000 */
    const char *rope_scaling; /* as JSON, or NULL */

    enum experts_layout experts;
    int first_sparse_layer, shared_experts; /* for EXPERTS_DEEPSEEK */
    bool silu_means_oai;                    /* in the file's hidden_act, though not in an override */
};

/* Spellings of one setting, up to a NULL. */
extern const char *const expert_count_keys[], *const top_k_keys[], *const spare_layer_keys[];

/* The first supported entry of "architectures" or, without that key, the one that "model_type" names. */
const struct config_class *config_find_class(struct config_fields *top, ud_error *error);
