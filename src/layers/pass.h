/* What the layers of one forward pass work on. The buffers are shared by all layers, and are NULL where the
 * model has no use for them. */
#pragma once

#include "checkpoint/config.h"
#include "layers/loader.h"
#include "layers/moe/dispatcher.h"

struct pass {
    struct device *device;
    const struct model_config *config;
    struct device_kv *cache;

    struct device_buffer *residual; /* the stream that every block adds to */
    /* A half-block's input, and its output that is yet to be added. They are one buffer, which lets a device
     * add and normalize in place. */
    struct device_buffer *normed, *delta;
    struct device_buffer *angles, *qkv, *queries, *attended, *gated;
    struct device_buffer *spare_residual, *spare_attended;
    struct device_buffer *query_low, *query_normed, *query_heads, *head_values; /* of latent attention */
    struct device_buffer *router_logits, *shared_gated, *shared, *shared_gate;  /* of experts */
    struct dispatcher dispatcher;
    float *host_angles;

    const struct batch *batch;
    int rows;         /* that are still being computed */
    bool has_delta;   /* false until the first block has run */
    bool only_caches; /* the layer is to write its KV, and nothing will read what it attends */
};

struct buffer_plan {
    struct device_buffer **buffer;
    int width; /* 0 if it is not needed */
};

struct head_shape config_head_shape(const struct model_config *config);

/* Without the activation, which is each layer's own. */
struct expert_shape config_expert_shape(const struct model_config *config);

/* Bytes of activations for each row of the largest step. */
size_t pass_row_bytes(const struct model_config *config);

/* Makes the buffers, once `device` and `config` are set. pass_free is safe either way. */
bool pass_reserve(struct pass *pass, int max_rows, ud_error *error);
void pass_free(struct pass *pass);

/* For a layer's buffers of its own. */
bool pass_make_buffers(const struct pass *pass, const struct buffer_plan *plans, int count, int max_rows,
                       ud_error *error);

/* Gives the device the batch, and its rows' rotations. `grid_positions` may be NULL; see model.h. */
void pass_begin(struct pass *pass, const struct batch *batch, const int32_t *positions,
                const int32_t *grid_positions);

/* Adds delta to the stream, and normalizes that, times `gain`, into `normed`. */
void pass_add_norm(struct pass *pass, const struct norm_weights *norm, float gain);

/* Normalizes other rows than the stream's, into a buffer that differs. */
void pass_norm(struct pass *pass, struct device_buffer *in, const struct norm_weights *norm,
               struct device_buffer *out);

/* queries -> attended, over a layer's cache. `sinks` may be NULL. */
void pass_attend(struct pass *pass, int layer, const struct device_vector *sinks);

/* Between attention and its output projection: goes on with these rows alone. */
void pass_keep_rows(struct pass *pass, const int32_t *rows, int count);
