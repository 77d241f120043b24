#include "device/cpu/avx512/vec.h"

#include "device/cpu/simd/kernels.h"

void kernels_add_avx512(struct cpu_kernels *kernels) {
    add_vector_kernels(kernels);
    kernels_add_avx512_compact(kernels);
    /* Floats at this width are as fast as AVX2's pairs. */
    kernels->pair_matmul = (struct matmul_kernel){0};
    kernels->pair_patches = (struct patch_kernel){0};
}
