#include "device/cpu/avx2/ints.h"

#include "device/cpu/simd/codes.h"
#include "device/cpu/simd/pairs.h"

void kernels_add_avx2_codes(struct cpu_kernels *kernels) {
    add_code_kernels(kernels);
    add_pair_kernels(kernels);
}
