/* The gated feed-forward block. */
#pragma once

#include "layers/loader.h"
#include "layers/pass.h"

struct mlp_layer {
    struct device_matrix *gate_up, *down;
};

void mlp_wire(struct mlp_layer *layer, struct loader *loader, const struct model_config *config);

/* normed -> delta */
void mlp_forward(const struct mlp_layer *layer, struct pass *pass);
