#include "device/cpu/avx512_vnni/ints.h"

#include "device/cpu/simd/codes.h"
#include "device/cpu/simd/pairs.h"

void kernels_add_avx512_vnni(struct cpu_kernels *kernels) {
    add_code_kernels(kernels);
    add_pair_kernels(kernels);
}
