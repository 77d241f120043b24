/* What image encoders ask of a device, beyond linear, gather_rows, copy_columns and the transfers.
 *
 * An encoder works through a picture's patches a chunk of rows at a time, and keeps only the stream and each
 * patch's query, key and value in buffers as tall as the picture. `reserve` is told the rows of a chunk, and
 * no heads; there is no batch and no begin_step. Only place_rows writes a tall buffer, and only gather_rows
 * and attend_patches read one. */
#pragma once

#include "checkpoint/vision_config.h"
#include "device/device.h"

enum { MAX_GRID_SIDE = 128 };

enum gelu_kind {
    GELU_ERF,   /* x * (1 + erf(x / sqrt 2)) / 2 */
    GELU_TANH,  /* its approximation, as in ACTIVATION_GEGLU */
    GELU_QUICK, /* x * sigmoid(1.702 * x) */
    GELU_KIND_COUNT,
};

/* residual += delta; out = (residual - mean) / sqrt(variance + epsilon) * weight + bias */
struct layer_norm_op {
    struct device_buffer *residual;
    const struct device_buffer *delta; /* NULL adds nothing; it may be `out` */
    const struct device_vector *weight, *bias;
    float epsilon;
    struct device_buffer *out; /* not `residual` */
};

/* Every query sees every key of its sequence: softmax(q . k / sqrt(head_size) + bias) . v */
struct patch_attention_op {
    int heads, head_size; /* at most MAX_PATCH_HEAD_SIZE */
    const struct device_buffer
        *qkv;                     /* a row has all the heads' queries, then their keys, then their values */
    int sequences, length;        /* they follow each other from row 0 */
    int first_query, query_count; /* the rows of a sequence that are asked for: all, if there are several */

    /* NULL for no bias. Otherwise a sequence is a square grid of side n, row by row, of which whole rows are
     * asked for. `offsets` has rows of head_size: 2n - 1 for y, and then as many for x. With q unscaled,
     *
     *     bias = q . offsets[y_q - y_k + n - 1] + q . offsets[2n - 1 + x_q - x_k + n - 1] */
    const struct device_buffer *offsets;
    int grid_side;

    struct device_buffer *out; /* sequences * query_count rows, from row 0 */
};

struct vision_ops {
    void (*layer_norm)(struct device *device, int rows, const struct layer_norm_op *op);
    /* In place. */
    void (*gelu)(struct device *device, int rows, enum gelu_kind kind, struct device_buffer *buffer);
    /* RoPE in place, on the whole of each query and key in rows as above, pairing the two halves of a head.
     * A row of `angles`, a precise buffer, has a cosine for each pair and then as many sines. */
    void (*rotate_patches)(struct device *device, int rows, int heads, const struct device_buffer *angles,
                           struct device_buffer *qkv);
    /* out[first + i] = in[i], between two buffers of one width. The other rows of `out` stay. */
    void (*place_rows)(struct device *device, int rows, const struct device_buffer *in,
                       struct device_buffer *out, int first);
    void (*attend_patches)(struct device *device, const struct patch_attention_op *op);

    /* Optional, before anything is loaded: until it is cleared, the device serves only an encoder. If it
     * `rounds`, products with 16-bit weights, and attention, may round both their sides to 16 bits. */
    void (*dedicate)(struct device *device, bool rounds);
};
