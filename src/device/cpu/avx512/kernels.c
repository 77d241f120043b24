#include "device/cpu/avx512/vec.h"

#include "device/cpu/simd/kernels.h"

void kernels_add_avx512(struct cpu_kernels *kernels) {
    add_vector_kernels(kernels);
}
