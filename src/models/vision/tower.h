/* A stack of pre-norm transformer blocks over patches: Qwen's, SAM's or CLIP's.
 *
 * A block takes two phases, since attention needs every patch's key. The first makes each chunk's queries,
 * keys and values; the second attends, and does the rest. */
#pragma once

#include "models/vision/internal.h"

struct tower_style {
    const char *blocks; /* the prefix, before a block's number */
    const char *first_norm, *qkv, *output, *second_norm, *up, *down;
    float epsilon;
    enum gelu_kind gelu;
};

struct tower_block {
    struct norm_weights first_norm, second_norm;
    struct device_matrix *qkv, *output, *up, *down;
};

struct tower {
    const struct tower_config *config;
    struct tower_style style;
    struct tower_block blocks[MAX_TOWER_LAYERS];
    struct device_buffer *stream, *all_qkv;                           /* of every patch */
    struct device_buffer *residual, *normed, *qkv, *attended, *inner; /* of a chunk */
};

static inline int tower_head_size(const struct tower_config *config) {
    return config->width / config->heads;
}

void tower_wire(struct tower *tower, struct encoder *encoder, const struct tower_config *config,
                struct tower_style style, int max_rows);

/* Notes that the tower will use this form of an operation on heads. */
void tower_wire_case(const struct tower *tower, struct encoder *encoder, enum vision_form form);

/* For each row, of a block's two phases. */
double tower_project_flops(const struct tower_config *config);
double tower_mix_flops(const struct tower_config *config, int keys);

/* stream = residual + normed */
void tower_store(const struct tower *tower, const struct chunk *chunk);

/* The first phase. `angles` may be NULL. */
void tower_project(const struct tower *tower, const struct chunk *chunk, const struct device_buffer *angles);

/* The second phase's attention, of the chunk's queries over all the patches, into `attended`. */
struct patch_attention_op tower_attention(const struct tower *tower, const struct chunk *chunk);

/* The rest of it, from what was attended, which is in one of the chunk's buffers other than `normed`. */
void tower_finish(const struct tower *tower, const struct chunk *chunk, const struct device_buffer *attended);

/* Both. */
void tower_mix(const struct tower *tower, const struct chunk *chunk);
