/* What the device owns, and copies between it and the host. */
#include <stdlib.h>

#include "device/ascend/peers.h"

enum { PIECE_ALIGNMENT = 64, PIECE_SLACK = 32, LEAST_REGION_BYTES = 1 << 20 };

static void release(struct npu *npu, struct owned owned) {
    switch (owned.kind) {
    case OWNED_DEVICE: npu->cann.aclrtFree(owned.handle); break;
    case OWNED_PINNED: npu->cann.aclrtFreeHost(owned.handle); break;
    case OWNED_HEAP: free(owned.handle); break;
    case OWNED_EVENT: npu->cann.aclrtDestroyEvent(owned.handle); break;
    }
}

static void *own(struct npu *npu, enum owned_kind kind, void *handle) {
    if (ARRAY_RESERVE(npu->owned, npu->owned_capacity, npu->owned_count + 1)) {
        npu->owned[npu->owned_count++] = (struct owned){kind, handle};
        return handle;
    }
    release(npu, (struct owned){kind, handle});
    error_set_memory(&npu->notes.failure, "the list of device memory");
    return NULL;
}

static void *allocate_device(struct npu *npu, size_t bytes) {
    void *memory = NULL;
    if (npu_failed(npu)) return NULL;
    if (CALL(npu, aclrtMalloc, &memory, MAX(bytes, 1), ACL_MEM_MALLOC_HUGE_FIRST))
        return own(npu, OWNED_DEVICE, memory);
    error_prefix(&npu->notes.failure,
                 "cannot take %.1f MB on card %d (lower --mem-fraction-static, or see who else uses it)",
                 (double)bytes / 1e6, npu->card);
    return NULL;
}

struct view npu_allocate(struct npu *npu, aclDataType type, struct shape shape) {
    return view_of(allocate_device(npu, type_bytes(type, shape_count(shape))), type, shape);
}

void *npu_allocate_host(struct npu *npu, size_t count, size_t item_size) {
    void *memory = npu_failed(npu)
                       ? NULL
                       : allocate_zeroed(MAX(count, 1), item_size, "the Ascend device", &npu->notes.failure);
    return memory ? own(npu, OWNED_HEAP, memory) : NULL;
}

void *npu_allocate_pinned(struct npu *npu, size_t bytes) {
    void *memory = NULL;
    return CALL(npu, aclrtMallocHost, &memory, MAX(bytes, 1)) ? own(npu, OWNED_PINNED, memory) : NULL;
}

aclrtEvent npu_new_event(struct npu *npu, uint32_t flags) {
    aclrtEvent event = NULL;
    return CALL(npu, aclrtCreateEventWithFlag, &event, flags) ? own(npu, OWNED_EVENT, event) : NULL;
}

void npu_release_all(struct npu *npu) {
    while (npu->owned_count > npu->lasting_count) release(npu, npu->owned[--npu->owned_count]);
    npu->workspace = npu->scratch = npu->inputs = npu->parcels = (struct region){0};
    memset(npu->staging, 0, sizeof npu->staging);
}

/* Left to itself, a stream goes on after a fault, and would hand back what the later operators make of it. */
aclrtStream npu_new_stream(struct npu *npu) {
    aclrtStream stream = NULL;
    if (CALL(npu, aclrtCreateStream, &stream) && npu->cann.aclrtSetStreamFailureMode)
        (void)CALL(npu, aclrtSetStreamFailureMode, stream, ACL_STOP_ON_FAILURE);
    return stream;
}

void npu_destroy_stream(struct npu *npu, aclrtStream *stream) {
    if (*stream && !npu->notes.broken)
        npu->cann.aclrtDestroyStream(*stream);
    else if (*stream && npu->cann.aclrtDestroyStreamForce)
        npu->cann.aclrtDestroyStreamForce(*stream);
    *stream = NULL;
}

/* Kernels may touch a little more than a tensor's own bytes. A piece keeps its offset in a new block, so that
 * the same work fits that block the next time. */
static char *take(struct npu *npu, struct region *region, size_t bytes,
                  void *(*allocate)(struct npu *, size_t)) {
    const size_t first = region->used, end = first + ROUND_UP(bytes + PIECE_SLACK, PIECE_ALIGNMENT);
    if (end > region->size) {
        const size_t size = MAX(MAX(2 * region->size, end), (size_t)LEAST_REGION_BYTES);
        char *memory = allocate(npu, size);
        if (memory) *region = (struct region){memory, size, first};
    }
    if (npu_failed(npu)) return NULL;
    region->used = end;
    return region->memory + first;
}

