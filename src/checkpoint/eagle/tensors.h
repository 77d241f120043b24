/* What the tensors of a head tell, given the result of eagle_rename. A dummy has none, and tells nothing. */
#pragma once

#include "checkpoint/eagle.h"

#define FIRST_LAYER "model.layers.0."

/* The length along an axis, or 0 if the tensor is absent or packed. */
int head_length(const struct checkpoint *head, const char *name, size_t axis);
int head_count_layers(const struct checkpoint *head);

/* Marks the tensors that serve only training as used. */
void head_pass_over_inert(struct checkpoint *head);

/* Reads d2t, which has `logit_count` entries if it is there. */
bool head_read_token_map(struct eagle_config *eagle, struct checkpoint *head, int vocab_size,
                         ud_error *error);
