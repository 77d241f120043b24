/* What Updraft knows of config.json beyond how to read it: the architectures, and the keys that it sets
 * aside. docs/models.md lists the same. */
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/config_fields.h"

/* Keys that only some classes read. For the others they are inert, as in transformers. */
enum optional_keys {
    READS_ATTENTION_BIAS = 1,
    READS_MLP_BIAS = 2,
    READS_WINDOW = 4,        /* sliding_window, layer_types */
    READS_WINDOW_SWITCH = 8, /* use_sliding_window, max_window_layers */
};

struct architecture {
    /* The defaults of transformers' config class. A zero kv_head_count or head_size is derived, and
     * context_length is max_position_embeddings. */
    struct model_config defaults;
    unsigned reads;
    int window, first_window_layer;
};

/* The first supported entry of "architectures" or, without that key, the one that "model_type" names. */
const struct architecture *config_find_architecture(struct config_fields *top, ud_error *error);

/* Fails on a key for mathematics that Updraft does not have, and marks the inert keys as read. */
bool config_screen_keys(struct config_fields *top, ud_error *error);
