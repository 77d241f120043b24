/* A mixture of experts: route, dispatch, run, combine, with shared experts beside them. */
#pragma once

#include "layers/mlp.h"

struct moe_layer {
    struct device_matrix *router;
    struct device_vector *selection_bias, *unused_bias;
    struct expert_weights experts;
    struct mlp_layer shared;
    struct device_matrix *shared_gate;
};

void moe_wire(struct moe_layer *layer, struct loader *loader, const struct model_config *config, int index);

/* site->in -> site->out */
void moe_forward(const struct moe_layer *layer, struct pass *pass, const struct site *site);
