/* Rows of a step that an image encoder gives. Their features pass through the host, so that a decoder needs
 * nothing new of a device: one transfer for the embeddings, and one for each layer of the deepstack. */
#pragma once

#include "layers/pass.h"

/* Floats for each such row: its embedding, and then what is added after each of the first layers. */
static inline int config_feature_width(const struct model_config *config) {
    return config->vision.kind == VISION_NONE ? 0
                                              : config->hidden_size * (1 + config->vision.deepstack_count);
}

struct given_rows {
    const float *const *features; /* per row of this step, or NULL */
    float *staging;
    ud_error failure; /* of a transfer, until it is reported */
};

/* Takes nothing for a model without vision. given_rows_free is safe either way. */
bool given_rows_reserve(struct given_rows *given, const struct model_config *config, int max_rows,
                        ud_error *error);
void given_rows_free(struct given_rows *given);

/* After `embed`: puts the given rows in the stream. */
void given_rows_embed(struct given_rows *given, struct pass *pass);

/* After a block: adds its output to the stream, and leaves the layer's features to be added next. That takes
 * a norm's weights, and any will do. */
void given_rows_add(struct given_rows *given, struct pass *pass, int layer, const struct norm_weights *norm);

/* For the step's reads. */
bool given_rows_check(struct given_rows *given, ud_error *error);
