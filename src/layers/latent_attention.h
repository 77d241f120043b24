/* DeepSeek's latent attention. The cache holds one compressed vector and one rotary key for each token, which
 * all heads share. Keys and values are never expanded from it. Instead each head's key projection is applied
 * to its query, and its value projection to its output, in prefill as in decode, so that both give the same
 * bits. Ranks share out the heads, and each makes and keeps the compressed vectors whole. */
#pragma once

#include "layers/loader.h"
#include "layers/pass.h"

struct latent_layer {
    int index;
    struct device_matrix *query_down; /* NULL if queries are projected in one step */
    struct norm_weights query_norm;
    struct device_matrix *query, *compress;
    struct device_vector *latent_norm;
    struct device_matrix *absorb_keys, *expand_values; /* a group for each head */
    struct device_matrix *output;
};

void latent_wire(struct latent_layer *layer, struct loader *loader, const struct model_config *config,
                 int index);

/* normed -> attended, writing the layer's KV cache */
void latent_attend(const struct latent_layer *layer, struct pass *pass);

/* attended -> delta */
void latent_project(const struct latent_layer *layer, struct pass *pass);
