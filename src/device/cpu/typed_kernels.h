/* Compiles the includer's inline `multiply`, `narrow`, `score` and `weigh` once for each element type. */
#pragma once

#define TYPED_KERNELS(dtype, multiply_name, narrow_name, score_name, weigh_name)                             \
    static void multiply_name(const struct tile *tile, int rows) {                                           \
        multiply(dtype, tile, rows);                                                                         \
    }                                                                                                        \
    static void narrow_name(void *out, const float *in, int count) {                                         \
        narrow(dtype, out, in, count);                                                                       \
    }                                                                                                        \
    static void score_name(const float *queries, int count, const struct block_part *keys, float *scores) {  \
        score(dtype, queries, count, keys, scores);                                                          \
    }                                                                                                        \
    static void weigh_name(const float *weights, int count, const struct block_part *values, float *out) {   \
        weigh(dtype, weights, count, values, out);                                                           \
    }

TYPED_KERNELS(DTYPE_F32, multiply_f32, narrow_f32, score_f32, weigh_f32)
TYPED_KERNELS(DTYPE_F16, multiply_f16, narrow_f16, score_f16, weigh_f16)
TYPED_KERNELS(DTYPE_BF16, multiply_bf16, narrow_bf16, score_bf16, weigh_bf16)

static void add_typed_kernels(struct cpu_kernels *kernels, int columns, int tile_rows) {
    for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
        kernels->matmul[dtype] = (struct matmul_kernel){
            .layout = {.dtype = dtype, .columns = columns, .depth_group = 1},
            .tile_rows = tile_rows,
            .run_at_peak = run_at_peak,
        };
    kernels->matmul[DTYPE_F32].multiply = multiply_f32;
    kernels->matmul[DTYPE_F16].multiply = multiply_f16;
    kernels->matmul[DTYPE_BF16].multiply = multiply_bf16;
    kernels->kv[DTYPE_F32] = (struct kv_kernel){narrow_f32, score_f32, weigh_f32};
    kernels->kv[DTYPE_F16] = (struct kv_kernel){narrow_f16, score_f16, weigh_f16};
    kernels->kv[DTYPE_BF16] = (struct kv_kernel){narrow_bf16, score_bf16, weigh_bf16};
}