struct view npu_take(struct npu *npu, struct region *region, aclDataType type, struct shape shape) {
    return view_of(take(npu, region, type_bytes(type, shape_count(shape)), allocate_device), type, shape);
}

struct npu *npu_begin_operation(struct device *device) {
    npu_of(device)->scratch.used = 0;
    return npu_of(device);
}

struct view npu_temporary(struct npu *npu, aclDataType type, struct shape shape) {
    return npu_take(npu, &npu->scratch, type, shape);
}

static void transfer(struct npu *npu, void *to, const void *from, size_t bytes, aclrtMemcpyKind kind) {
    if (npu->capturing) work_refuse(&npu->notes, "a graph cannot hold a transfer");
    if (bytes > 0) (void)CALL(npu, aclrtMemcpyAsync, to, bytes, from, bytes, kind, npu->stream);
}

void npu_store(struct npu *npu, struct view to, const void *from) {
    (void)CALL(npu, aclrtMemcpy, view_address(to), view_bytes(to), from, view_bytes(to),
               ACL_MEMCPY_HOST_TO_DEVICE);
}

void *npu_stage(struct npu *npu, struct view to) {
    return take(npu, &npu->staging[npu->turn].region, view_bytes(to), npu_allocate_pinned);
}

void npu_send(struct npu *npu, struct view to, const void *staged) {
    transfer(npu, view_address(to), staged, view_bytes(to), ACL_MEMCPY_HOST_TO_DEVICE);
}

void npu_upload(struct npu *npu, struct view to, const void *from) {
    void *staged = npu_stage(npu, to);
    if (staged) npu_send(npu, to, memcpy(staged, from, view_bytes(to)));
}

void npu_receive(struct npu *npu, void *to, struct view from) {
    transfer(npu, to, view_address(from), view_bytes(from), ACL_MEMCPY_DEVICE_TO_HOST);
}

const void *npu_download(struct npu *npu, struct view from) {
    void *staged = npu_stage(npu, from);
    npu_receive(npu, staged, from);
    npu_await_all(npu);
    return npu_failed(npu) ? NULL : staged;
}

void npu_zero(struct npu *npu, struct view view) {
    (void)CALL(npu, aclrtMemsetAsync, view_address(view), view_bytes(view), 0, view_bytes(view), npu->stream);
}

static void await(struct npu *npu, const struct awaitable *work) {
    enum { FOR_EVER = -1 };
    int code = npu->cann.aclrtSetCurrentContext(npu->context);
    if (npu->notes.broken) return;
    if (code == 0) code = npu->peers ? peers_await(npu, work) : work->synchronize(work->handle, FOR_EVER);
    if (code == 0 || npu->notes.broken) return;
    npu->notes.broken = true;
    cann_explain(&npu->cann, work->call, code, UD_ERR_INTERNAL, &npu->notes.failure);
    npu->notes.failure.status = UD_ERR_DEVICE;
    error_prefix(&npu->notes.failure,
                 "card %d has faulted, and serves nothing more until Updraft is restarted", npu->card);
    if (npu->peers) peers_abandon_if_failed(npu);
}

void npu_await_all(struct npu *npu) {
    await(npu, &(struct awaitable){npu->stream, "aclrtSynchronizeStreamWithTimeout",
                                   npu->cann.aclrtSynchronizeStreamWithTimeout, npu->cann.aclrtStreamQuery,
                                   ACL_STREAM_STATUS_NOT_READY, ACL_ERROR_RT_STREAM_SYNC_TIMEOUT});
    for (int turn = 0; turn < STAGING_TURNS; turn++) {
        npu->staging[turn].region.used = 0;
        npu->staging[turn].in_flight = false;
    }
}

void npu_await_event(struct npu *npu, aclrtEvent event) {
    await(npu,
          &(struct awaitable){event, "aclrtSynchronizeEventWithTimeout",
                              npu->cann.aclrtSynchronizeEventWithTimeout, npu->cann.aclrtQueryEventStatus,
                              ACL_EVENT_RECORDED_STATUS_NOT_READY, ACL_ERROR_RT_EVENT_SYNC_TIMEOUT});
}

int npu_end_turn(struct npu *npu) {
    const int ended = npu->turn;
    npu->staging[ended].in_flight = true;
    npu->turn = (ended + 1) % STAGING_TURNS;
    if (npu->staging[npu->turn].in_flight) npu_await_all(npu);
    npu->staging[npu->turn].region.used = 0;
    return ended;
}
