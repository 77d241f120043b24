/* The CPU device's state, and the operations that fill its table. */
#pragma once

#include "base/arena.h"
#include "device/cpu/kernels.h"

struct cpu_device {
    struct device base;
    struct cpu_kernels kernels;
    struct thread_pool *pool;
    size_t l2_bytes;
    struct arena weights, cache, scratch;

    int max_prepared_depth; /* of the matrices whose kernel prepares its input */
    char *prepared_rows;
    float **head_scratch; /* per thread: two heads */
    struct attention_scratch *attention;
};

struct device_buffer {
    float *values;
    size_t stride; /* in floats */
    int width;
};

struct device_vector {
    float *values;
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

/* Runs `function` on every row, on the pool if `row_width` values a row make that worth a barrier. */
void cpu_for_rows(struct cpu_device *cpu, int rows, int row_width, task_function *function, void *context);

bool cpu_read_vector(const struct tensor *tensor, float *values, ud_error *error);

/* matrix.c */
struct device_matrix *cpu_load_matrix(struct device *device, const struct matrix_source *source,
                                      ud_error *error);
void cpu_embed(struct device *device, const struct batch *batch, const struct device_matrix *table,
               struct device_buffer *out);

/* linear.c */
bool cpu_reserve_linear(struct cpu_device *cpu, int max_rows, ud_error *error);
void cpu_linear(struct device *device, int rows, const struct device_buffer *in,
                const struct device_matrix *matrix, struct device_buffer *out);

/* kv.c */
size_t cpu_page_bytes(const struct device *device, const struct kv_layout *layout);
struct device_kv *cpu_new_kv(struct device *device, const struct kv_layout *layout, int pages,
                             ud_error *error);
void cpu_copy_kv(struct device *device, struct device_kv *kv, int from_slot, int to_slot, int count);

/* split_qkv.c */
bool cpu_reserve_split_qkv(struct cpu_device *cpu, struct head_shape widest, ud_error *error);
void cpu_split_qkv(struct device *device, const struct batch *batch, const struct split_qkv_op *op);

/* attention.c */
bool cpu_reserve_attention(struct cpu_device *cpu, int max_rows, struct head_shape widest, ud_error *error);
void cpu_attention(struct device *device, const struct batch *batch, const struct attention_op *op);

/* limits.c */
bool cpu_measure_limits(struct device *device, enum dtype weights, struct device_limits *limits,
                        ud_error *error);
