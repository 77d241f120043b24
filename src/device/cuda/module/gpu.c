/* Opening and closing a card, and the table of its operations. */
#include <stdio.h>
#include <stdlib.h>

#include "device/cuda/entry.h"
#include "device/cuda/module/operations.h"

enum { STEP_ROWS = 4096, PAGE_MULTIPLE = 16, LEAST_MAJOR = 8, OVERLAP_MAJOR = 9 };

/* The rest is for scratch memory, graphs, and the kernels that cuBLASLt loads as it goes. */
static const double POOL_SHARE = 0.85;

static void clear(struct device *device) {
    struct gpu *gpu = gpu_of(device);
    gpu_await(gpu);
    graphs_discard(gpu);
    gpu->graph_count = gpu->page_size = 0;
    gpu->captures_failed = false;
    if (gpu->launcher.stream) gpu_release_all(gpu);
    buffer_free(&gpu->packing);
    work_clear(&gpu->notes);
}

static void close_device(struct device *device) {
    struct gpu *gpu = gpu_of(device);
    clear(device);
    blas_close(gpu);
    for (int i = 0; i < 2; i++)
        if (gpu->half_copied[i]) cudaEventDestroy(gpu->half_copied[i]);
    if (gpu->staging) cudaFreeHost(gpu->staging);
    if (gpu->launcher.stream) cudaStreamDestroy(gpu->launcher.stream);
    free(gpu);
}

static bool set_dtype(struct device *device, enum dtype dtype, bool chosen, ud_error *error) {
    if (dtype == DTYPE_F32 && chosen)
        return FAIL(
            error, UD_ERR_UNSUPPORTED,
            "--dtype float32 is not offered on --device cuda; use bfloat16 or float16, or --device cpu");
    device->kv_dtype = gpu_of(device)->dtype = dtype == DTYPE_F16 ? DTYPE_F16 : DTYPE_BF16;
    return true;
}

static bool reserve(struct device *device, int max_rows, struct head_shape widest, ud_error *error) {
    (void)widest;
    struct gpu *gpu = gpu_of(device);
    buffer_free(&gpu->packing);
    graphs_reserve(gpu, max_rows);
    gpu_await(gpu);
    return gpu_take_failure(gpu, error);
}

static void report_work(const struct device *device, struct work_report *report) {
    *report = work_report_of(&((const struct gpu *)device)->notes);
}

static void fill_table(struct device_ops *ops) {
    *ops = (struct device_ops){.close = close_device,
                               .clear = clear,
                               .set_dtype = set_dtype,
                               .report_work = report_work,
                               .reserve = reserve};
    gpu_add_rows(ops);
    gpu_add_matrices(ops);
    gpu_add_products(ops);
    gpu_add_attention(ops);
    gpu_add_experts(ops);
    gpu_add_vision(ops);
    gpu_add_steps(ops);
    gpu_add_graphs(ops);
    gpu_add_limits(ops);
}

#define VERSION_PARTS(version) (version) / 1000, (version) % 1000 / 10

static bool count_cards(int *count, ud_error *error) {
    int driver = 0;
    const cudaError_t code = cudaGetDeviceCount(count);
    cudaDriverGetVersion(&driver);
    if (code == cudaErrorInsufficientDriver && driver > 0)
        return FAIL(error, UD_ERR_IO,
                    "the NVIDIA driver supports CUDA %d.%d, but Updraft was built with %d.%d; update the "
                    "driver, or build with an older toolkit",
                    VERSION_PARTS(driver), VERSION_PARTS(CUDART_VERSION));
    if (code == cudaErrorNoDevice || (code == cudaSuccess && *count == 0))
        return FAIL(error, UD_ERR_NOT_FOUND,
                    "the NVIDIA driver sees no card; check nvidia-smi and CUDA_VISIBLE_DEVICES");
    return code == cudaSuccess ||
           FAIL(error, UD_ERR_IO, "the NVIDIA driver does not start: %s; check nvidia-smi",
                cudaGetErrorString(code));
}

