/* The gated feed-forward block: a dense layer's, or a shared expert. */
#pragma once

#include "layers/loader.h"
#include "layers/pass.h"

struct mlp_layer {
    struct device_matrix *gate_up, *down;
};

struct mlp_names {
    const char *gate, *up, *down;
};

extern const struct mlp_names usual_mlp_names;

struct mlp_spec {
    const char *module;
    const struct mlp_names *names;
    int hidden_size, inner_size;
    bool biased;
};

void mlp_wire(struct mlp_layer *layer, struct loader *loader, const struct mlp_spec *spec,
              struct activation activation, enum team team);

/* Gate and up if the role has an activation, and otherwise down. */
void mlp_wire_product(struct loader *loader, const struct mlp_spec *spec, struct matrix_role role,
                      struct device_matrix **target);

/* site->in -> gated -> out */
void mlp_forward(const struct mlp_layer *layer, const struct pass *pass, const struct site *site,
                 const struct gated_buffers *gated, struct device_buffer *out);
