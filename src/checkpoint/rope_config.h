/* Rotary position embedding. Every kind of scaling comes down to a list of frequencies and one factor. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

struct config_fields;
struct json_t;

struct rope_config {
    int rotary_size;    /* leading values of each head that rotate; even */
    bool interleaved;   /* pair value 2i with 2i + 1, rather than i with i + rotary_size / 2 */
    float *frequencies; /* [rotary_size / 2] radians per position, rounded as transformers rounds them */
    float scale;        /* multiplies both cosine and sine */
    double stretch;     /* multiplies the context length that config.json states */
    double latent_gain; /* YaRN's factor on the scale of latent attention */
    int grid_pairs[2];  /* M-RoPE: how many pairs turn with a picture's row, and with its column */
};

/* Interleaved M-RoPE: 1 if the pair turns with a picture's row, 2 with its column, and otherwise 0. */
static inline int rope_axis(const struct rope_config *rope, int pair) {
    return pair % 3 && pair / 3 < rope->grid_pairs[pair % 3 - 1] ? pair % 3 : 0;
}

/* What the rest of the config and its class decide. */
struct rope_defaults {
    int size; /* of a head, or of the part that latent attention rotates */
    int max_positions;
    double theta;        /* 0 is 10,000 */
    const char *scaling; /* as JSON, for a file that has none; may be NULL */
    bool interleaved;
    bool multimodal;
};

/* Moves rope_theta and partial_rotary_factor from rope_parameters and rope_scaling to the top of a config,
 * so that an override of the scaling keeps them, and an override of them takes effect. */
bool rope_config_hoist(struct json_t *root, ud_error *error);

/* Reads RoPE's keys from the top of a hoisted config. Unknown keys of the scaling are added to the list in
 * `unknown`. The caller frees `frequencies`. */
bool rope_config_read(struct rope_config *rope, struct config_fields *top,
                      const struct rope_defaults *defaults, struct buffer *unknown, ud_error *error);
