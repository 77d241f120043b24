/* Large dense products, through cuBLASLt. */
#include "device/cuda/module/gpu.h"

enum { WORKSPACE_BYTES = 32 << 20 }; /* what NVIDIA recommends from Hopper on */

static bool check(struct gpu *gpu, const char *call, cublasStatus_t code) {
    if (code == CUBLAS_STATUS_SUCCESS) return true;
    /* A fault on the card shows at the next wait, and then takes this one's place. */
    error_set(&gpu->notes.failure, code == CUBLAS_STATUS_ALLOC_FAILED ? UD_ERR_MEMORY : UD_ERR_UNSUPPORTED,
              "%s failed on card %d: %s", call, gpu->card, cublasLtGetStatusString(code));
    return false;
}

#define BLAS(gpu, name, ...) (!gpu_failed(gpu) && check(gpu, #name, name(__VA_ARGS__)))

bool blas_open(struct gpu *gpu) {
    return CALL(gpu, cudaMalloc, &gpu->blas_workspace, WORKSPACE_BYTES) &&
           CALL(gpu, cudaMemsetAsync, gpu->blas_workspace, 0, WORKSPACE_BYTES, gpu->launcher.stream) &&
           BLAS(gpu, cublasLtCreate, &gpu->blas);
}

void blas_close(struct gpu *gpu) {
    if (gpu->blas) cublasLtDestroy(gpu->blas);
    if (gpu->blas_workspace) cudaFree(gpu->blas_workspace);
}

/* cuBLAS's columns are our rows. Sums that it splits must meet in float32, not in the output's type. */
void blas_multiply(struct gpu *gpu, int rows, struct card_rows in, struct card_rows weights,
                   struct card_rows out, bool integers) {
    const cudaDataType type = integers ? CUDA_R_8I : gpu->dtype == DTYPE_BF16 ? CUDA_R_16BF : CUDA_R_16F;
    const cublasOperation_t transposed = CUBLAS_OP_T;
    const size_t workspace_bytes = WORKSPACE_BYTES;
    const uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    const int32_t one = integers ? 1 : (int32_t)f32_to_bits(1), zero = 0;
    cublasLtMatmulDescOpaque_t product;
    cublasLtMatrixLayoutOpaque_t a, b, c;
    cublasLtMatmulPreferenceOpaque_t wishes;
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    const bool planned =
        gpu_ready(gpu) &&
        BLAS(gpu, cublasLtMatmulDescInit, &product, integers ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F,
             integers ? CUDA_R_32I : CUDA_R_32F) &&
        BLAS(gpu, cublasLtMatmulDescSetAttribute, &product, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
             sizeof transposed) &&
        BLAS(gpu, cublasLtMatrixLayoutInit, &a, type, weights.width, out.width, weights.stride) &&
        BLAS(gpu, cublasLtMatrixLayoutInit, &b, type, weights.width, rows, in.stride) &&
        BLAS(gpu, cublasLtMatrixLayoutInit, &c, integers ? CUDA_R_32I : type, out.width, rows, out.stride) &&
        BLAS(gpu, cublasLtMatmulPreferenceInit, &wishes) &&
        BLAS(gpu, cublasLtMatmulPreferenceSetAttribute, &wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
             &workspace_bytes, sizeof workspace_bytes) &&
        BLAS(gpu, cublasLtMatmulPreferenceSetAttribute, &wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
             &reductions, sizeof reductions) &&
        BLAS(gpu, cublasLtMatmulAlgoGetHeuristic, gpu->blas, &product, &a, &b, &c, &c, &wishes, 1, &best,
             &found);
    if (planned && !found)
        work_refuse(&gpu->notes, "cuBLASLt has no product of %d rows by %d x %d", rows, out.width,
                    weights.width);
    (void)BLAS(gpu, cublasLtMatmul, gpu->blas, &product, &one, weights.data, &a, in.data, &b, &zero, out.data,
               &c, out.data, &c, &best.algo, gpu->blas_workspace, workspace_bytes, gpu->launcher.stream);
}
