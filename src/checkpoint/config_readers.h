/* The parts of config.json that have a file of their own. Each needs the sizes read and `layers` allocated.
 */
#pragma once

#include "checkpoint/config_classes.h"

/* Far above any real model, and low enough that a sum of a few widths fits an int. */
enum { MAX_WIDTH = 1 << 20, MAX_LAYERS = 1 << 12, MAX_HEAD_SIZE = 1 << 12 };

/* Heads, biases, windows, RoPE and the scale. Unknown keys of RoPE's scaling are added to `unknown`. */
bool config_read_attention(struct model_config *config, const struct config_class *family,
                           struct config_fields *top, struct buffer *unknown, ud_error *error);

/* The experts, their routing, and which layers have them. */
bool config_read_experts(struct model_config *config, const struct config_class *family,
                         struct config_fields *top, ud_error *error);

/* Each layer's activations. The experts must have been read. */
bool config_read_activations(struct model_config *config, const struct config_class *family,
                             struct config_fields *top, ud_error *error);
