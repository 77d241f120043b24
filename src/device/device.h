/* The boundary between models and hardware: a table of coarse operations on opaque device memory.
 *
 * Memory is made at load, belongs to the device and lasts until it closes; a matrix may also be used by
 * another device that was opened with the same options. Operations allocate nothing and return nothing: they
 * are queued in order, and read_rows awaits them and reports what went wrong. Host arguments need to live
 * only for the call, and a batch until its step has been awaited.
 *
 * Every operation takes every shape, and a row's result never depends on the rows beside it. */
#pragma once

#include "base/log.h"
#include "base/thread_pool.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/experts_config.h"
#include "device/batch.h"

struct device_buffer; /* activations: rows of one width, in the device's own type */
struct device_vector; /* a norm's weights, or attention sinks */
struct device_matrix; /* a linear map, packed as the device likes it */
struct device_kv;     /* the paged cache of all layers, in the device's own layout */

struct device_routes; /* each row's experts and their weights, and where permute put its copies */
struct device_groups; /* how many consecutive rows belong to each expert */

enum group_list_kind { GROUP_LIST_CUMULATIVE, GROUP_LIST_COUNTS };

enum { MAX_MATRIX_PARTS = 3 };

/* The parts' rows are stacked into one matrix. With an activation there are two parts of one size, gate and
 * up, and the map's output is activation(gate, up). */
struct matrix_source {
    const struct tensor *weights[MAX_MATRIX_PARTS]; /* NULL after the last */
    const struct tensor *biases[MAX_MATRIX_PARTS];  /* each may be NULL */
    enum dtype dtype;                               /* to keep the weights in */
    struct activation activation;
    int group, group_count; /* which of a stack of matrices of one shape this is: experts, or heads */
};

struct head_shape {
    int heads, kv_heads; /* the second divides the first */
    int key_size, value_size;
    bool value_in_key; /* a value is the start of its key, and is stored once */
};

struct kv_layout {
    int layers;
    struct head_shape shape;
    enum dtype dtype;
    int page_size;
};

/* Where keys and values are kept: a layer of the cache or, with no cache, a row each in two buffers. */
struct kv_place {
    struct device_kv *cache;
    int layer;
    struct device_buffer *keys, *values;
};

/* residual += delta * delta_scale; out = residual / rms(residual) * weight * gain */
struct add_norm_op {
    struct device_buffer *residual;
    const struct device_buffer *delta; /* NULL adds nothing */
    float delta_scale;
    const struct device_vector *weight;
    float epsilon, gain;
    struct device_buffer *out;
};

/* Splits rows of q, k and v, normalizes and rotates each head of q and k, and stores k and v. */
struct split_qkv_op {
    struct head_shape shape;
    const struct device_buffer *qkv;
    const struct device_vector *query_norm, *key_norm; /* [key_size], or NULL */
    float epsilon;
    const struct device_buffer *angles; /* per row, rotary_size / 2 cosines and then as many sines */
    int rotary_size;                    /* even, and at most key_size */
    bool interleaved;
    struct device_buffer *queries;
    struct kv_place kv;
};

/* The same step of latent attention. Its one key is the normalized latent, which is also the value, and then
 * key_size - value_size rotary values. */
struct split_latent_op {
    struct head_shape shape;
    const struct device_buffer *heads;      /* each head's query, which ends with its rotary values */
    const struct device_buffer *compressed; /* the key, before its norm and rotation */
    const struct device_vector *norm;
    float epsilon;
    const struct device_buffer *angles;
    bool interleaved;
    struct device_buffer *queries; /* only each head's rotary values are written */
    struct kv_place kv;            /* in a cache */
};

struct attention_op {
    struct head_shape shape;
    const struct device_buffer *queries;
    struct kv_place kv;
    float scale;
    int window;                        /* a row sees this many indices, ending with its own; 0 is all */
    bool bidirectional;                /* a row also sees the later rows of its sequence */
    const struct device_vector *sinks; /* per head, a logit that takes weight and has no value; or NULL */

    /* For a sequence laid out as a grid, or NULL. For each head, a row holds a term for each grid row and
     * then one for each grid column; a key's two terms are added to its logit. */
    const struct device_buffer *relative_bias;
    int grid_height, grid_width;

    struct device_buffer *out;
};

/* out = each of a row's experts' rows times its weight, added in that order, + shared * sigmoid(shared_gate)
 */
struct combine_op {
    const struct device_buffer *expert_rows;
    const struct device_routes *routes;
    const struct device_buffer *shared, *shared_gate; /* each may be NULL */
    struct device_buffer *out;
};

