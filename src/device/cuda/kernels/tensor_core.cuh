/* The instructions of the matrix units, and those that feed them. A warp multiplies 16 rows by 8 columns.
 * Lane 4 * r + c holds the sums of rows r and r + 8, for columns 2 * c and the next. */
#pragma once

#include "device/cuda/kernels/common.cuh"

#define MMA(shape_and_types, constraint)                                                                     \
    asm("mma.sync.aligned." shape_and_types                                                                  \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                   \
        : constraint(sums[0]), constraint(sums[1]), constraint(sums[2]), constraint(sums[3])                 \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

template <class Pairs> DEVICE_INLINE void multiply_add(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
    if constexpr (Pairs::TYPE == DTYPE_BF16)
        MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
    else
        MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
}

/* Of bytes, four to a register. */
template <class> DEVICE_INLINE void multiply_add(int (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
    MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

DEVICE_INLINE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Four 8 x 8 matrices of 16-bit values. Each lane names one of their rows. */
template <bool TRANSPOSED = false> DEVICE_INLINE uint4 load_matrices(const void *row) {
    uint4 v;
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                     : "r"(shared_address(row))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                     : "r"(shared_address(row))
                     : "memory");
    return v;
}

/* Starts to copy 16 bytes to shared memory, or to write zeros there. */
DEVICE_INLINE void start_copy(void *to, const void *from, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(wanted ? 16 : 0)
                 : "memory");
}

/* Those of the whole block. */
DEVICE_INLINE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}
