/* What the runtime's errors mean for a request, and for the card. */
#include "device/cuda/module/gpu.h"

static ud_status status_of(cudaError_t code) {
    switch (code) {
    case cudaErrorMemoryAllocation: return UD_ERR_MEMORY;
    case cudaErrorInvalidValue:
    case cudaErrorInvalidConfiguration:
    case cudaErrorLaunchOutOfResources:
    case cudaErrorNotSupported:
    case cudaErrorStreamCaptureUnsupported:
    case cudaErrorStreamCaptureInvalidated: return UD_ERR_UNSUPPORTED;
    default: return UD_ERR_DEVICE;
    }
}

bool gpu_check(struct gpu *gpu, const char *call, cudaError_t code) {
    if (code == cudaSuccess) return true;
    cudaGetLastError(); /* or cuBLAS would take it for its own */
    const ud_status status = status_of(code);
    if (gpu->notes.broken || (gpu_failed(gpu) && status != UD_ERR_DEVICE)) return false;
    gpu->notes.broken = status == UD_ERR_DEVICE;
    error_set(&gpu->notes.failure, status, "%s failed on card %d: %s (%s)%s", call, gpu->card,
              cudaGetErrorString(code), cudaGetErrorName(code),
              status == UD_ERR_MEMORY ? "; lower --mem-fraction-static, or stop the card's other programs"
                                      : "");
    return false;
}

bool gpu_ready(struct gpu *gpu) {
    return !gpu_failed(gpu) && gpu_check(gpu, "cudaSetDevice", cudaSetDevice(gpu->card));
}

void *gpu_made(struct gpu *gpu, void *thing, ud_error *error) {
    return gpu_take_failure(gpu, error) ? thing : NULL;
}
