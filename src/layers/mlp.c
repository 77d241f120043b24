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
              struct activation activation, enum team team) {
    mlp_wire_product(loader, spec, (struct matrix_role){.activation = activation, .team = team},
                     &layer->gate_up);
    mlp_wire_product(loader, spec, (struct matrix_role){.team = team}, &layer->down);
}

void mlp_forward(const struct mlp_layer *layer, const struct pass *pass, const struct site *site,
                 const struct gated_buffers *gated, struct device_buffer *out) {
    const struct mlp_op op = {NULL, site->in, layer->gate_up, layer->down, gated->own, out};
    mesh_mlp(&pass->mesh, site->rows, &op,
             (struct spread){site->spread.edges, site->spread.ranks, gated->cut}, gated->whole);
}
