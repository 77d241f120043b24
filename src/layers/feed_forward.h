/* A block's second half: a norm, then one MLP or a mixture of experts, as the config has it for that layer.
 */
#pragma once

#include "layers/moe/moe.h"

struct feed_forward_layer {
    struct norm_weights norm;
    bool sparse;
    struct mlp_layer mlp;
    struct moe_layer moe;
};

void feed_forward_wire(struct feed_forward_layer *layer, struct loader *loader,
                       const struct model_config *config, int index);

/* Adds delta to the stream, and leaves the next delta. */
void feed_forward(const struct feed_forward_layer *layer, struct pass *pass);