static bool check_card(struct gpu *gpu, ud_error *error) {
    struct cudaDeviceProp card;
    int count;
    if (!count_cards(&count, error)) return false;
    if (gpu->card >= count)
        return FAIL(error, UD_ERR_INVALID,
                    "card %d is asked for, but the visible cards are 0 to %d; check --base-gpu-id and "
                    "CUDA_VISIBLE_DEVICES",
                    gpu->card, count - 1);
    if (!gpu_check(gpu, "cudaGetDeviceProperties", cudaGetDeviceProperties(&card, gpu->card)))
        return gpu_take_failure(gpu, error);
    if (card.major < LEAST_MAJOR)
        return FAIL(
            error, UD_ERR_UNSUPPORTED,
            "card %d, %s, has compute capability %d.%d, but Updraft needs %d.0 or later; use --device cpu",
            gpu->card, card.name, card.major, card.minor, LEAST_MAJOR);
    gpu->launcher.processors = card.multiProcessorCount;
    snprintf(gpu->base.details, sizeof gpu->base.details, "%.48s, card %d, CUDA %d.%d", card.name, gpu->card,
             VERSION_PARTS(CUDART_VERSION));

    /* It is the code that must know how to await, and a new card may run code that was built for an older
     * one. */
    int built_for = 0;
    const cudaError_t code = gpu_ready(gpu) ? kernels_built_for(&built_for) : cudaSuccess;
    gpu->launcher.overlaps = built_for >= OVERLAP_MAJOR * 10;
    if (code == cudaErrorNoKernelImageForDevice)
        return FAIL(error, UD_ERR_UNSUPPORTED,
                    "the CUDA module has no code for card %d, %s; build with "
                    "CMAKE_FLAGS=-DCMAKE_CUDA_ARCHITECTURES=%d%d",
                    gpu->card, card.name, card.major, card.minor);
    gpu_check(gpu, "loading the kernels", code);
    return gpu_take_failure(gpu, error);
}

static bool take_card(struct gpu *gpu, ud_error *error) {
    size_t all_memory;
    (void)(CALL(gpu, cudaStreamCreateWithFlags, &gpu->launcher.stream, cudaStreamNonBlocking) &&
           CALL(gpu, cudaMallocHost, (void **)&gpu->staging, (size_t)2 * STAGING_BYTES) &&
           CALL(gpu, cudaEventCreateWithFlags, &gpu->half_copied[0], cudaEventDisableTiming) &&
           CALL(gpu, cudaEventCreateWithFlags, &gpu->half_copied[1], cudaEventDisableTiming) &&
           blas_open(gpu) && CALL(gpu, cudaMemGetInfo, &gpu->base.free_memory, &all_memory));
    return gpu_take_failure(gpu, error);
}

static struct device *open_device(const struct device_options *options, ud_error *error) {
    struct gpu *gpu = allocate_zeroed(1, sizeof *gpu, "the CUDA device", error);
    if (!gpu) return NULL;
    fill_table(&gpu->ops);
    gpu->base = (struct device){.ops = &gpu->ops,
                                .name = "cuda",
                                .pool_share = POOL_SHARE,
                                .page_multiple = PAGE_MULTIPLE,
                                .step_rows = STEP_ROWS};
    gpu->card = options->card;
    gpu->pool = options->pool;
    gpu->logger = options->logger;
    gpu->max_graph_rows = options->max_graph_rows;
    if (check_card(gpu, error) && take_card(gpu, error) && set_dtype(&gpu->base, DTYPE_BF16, false, error))
        return &gpu->base;
    close_device(&gpu->base);
    return NULL;
}

static void describe(struct buffer *text) {
    int count = 0, driver = 0;
    ud_error error;
    cudaDriverGetVersion(&driver);
    buffer_printf(text, "  CUDA: built with %d.%d; the driver supports %d.%d; cuBLASLt %zu\n",
                  VERSION_PARTS(CUDART_VERSION), VERSION_PARTS(driver), cublasLtGetVersion());
    if (!count_cards(&count, &error)) {
        buffer_printf(text, "  %s\n", error.message);
        return;
    }
    for (int number = 0; number < count; number++) {
        struct cudaDeviceProp card;
        const cudaError_t code = cudaGetDeviceProperties(&card, number);
        if (code == cudaSuccess)
            buffer_printf(text, "  card %d: %s, compute capability %d.%d, %.1f GB\n", number, card.name,
                          card.major, card.minor, (double)card.totalGlobalMem / 1e9);
        else
            buffer_printf(text, "  card %d: %s\n", number, cudaGetErrorString(code));
    }
}

__attribute__((visibility("default")))
const struct cuda_entry updraft_cuda_entry = {CUDA_BUILD_MARK, open_device, describe};
