/* The CPU device's state, and the operations that fill its table. */
#pragma once

#include "base/arena.h"
#include "device/cpu/kernels.h"

/* Buffers alone decide what float matrices need, so those can come from another device. */
struct linear_scratch {
    int max_rows, max_width;
    size_t max_values, halves_bytes; /* of the largest buffer, and what it takes in a 16-bit type */
    size_t bytes_per_value;          /* the most that a quantized matrix makes of its input */
    char *prepared[2];               /* inputs: of a product, and of the one that its activation feeds */
    struct row_block *blocks;
    char *threads;
    size_t thread_bytes;
};

struct cpu_device {
    struct device base;
    struct cpu_kernels kernels;
    struct thread_pool *pool;
    size_t l2_bytes;
    struct arena weights, cache, scratch;

    /* A thread that packs into memory of its own waits for no other's page faults. */
    struct arena *panels; /* [threads][nodes] */
    int threads, nodes;
    size_t plain_bytes, stored_bytes; /* of the panels: if none were compact, and as they are */

    struct linear_scratch linear;
    float **head_scratch; /* per thread: two heads */
    struct attention_scratch *attention;
    struct route_scratch *route_scratch;
    struct patch_scratch *patches; /* per thread */
    bool rounds_inputs;            /* see dedicate, in vision.h */
};

struct device_buffer {
    float *values;
    size_t stride; /* in floats */
    int width;
};

struct device_vector {
    float *values;
};

struct device_routes {
    int top_k;
    int32_t *experts, *places; /* [row][top_k]; a place is a row of the permuted buffer, or -1 */
    float *weights;
};

struct device_groups {
    int count;
    int starts[]; /* [count + 1] */
};

static inline struct cpu_device *cpu_of(struct device *device) {
    return (struct cpu_device *)device;
}

static inline float *buffer_row(const struct device_buffer *buffer, int row) {
    return buffer->values + row * buffer->stride;
}

/* Pads a row to an odd number of cache lines, so that a tile's rows do not compete for the same sets. */
static inline size_t padded_row_bytes(size_t bytes) {
    return (DIV_UP(bytes, CACHE_LINE) | 1) * CACHE_LINE;
}

static inline size_t prepared_halves_stride(int width) {
    return padded_row_bytes(pair_run_words(width) * sizeof(uint32_t));
}

/* For quantized and compact panels; NULL while none can be met. */
static inline void *cpu_thread_scratch(const struct cpu_device *cpu, int thread) {
    return cpu->linear.threads ? cpu->linear.threads + thread * cpu->linear.thread_bytes : NULL;
}

/* Rotates the first `size` values. `angles` holds the cosines and then the sines. */
static inline void cpu_rotate(const struct cpu_kernels *kernels, float *values, const float *angles, int size,
                              bool interleaved) {
    (interleaved ? kernels->rotate_neighbours : kernels->rotate_halves)(values, angles, angles + size / 2,
                                                                        size / 2);
}

/* Runs `function` on every row, on the pool if `row_width` values a row make that worth a barrier. */
void cpu_for_rows(struct cpu_device *cpu, int rows, int row_width, task_function *function, void *context);

/* matrix.c */
bool cpu_load_matrix(struct device *device, const struct matrix_source *source, struct device_matrix **matrix,
                     ud_error *error);

/* embed.c */
void cpu_embed(struct device *device, const struct batch *batch, const struct device_matrix *table,
               float scale, struct device_buffer *out);

/* linear.c */
void cpu_note_buffer(struct cpu_device *cpu, int rows, int width);
bool cpu_note_matrix(struct cpu_device *cpu, const struct device_matrix *matrix, ud_error *error);
bool cpu_reserve_linear(struct cpu_device *cpu, int max_rows, int max_heads, ud_error *error);
void cpu_linear(struct device *device, int rows, const struct device_buffer *in,
                const struct device_matrix *matrix, struct device_buffer *out);
void cpu_grouped_linear(struct device *device, const struct device_groups *groups,
                        const struct device_buffer *in, const struct device_matrix *matrix,
                        struct device_buffer *out);
void cpu_mlp(struct device *device, int rows, const struct mlp_op *op);

/* route.c */
bool cpu_reserve_route(struct cpu_device *cpu, ud_error *error);
void cpu_route(struct device *device, int rows, const struct device_buffer *logits,
               const struct routing *routing, const struct device_vector *selection_bias,
               struct device_routes *routes);

/* permute.c */
struct device_routes *cpu_new_routes(struct device *device, int pairs, ud_error *error);
struct device_groups *cpu_new_groups(struct device *device, int count, ud_error *error);
void cpu_write_routes(struct device *device, struct device_routes *routes, int rows, int top_k,
                      const int32_t *experts, const float *weights);
void cpu_write_groups(struct device *device, struct device_groups *groups, const int64_t *list,
                      enum group_list_kind kind);
bool cpu_read_routes(struct device *device, const struct device_routes *routes, int rows, int32_t *experts,
                     float *weights, ud_error *error);
bool cpu_read_groups(struct device *device, const struct device_groups *groups, int64_t *counts,
                     ud_error *error);
void cpu_permute(struct device *device, int rows, const struct device_buffer *in,
                 struct device_routes *routes, struct device_buffer *out, struct device_groups *groups);
void cpu_combine(struct device *device, int rows, const struct combine_op *op);

/* kv.c */
size_t cpu_page_bytes(const struct device *device, const struct kv_layout *layout);
struct device_kv *cpu_new_kv(struct device *device, const struct kv_layout *layout, int pages,
                             ud_error *error);
void cpu_copy_kv(struct device *device, struct device_kv *kv, int from_slot, int to_slot, int count);

/* split_qkv.c */
bool cpu_reserve_split_qkv(struct cpu_device *cpu, struct head_shape widest, ud_error *error);
void cpu_split_qkv(struct device *device, const struct batch *batch, const struct split_qkv_op *op);

/* split_latent.c */
void cpu_split_latent(struct device *device, const struct batch *batch, const struct split_latent_op *op);

/* attention.c */
bool cpu_reserve_attention(struct cpu_device *cpu, int max_rows, struct head_shape widest, ud_error *error);
void cpu_attention(struct device *device, const struct batch *batch, const struct attention_op *op);

/* patch_attention.c */
bool cpu_reserve_patches(struct cpu_device *cpu, ud_error *error);
void cpu_attend_patches(struct device *device, const struct patch_attention_op *op);

/* vision.c */
extern const struct vision_ops cpu_vision_ops;

/* limits.c */
bool cpu_measure_limits(struct device *device, enum dtype weights, struct device_limits *limits,
                        ud_error *error);
