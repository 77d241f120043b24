/* What must hold of a model's parts, whatever files they were read from. Each returns whether the part was
 * accepted. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"
#include "fuzz/fuzz.h"
#include "text/tokenizer.h"

void check_config(const struct model_config *config);

/* Made-up weights fit any config, and planning takes time for each tensor. */
static inline bool is_small(const struct model_config *config) {
    return config->layer_count * (config->experts.routing.experts + 1) <= 512;
}

/* Plans the model, and reads from each tensor that it takes. Closes the checkpoint, and passes on a NULL. */
bool check_model(const struct model_config *config, struct checkpoint *checkpoint, ud_error *error);

/* The same for the weights in the scratch folder. The input's config.json describes them, if it has one: as
 * an EAGLE head's, if it also has a target.json. */
bool check_weights(const struct input *input, ud_error *error);

bool check_tokenizer(const struct tokenizer *tokenizer, ud_text text, ud_error *error);
