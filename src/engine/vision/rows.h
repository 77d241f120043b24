/* What pictures add to a step's input: their rows' features, and the positions of M-RoPE. */
#pragma once

#include "engine/generation.h"
#include "models/model.h"

struct picture_rows {
    const struct model_config *config; /* NULL for a model without vision */
    int32_t *positions, *grid_positions;
    const float **features;
};

bool picture_rows_reserve(struct picture_rows *rows, const struct model_config *config, int max_rows,
                          struct arena *arena, ud_error *error);

/* Call for each sequence in turn, once its rows are in the input. */
void picture_rows_add(const struct picture_rows *rows, const ud_generation *generation,
                      struct model_input *input);
