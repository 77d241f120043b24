/* Memory on the card, and transfers. */
#include "device/cuda/module/gpu.h"

/* Exactly one of the three is set. */
struct owned {
    void *on_card, *pinned;
    cudaEvent_t event;
    struct owned *next;
};

void *gpu_allocate_handle(struct gpu *gpu, size_t bytes) {
    return gpu_failed(gpu) ? NULL
                           : arena_alloc(&gpu->handles, 1, bytes, "the card's books", &gpu->notes.failure);
}

static struct owned *new_owned(struct gpu *gpu) {
    struct owned *owned = gpu_allocate_handle(gpu, sizeof *owned);
    if (!owned) return NULL;
    owned->next = gpu->owned;
    return gpu->owned = owned;
}

static bool take_from_card(struct gpu *gpu, void **memory, size_t bytes) {
    if (!gpu_ready(gpu)) return false;
    const cudaError_t code = cudaMalloc(memory, MAX(bytes, 1));
    size_t free_bytes, all_bytes;
    if (code == cudaErrorMemoryAllocation && cudaMemGetInfo(&free_bytes, &all_bytes) == cudaSuccess)
        error_set(&gpu->notes.failure, UD_ERR_MEMORY,
                  "out of memory on card %d: %.2f GB more is needed, but %.2f of its %.2f GB is free; lower "
                  "--mem-fraction-static or --max-total-tokens, or stop the card's other programs",
                  gpu->card, (double)bytes / 1e9, (double)free_bytes / 1e9, (double)all_bytes / 1e9);
    return gpu_check(gpu, "cudaMalloc", code);
}

void *gpu_allocate(struct gpu *gpu, size_t bytes) {
    struct owned *owned = new_owned(gpu);
    const bool made = owned && take_from_card(gpu, &owned->on_card, bytes) &&
                      CALL(gpu, cudaMemsetAsync, owned->on_card, 0, bytes, gpu->launcher.stream);
    return made ? owned->on_card : NULL;
}

void *gpu_allocate_pinned(struct gpu *gpu, size_t bytes) {
    struct owned *owned = new_owned(gpu);
    return owned && CALL(gpu, cudaMallocHost, &owned->pinned, bytes) ? memset(owned->pinned, 0, bytes) : NULL;
}

cudaEvent_t gpu_new_event(struct gpu *gpu) {
    struct owned *owned = new_owned(gpu);
    return owned && CALL(gpu, cudaEventCreateWithFlags, &owned->event, cudaEventDisableTiming) ? owned->event
                                                                                               : NULL;
}

static void release_region(struct region *region) {
    cudaFree(region->memory);
    *region = (struct region){0};
}

void gpu_release_all(struct gpu *gpu) {
    for (; gpu->owned; gpu->owned = gpu->owned->next) {
        if (gpu->owned->on_card) cudaFree(gpu->owned->on_card);
        if (gpu->owned->pinned) cudaFreeHost(gpu->owned->pinned);
        if (gpu->owned->event) cudaEventDestroy(gpu->owned->event);
    }
    release_region(&gpu->scratch);
    release_region(&gpu->inputs);
    arena_free(&gpu->handles);
}

void *gpu_room_in(struct gpu *gpu, struct region *region, size_t bytes) {
    enum { LEAST_BYTES = 1 << 20 };
    if (bytes <= region->size) return region->memory;
    if (gpu->capturing) work_refuse(&gpu->notes, "the step needs more memory than it had");
    if (gpu_failed(gpu)) return NULL;
    const size_t size = MAX(bytes + bytes / 4, (size_t)LEAST_BYTES);
    gpu_await(gpu);
    graphs_discard(gpu);
    release_region(region);
    if (take_from_card(gpu, (void **)&region->memory, size)) region->size = size;
    return region->memory;
}

void *gpu_stage(struct gpu *gpu, size_t bytes) {
    bytes = ROUND_UP(bytes, CACHE_LINE);
    if (gpu->capturing) work_refuse(&gpu->notes, "the step holds a transfer");
    if (bytes > STAGING_BYTES)
        work_refuse(&gpu->notes, "a transfer of %zu bytes is more than the %d that go at once", bytes,
                    STAGING_BYTES);
    if (gpu->staged_bytes + bytes > STAGING_BYTES &&
        CALL(gpu, cudaEventRecord, gpu->half_copied[gpu->half], gpu->launcher.stream) &&
        CALL(gpu, cudaEventSynchronize, gpu->half_copied[!gpu->half])) {
        gpu->half = !gpu->half;
        gpu->staged_bytes = 0;
    }
    if (gpu_failed(gpu)) return NULL;
    gpu->staged_bytes += bytes;
    return gpu->staging + (size_t)gpu->half * STAGING_BYTES + gpu->staged_bytes - bytes;
}

void gpu_send(struct gpu *gpu, void *to, const void *staged, size_t bytes) {
    (void)CALL(gpu, cudaMemcpyAsync, to, staged, bytes, cudaMemcpyHostToDevice, gpu->launcher.stream);
}

void gpu_upload(struct gpu *gpu, void *to, const void *from, size_t bytes) {
    for (size_t done = 0; done < bytes; done += STAGING_BYTES) {
        const size_t count = MIN(bytes - done, (size_t)STAGING_BYTES);
        void *staged = gpu_stage(gpu, count);
        if (staged) gpu_send(gpu, (char *)to + done, memcpy(staged, (const char *)from + done, count), count);
    }
}

const void *gpu_fetch(struct gpu *gpu, const void *from, size_t bytes) {
    void *staged = gpu_stage(gpu, bytes);
    (void)CALL(gpu, cudaMemcpyAsync, staged, from, bytes, cudaMemcpyDeviceToHost, gpu->launcher.stream);
    gpu_await(gpu);
    return gpu_failed(gpu) ? NULL : staged;
}

void gpu_await(struct gpu *gpu) {
    if (gpu->capturing)
        work_refuse(&gpu->notes, "the step holds a wait");
    else if (gpu->launcher.stream && gpu_check(gpu, "cudaSetDevice", cudaSetDevice(gpu->card)))
        gpu_check(gpu, "a kernel", cudaStreamSynchronize(gpu->launcher.stream));
}
