#include "layers/mlp.h"

void mlp_wire(struct mlp_layer *layer, struct loader *loader, const struct model_config *config) {
    const struct linear_spec gate_up = {
        .parts = {{"mlp.gate_proj", config->intermediate_size}, {"mlp.up_proj", config->intermediate_size}},
        .columns = config->hidden_size,
        .biased = config->mlp_bias,
        .activation = ACTIVATION_SWIGLU,
    };
    const struct linear_spec down = {
        .parts = {{"mlp.down_proj", config->hidden_size}},
        .columns = config->intermediate_size,
        .biased = config->mlp_bias,
    };
    loader_add_linear(loader, &gate_up, &layer->gate_up);
    loader_add_linear(loader, &down, &layer->down);
}

void mlp_forward(const struct mlp_layer *layer, struct pass *pass) {
    pass->device->ops->linear(pass->device, pass->rows, pass->normed, layer->gate_up, pass->gated);
    pass->device->ops->linear(pass->device, pass->rows, pass->gated, layer->down, pass->delta);
}
