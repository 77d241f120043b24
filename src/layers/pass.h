/* What the layers of one forward pass work on. The buffers are shared by all layers. */
#pragma once

#include "checkpoint/config.h"
#include "device/device.h"

struct pass {
    struct device *device;
    const struct model_config *config;
    struct device_kv *cache;

    struct device_buffer *residual; /* the stream that every block adds to */
    struct device_buffer *normed;   /* a block's input */
    struct device_buffer *delta;    /* a block's output, not yet added */
    struct device_buffer *angles, *qkv, *queries, *attended, *gated;
    float *host_angles;

    const struct batch *batch;
    int rows; /* that are still being computed */
};

struct head_shape config_head_shape(const struct model_config *config);

/* Bytes of activations for each row of the largest step. */
size_t pass_row_bytes(const struct model_config *config);

/* Makes the buffers, once `device` and `config` are set. pass_free is safe either way. */
bool pass_reserve(struct pass *pass, int max_rows, ud_error *error);
void pass_free(struct pass *pass);

/* Embeds the batch's tokens and computes its rows' rotations. */
void pass_begin(struct pass *pass, const struct batch *batch, const int32_t *positions,
                const struct device_matrix *embedding);

/* Adds the last block's output, if any, to the stream, and normalizes that into the next block's input. */
void pass_add_norm(struct pass *pass, bool add, const struct device_vector *weight);

/* Between attention and its output projection: goes on with these rows alone. */
void pass_keep_rows(struct pass *pass, const int32_t *rows, int count);
