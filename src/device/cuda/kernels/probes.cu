/* For finding out what the card runs, and how fast. */
#include "device/cuda/kernels/common.cuh"

namespace {

constexpr int THREADS = 256, VECTORS_PER_THREAD = 8;

__global__ void fill_noise(void *data, dtype type, size_t count) {
    begin_kernel();
    const size_t at = (size_t)blockIdx.x * THREADS + threadIdx.x;
    uint32_t bits = (uint32_t)at * 0x9E3779B9u;
    bits = (bits ^ bits >> 15) * 0x85EBCA6Bu;
    if (at < count) store_value(data, type, at, (float)(int32_t)bits * 0x1p-31f);
}

__global__ void read_all(uint4 *data) {
    begin_kernel();
    uint32_t mixed = 0;
#pragma unroll
    for (int i = 0; i < VECTORS_PER_THREAD; i++) {
        const uint4 v = data[((size_t)blockIdx.x * VECTORS_PER_THREAD + i) * THREADS + threadIdx.x];
        mixed ^= v.x ^ v.y ^ v.z ^ v.w;
    }
    if (mixed == UINT32_MAX) data->x = mixed; /* so that the loads are not optimized away */
}

} // namespace

cudaError_t kernels_built_for(int *capability) {
    cudaFuncAttributes attributes = {};
    const cudaError_t status = cudaFuncGetAttributes(&attributes, read_all);
    *capability = attributes.ptxVersion;
    return status;
}

cudaError_t launch_fill_noise(const launcher *on, void *data, dtype type, size_t count) {
    return launch(on, fill_noise, {dim3((unsigned)DIV_UP(count, THREADS)), THREADS}, data, type, count);
}

cudaError_t launch_read_all(const launcher *on, void *data, size_t bytes) {
    return launch(on, read_all,
                  {dim3((unsigned)(bytes / (THREADS * VECTORS_PER_THREAD * sizeof(uint4)))), THREADS},
                  (uint4 *)data);
}
