/* The boundary between models and hardware: a table of coarse operations on opaque device memory.
 *
 * Memory is made at load, belongs to the device and lasts until it is cleared or closed; on the CPU, a matrix
 * with no quantized part may also be used by another device that was opened with the same options. Operations
 * return nothing: they are queued in order, and a read awaits them and reports what went wrong. Host
 * arguments need to live only for the call, and a batch until the last operation that takes it has been
 * queued. Any of them may be given no rows, as on an idle rank. One thread at a time uses a device.
 *
 * On the CPU every operation takes every shape, and a row's result never depends on the rows beside it.
 * Another device fails with UD_ERR_UNSUPPORTED at what it cannot do; fallback.h finds that out at start-up.
 */
#pragma once

#include "base/buffer.h"
#include "base/log.h"
#include "base/thread_pool.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/experts_config.h"
#include "device/batch.h"
#include "device/draw.h"
#include "device/exchange.h"

struct device_buffer; /* activations: rows of one width, in the device's own type */
struct device_vector; /* a norm's weights, or attention sinks */
struct device_matrix; /* a linear map, packed as the device likes it */
struct device_kv;     /* the paged cache of all layers, in the device's own layout */

struct device_routes; /* each row's experts and their weights, and where permute put its copies */
struct device_groups; /* how many consecutive rows belong to each expert */
struct device_picks;  /* the token of each of a step's outputs */
struct device_peers;  /* a group of ranks that it exchanges rows with by its own means */
struct comm_group;

enum group_list_kind { GROUP_LIST_CUMULATIVE, GROUP_LIST_COUNTS };

enum { MAX_MATRIX_PARTS = 3 };

enum matrix_use {
    MATRIX_LINEAR,
    MATRIX_TABLE,   /* embed reads it, and linear may too */
    MATRIX_HEADS,   /* linear takes a group for each head */
    MATRIX_EXPERTS, /* grouped_linear takes it */
};

/* The parts' rows are stacked into one matrix. With an activation there are two parts of one size, gate and
 * up, and the map's output is activation(gate, up).
 *
 * Quantized parts stay so. Each part has a format of its own, the same in every group; column orders and
 * input scales may differ anywhere. Heads are never quantized. */
struct matrix_source {
    const struct tensor *weights[MAX_MATRIX_PARTS]; /* NULL after the last */
    const struct tensor *biases[MAX_MATRIX_PARTS];  /* each may be NULL */
    enum dtype dtype;                               /* to keep the other parts in */
    struct activation activation;
    int group, group_count; /* which of a stack of matrices of one shape this is: experts, or heads */
    enum matrix_use use;
    bool precise; /* it writes a precise buffer, and is kept in float32 */

    /* Only on the CPU, for experts. All are array_tensors that outlive the matrix, which reads them anew in
     * every product. The device can then also use another's matrix of the same shape and formats. */
    bool lent;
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

/* Where keys and values go: a layer of the cache or, in the CPU's split_qkv alone, rows of two buffers. */
struct kv_place {
    struct device_kv *cache;
    int layer;
    struct device_buffer *keys, *values;
};

/* A buffer's columns from `first` on. */
struct column_range {
    struct device_buffer *buffer;
    int first;
};

/* residual += delta * delta_scale; out = (residual / rms(residual) * weight + bias) * gain */
struct add_norm_op {
    struct device_buffer *residual;
    const struct device_buffer *delta; /* NULL adds nothing; it may be `out` */
    float delta_scale;
    const struct device_vector *weight;
    float epsilon, gain;
    struct device_buffer *out;
    const struct device_vector *bias; /* or NULL */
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

/* Causal attention over a cache. An image encoder's is in vision.h. */
struct attention_op {
    struct head_shape shape;
    const struct device_buffer *queries;
    struct kv_place kv; /* in a cache */
    float scale;
    int window;                        /* a row sees this many indices, ending with its own; 0 is all */
    const struct device_vector *sinks; /* per head, a logit that takes weight and has no value; or NULL */
    struct device_buffer *out;
};

/* out = down(gate_up(in)). What `gated` holds afterwards is the device's business, so the activation can
 * write its rows straight in the form that `down` takes. */
struct mlp_op {
    const struct device_groups *groups; /* for experts, which then say how many rows there are; or NULL */
    const struct device_buffer *in;
    const struct device_matrix *gate_up, *down;
    struct device_buffer *gated, *out; /* `out` may be `in` */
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
    double sustained_bytes;  /* the same, but over all the runs and not the best; 0 if it was not measured */
    double flops;            /* of the instructions that multiply weights of one type */
    double int8_operations;  /* a second, of exact products of bytes; 0 if they were not measured */
};

enum { MAX_REPORTED_OPERATORS = 48 };

/* How a device that is built on a library of operators did the work since it was last cleared. */
struct work_report {
    const char *operators[MAX_REPORTED_OPERATORS]; /* each once, the most specialized first; static names */
    int operator_count;
    char detour[256];    /* empty, or what it composed, padded or expanded, and why */
    double matrix_bytes; /* that its matrices take */
};

struct device {
    const struct device_ops *ops;
    const char *name;
    char details[96];   /* for people */
    size_t free_memory; /* when it was opened */
    double pool_share; /* of the memory that the model leaves, what the KV pool takes unless told otherwise */
    int page_multiple; /* page sizes must be multiples of this */
    int max_page_size; /* 0 is none */
    int step_rows;     /* a step that is large enough to be efficient and short enough to share */
    enum dtype kv_dtype;  /* the 16-bit type that it reads fastest */
    double weight_saving; /* the share of its weights' bytes that it does without, by storing them better */
    struct thread_pool *host_pool; /* NULL, or threads that are free to copy its host_rows */
};

struct device_options {
    const char *name;      /* NULL detects */
    const char *cpu_level; /* NULL takes the best */
    struct thread_pool *pool;
    const struct logger *logger;

