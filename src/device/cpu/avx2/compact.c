#include "device/cpu/avx2/bytes.h"

#include "device/cpu/simd/compact_floats.h"

void kernels_add_avx2_compact(struct cpu_kernels *kernels) {
    kernels->matmul[DTYPE_BF16].compact = (struct compact_kernel){pack_compact, multiply_compact};
}
