/* Compiles the includer's inline `multiply`, `narrow`, `score` and `weigh` once for each element type. */
#pragma once

#define MULTIPLY_KERNEL(dtype, name)                                                                         \
    static void name(const struct tile *tile, int rows) {                                                    \
        multiply(dtype, tile, rows);                                                                         \
    }

MULTIPLY_KERNEL(DTYPE_F32, multiply_f32)
MULTIPLY_KERNEL(DTYPE_F16, multiply_f16)
MULTIPLY_KERNEL(DTYPE_BF16, multiply_bf16)

#define KV_KERNELS(dtype, narrow_name, score_name, weigh_name)                                               \
    static void narrow_name(void *out, const float *in, int count) {                                         \
        narrow(dtype, out, in, count);                                                                       \
    }                                                                                                        \
    static void score_name(const float *queries, int count, const struct block_part *keys, float *scores) {  \
        score(dtype, queries, count, keys, scores);                                                          \
    }                                                                                                        \
    static void weigh_name(const float *weights, int count, const struct block_part *values, float *out) {   \
        weigh(dtype, weights, count, values, out);                                                           \
    }

KV_KERNELS(DTYPE_F32, narrow_f32, score_f32, weigh_f32)
KV_KERNELS(DTYPE_F16, narrow_f16, score_f16, weigh_f16)
KV_KERNELS(DTYPE_BF16, narrow_bf16, score_bf16, weigh_bf16)
KV_KERNELS(DTYPE_E4M3, narrow_e4m3, score_e4m3, weigh_e4m3)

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
    kernels->kv[DTYPE_E4M3] = (struct kv_kernel){narrow_e4m3, score_e4m3, weigh_e4m3};
}