/* What the hardware can do at best, as measured. */
struct device_limits {
    double bytes_per_second; /* of reading memory */
    double flops;            /* of the instructions that multiply weights of one type */
};

struct device {
    const struct device_ops *ops;
    const char *name;
    char details[96];    /* for people */
    size_t free_memory;  /* when it was opened */
    int page_multiple;   /* page sizes must be multiples of this */
    int step_rows;       /* a step that is large enough to be efficient and short enough to share */
    enum dtype kv_dtype; /* the 16-bit type that it reads fastest */
};

struct device_options {
    const char *name;      /* NULL detects */
    const char *cpu_level; /* NULL takes the best */
    struct thread_pool *pool;
};

struct device_ops {
    void (*close)(struct device *device);
    bool (*measure_limits)(struct device *device, enum dtype weights, struct device_limits *limits,
                           ud_error *error);

    /* Loading. A matrix is made with its first group, and the others follow in order. `reserve` comes once,
     * after all the buffers and before any operation, with the bounds of every later batch; with no heads
     * there is no attention. */
    struct device_vector *(*load_vector)(struct device *device, const struct tensor *tensor, ud_error *error);
    bool (*load_matrix)(struct device *device, const struct matrix_source *source,
                        struct device_matrix **matrix, ud_error *error);
    struct device_buffer *(*new_buffer)(struct device *device, int rows, int width, ud_error *error);
    struct device_routes *(*new_routes)(struct device *device, int pairs, ud_error *error);
    struct device_groups *(*new_groups)(struct device *device, int count, ud_error *error);
    size_t (*page_bytes)(const struct device *device, const struct kv_layout *layout);
    struct device_kv *(*new_kv)(struct device *device, const struct kv_layout *layout, int pages,
                                ud_error *error);
    bool (*reserve)(struct device *device, int max_rows, struct head_shape widest, ud_error *error);

    /* Transfers of a buffer's first rows, which are dense floats on the host. */
    void (*write_rows)(struct device *device, struct device_buffer *buffer, int rows, const float *values);
    bool (*read_rows)(struct device *device, const struct device_buffer *buffer, int rows, float *values,
                      ud_error *error);

    /* Routes and groups that were decided on the host. An expert of -1 is none. */
    void (*write_routes)(struct device *device, struct device_routes *routes, int rows, int top_k,
                         const int32_t *experts, const float *weights);
    void (*write_groups)(struct device *device, struct device_groups *groups, const int64_t *list,
                         enum group_list_kind kind);

    /* out[i] = scale * row tokens[i] of the matrix */
    void (*embed)(struct device *device, const struct batch *batch, const struct device_matrix *table,
                  float scale, struct device_buffer *out);
    /* out[i] = in[chosen[i]], where the two buffers differ */
    void (*gather_rows)(struct device *device, const struct device_buffer *in, const int32_t *chosen,
                        int rows, struct device_buffer *out);
    void (*add_norm)(struct device *device, int rows, const struct add_norm_op *op);
    /* A matrix of several groups cuts both rows into as many equal parts, and maps the start of each part of
     * the input to the start of that part of the output. */
    void (*linear)(struct device *device, int rows, const struct device_buffer *in,
                   const struct device_matrix *matrix, struct device_buffer *out);
    void (*split_qkv)(struct device *device, const struct batch *batch, const struct split_qkv_op *op);
    void (*split_latent)(struct device *device, const struct batch *batch, const struct split_latent_op *op);
    void (*attention)(struct device *device, const struct batch *batch, const struct attention_op *op);
    /* Copies `count` consecutive slots, in every layer. Neither run crosses a page's end. */
    void (*copy_kv)(struct device *device, struct device_kv *kv, int from_slot, int to_slot, int count);

    /* Experts. `selection_bias` may be NULL. */
    void (*route)(struct device *device, int rows, const struct device_buffer *logits,
                  const struct routing *routing, const struct device_vector *selection_bias,
                  struct device_routes *routes);
    /* Copies each row once for each of its experts, sorted by expert and then by row. */
    void (*permute)(struct device *device, int rows, const struct device_buffer *in,
                    struct device_routes *routes, struct device_buffer *out, struct device_groups *groups);
    /* Each group's rows times that group of the matrix. A group may be empty. */
    void (*grouped_linear)(struct device *device, const struct device_groups *groups,
                           const struct device_buffer *in, const struct device_matrix *matrix,
                           struct device_buffer *out);
    void (*combine)(struct device *device, int rows, const struct combine_op *op);
};

struct device *device_open(const struct device_options *options, ud_error *error);
void device_close(struct device *device);
