#include "layers/mlp.h"

#include <stdio.h>

const struct mlp_names usual_mlp_names = {"gate_proj", "up_proj", "down_proj"};

void mlp_wire_product(struct loader *loader, const struct mlp_spec *spec, struct matrix_role role,
                      struct device_matrix **target) {
    const bool gated = role.activation.kind != ACTIVATION_NONE;
    char first[128], second[128];
    snprintf(first, sizeof first, "%s.%s", spec->module, gated ? spec->names->gate : spec->names->down);
    snprintf(second, sizeof second, "%s.%s", spec->module, spec->names->up);
    const struct linear_spec gate_up = {
        {{first, spec->inner_size}, {second, spec->inner_size}}, spec->hidden_size, spec->biased, role};
    const struct linear_spec down = {{{first, spec->hidden_size}}, spec->inner_size, spec->biased, role};
    loader_add_linear(loader, gated ? &gate_up : &down, target);
}

void mlp_wire(struct mlp_layer *layer, struct loader *loader, const struct mlp_spec *spec,
              struct activation activation) {
    mlp_wire_product(loader, spec, (struct matrix_role){.activation = activation}, &layer->gate_up);
    mlp_wire_product(loader, spec, (struct matrix_role){0}, &layer->down);
}

void mlp_forward(const struct mlp_layer *layer, struct pass *pass, struct device_buffer *gated,
                 struct device_buffer *out) {
    const struct mlp_op op = {NULL, pass->normed, layer->gate_up, layer->down, gated, out};
    device_mlp(pass->device, pass->rows, &op);
}
