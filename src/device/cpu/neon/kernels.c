#include "device/cpu/neon/vec.h"

#include "device/cpu/simd/kernels.h"

void kernels_add_neon(struct cpu_kernels *kernels) {
    add_vector_kernels(kernels);
}
