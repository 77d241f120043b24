/* A vision model's tensors as two checkpoints, so that its decoder loads as any other does. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/vision_config.h"

/* The decoder's tensors under their usual names. It takes over `whole`, which may be NULL, and is that itself
 * for a model without vision. */
struct checkpoint *checkpoint_decoder_part(struct checkpoint *whole, const struct vision_config *vision,
                                           ud_error *error);

/* The encoder's tensors, as they are named. It belongs to `decoder`, which the function above made. */
struct checkpoint *checkpoint_encoder_part(struct checkpoint *decoder);

enum { MAX_STORED_NAME = 288 };

/* The name under which a tensor of either part is stored. */
void vision_stored_name(enum vision_kind kind, const char *name, char stored[MAX_STORED_NAME]);

bool vision_is_encoder_tensor(enum vision_kind kind, const char *name);
