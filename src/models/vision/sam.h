/* SAM's image encoder, with the convolutions by which DeepSeek-OCR makes a token of each 4 x 4 patches.
 * Patches are in the order of the view's rows. */
#pragma once

#include "models/vision/tower.h"

enum { NECK_STAGES = 4, MAX_OCR_TOKENS = 400 };

/* A convolution, and the norm that may follow it. */
struct neck_stage {
    struct device_matrix *matrix;
    struct norm_weights norm;
    struct device_buffer *tap, *joined, *out, *normed; /* of a chunk */
    struct device_buffer *all; /* a row of zeros for the border, and then every output */
};

/* It starts the struct of the encoder that it is part of. */
struct sam {
    struct encoder base;
    struct device_matrix *patch_embedding;
    const float *positions;
    const float *offsets[MAX_TOWER_LAYERS][2]; /* for y and x */
    struct tower tower;
    struct neck_stage neck[NECK_STAGES];
    struct device_buffer *patches, *sized_offsets;
};

void sam_wire(struct sam *sam);
void sam_list_phases(const struct vision_config *config, const struct view *view, struct program *program);

/* After those phases, a row for each token. */
static inline struct device_buffer *sam_tokens(const struct sam *sam) {
    return sam->neck[NECK_STAGES - 1].out;
}
