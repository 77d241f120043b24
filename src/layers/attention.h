/* Self-attention with grouped heads and RoPE. */
#pragma once

#include "layers/loader.h"
#include "layers/pass.h"

struct attention_layer {
    int index;
    struct device_matrix *qkv, *output;
    struct device_vector *query_norm, *key_norm, *sinks;
};

void attention_wire(struct attention_layer *layer, struct loader *loader, const struct model_config *config,
                    int index, int input_width);

/* in -> attended, writing the layer's KV cache */
void attention_attend(const struct attention_layer *layer, struct pass *pass, const struct device_buffer *in);

/* attended -> delta */
void attention_project(const struct attention_layer *layer, struct pass *pass);