    /* Of an accelerator. */
    int card;
    int max_graph_rows;       /* decode steps up to this size are recorded and replayed */
    const char *toolkit_home; /* where its libraries are; NULL looks in the usual places */
};

struct device_ops {
    void (*close)(struct device *device);
    /* Awaits, forgets any failure that need not last, and frees all that was loaded or made. */
    void (*clear)(struct device *device);
    bool (*measure_limits)(struct device *device, enum dtype weights, struct device_limits *limits,
                           ud_error *error);

    /* Optional, and before anything is loaded: the type of the model's weights, and whether a flag chose it.
     * A device that computes in 16 bits takes its own type from that, and sets kv_dtype. */
    bool (*set_dtype)(struct device *device, enum dtype dtype, bool chosen, ud_error *error);
    /* Optional; the second, if the first lists operators. An operator that is avoided counts as missing,
     * until that is taken back. */
    void (*report_work)(const struct device *device, struct work_report *report);
    void (*avoid_operator)(struct device *device, const char *name, bool avoid);

    /* Loading. A matrix is made with its first group, and the others follow in order. `reserve` comes once,
     * after all the buffers and before any operation, with the bounds of every later batch; with no heads
     * there is no attention. A precise buffer holds float32 on any device: angles, and router logits. */
    struct device_vector *(*load_vector)(struct device *device, const struct tensor *tensor, ud_error *error);
    bool (*load_matrix)(struct device *device, const struct matrix_source *source,
                        struct device_matrix **matrix, ud_error *error);
    struct device_buffer *(*new_buffer)(struct device *device, int rows, int width, bool precise,
                                        ud_error *error);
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

    /* These await. After a write of -1, a device may give back any expert with a weight of 0. */
    bool (*read_routes)(struct device *device, const struct device_routes *routes, int rows, int32_t *experts,
                        float *weights, ud_error *error);
    bool (*read_groups)(struct device *device, const struct device_groups *groups, int64_t *counts,
                        ud_error *error);

    /* Optional. Comes before each step's first operation. */
    void (*begin_step)(struct device *device, const struct batch *batch);
    /* Optional, both or neither. They enclose operations that are the same for every batch with as many
     * sequences, of one row each; none is a transfer. If the first returns true, it has queued a recording of
     * them, and the caller skips them and the second. If the second returns false, a recording of them
     * failed, and the caller gives them again. */
    bool (*begin_repeat)(struct device *device, const struct batch *batch);
    bool (*end_repeat)(struct device *device);

    /* out[i] = scale * row tokens[i] of the matrix */
    void (*embed)(struct device *device, const struct batch *batch, const struct device_matrix *table,
                  float scale, struct device_buffer *out);
    /* out[i] = in[chosen[i]], where the two buffers differ */
    void (*gather_rows)(struct device *device, const struct device_buffer *in, const int32_t *chosen,
                        int rows, struct device_buffer *out);
    /* Copies `width` columns of each row, between two buffers that differ. */
    void (*copy_columns)(struct device *device, int rows, int width, struct column_range from,
                         struct column_range to);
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
    /* Optional; see device_mlp. */
    void (*mlp)(struct device *device, int rows, const struct mlp_op *op);

    /* Optional; see vision.h. Without it, image encoders run on the CPU. */
    const struct vision_ops *vision;

    /* Optional, all or none: collectives of its own. Without them, link.h moves rows through the host. Every
     * rank of `comm` joins at once, before anything is loaded; that lowers free_memory, and lasts until the
     * device is closed. UD_ERR_UNSUPPORTED, on all ranks alike, leaves the work to the host. */
    struct device_peers *(*join)(struct device *device, struct comm_group *comm, ud_error *error);
    void (*exchange)(struct device *device, struct device_peers *peers, const struct exchange_op *op);
    void (*finish_exchange)(struct device *device, struct device_peers *peers);
    /* Optional, where buffers are floats in the host's memory and nothing is queued: ranks then send from
     * them and receive into them. The stride is in floats. */
    float *(*host_rows)(const struct device_buffer *buffer, size_t *stride);

    /* Optional, all or none: greedy tokens that stay on the device, so that the next step can be queued
     * before this one is awaited. A step picks from each slice of its logits, and then sends them all;
     * reading awaits nothing later, and reports that step's failure. A row that is not finite gives -1. */
    struct device_picks *(*new_picks)(struct device *device, int count, ud_error *error);
    void (*pick_tokens)(struct device *device, int rows, const struct device_buffer *logits,
                        struct device_picks *picks, int first);
    void (*send_picks)(struct device *device, struct device_picks *picks, int count);
    bool (*read_picks)(struct device *device, struct device_picks *picks, int32_t *tokens, ud_error *error);
    /* Optional, with those: as pick_tokens, but each row by its own rule. */
    void (*draw_tokens)(struct device *device, int rows, const struct device_buffer *logits,
                        const struct draw_rule *rules, struct device_picks *picks, int first);
};

struct device *device_open(const struct device_options *options, ud_error *error);
void device_close(struct device *device);

/* Appends, for people, what each accelerator's back end finds on this machine. */
void device_describe_all(const struct device_options *options, struct buffer *text);

/* The device's own fused form, or else its two products. */
void device_mlp(struct device *device, int rows, const struct mlp_op *op);
