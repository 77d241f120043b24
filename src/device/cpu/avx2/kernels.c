#include "device/cpu/avx2/vec.h"

#include "device/cpu/avx2/unpacked.h"
#include "device/cpu/simd/kernels.h"

void kernels_add_avx2(struct cpu_kernels *kernels) {
    add_vector_kernels(kernels);
    add_unpacked_kernels(kernels);
    kernels_add_avx2_codes(kernels);
    kernels_add_avx2_compact(kernels);
}
