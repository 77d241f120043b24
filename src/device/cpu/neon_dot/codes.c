#include "device/cpu/neon_dot/ints.h"

#include "device/cpu/simd/codes.h"

void kernels_add_neon_dot(struct cpu_kernels *kernels) {
    add_code_kernels(kernels);
}
