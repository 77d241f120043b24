#include "runtime/copies.h"

#include "runtime/graphs.h"
#include "runtime/handles.h"
#include "runtime/ledger.h"
#include "runtime/settings.h"

#include <string.h>

enum direction { HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE };

static uint64_t digest_of(const struct span *span) {
    uint64_t digest = 0, word;
    size_t at = 0;
    for (; at + sizeof word <= span->bytes; at += sizeof word) {
        memcpy(&word, span->data + at, sizeof word);
        digest = (digest ^ digest >> 29 ^ word) * UINT64_C(0x9E3779B97F4A7C15);
    }
    for (; at < span->bytes; at++) digest = digest * 257 + (unsigned char)span->data[at];
    return digest;
}

void copy_remember_source(struct task *copy) {
    copy->digested = !settings.skip_math && handle_is_open(copy->from.allocation);
    if (copy->digested) copy->digest = digest_of(&copy->from);
}

void copy_spoil_destination(const struct task *copy) {
    if (!settings.skip_math && handle_is_open(copy->to.allocation)) poison(copy->to.data, copy->to.bytes);
}

void copy_run(const struct task *copy) {
    if (copy->digested && digest_of(&copy->from) != copy->digest)
        queue_violate(RT_BAD_PARAMETER,
                      "the pinned source of a copy of %zu bytes was changed before the copy had run",
                      copy->from.bytes);
    memcpy(copy->to.data, copy->from.data, copy->to.bytes);
    if (copy->to.on_device != copy->from.on_device)
        ledger_add(copy->to.on_device ? TOTAL_BYTES_TO_DEVICE : TOTAL_BYTES_TO_HOST, (int64_t)copy->to.bytes);
}

static void require_count(size_t count, size_t room) {
    require(count, ACL_BAD_PARAMETER, "count is 0");
    require(count <= room, RT_BAD_PARAMETER, "count is %zu, but the destination's size is given as %zu",
            count, room);
}

static struct span side(const void *address, size_t bytes, bool on_device, const char *name) {
    return on_device ? memory_on_device(address, bytes, RT_BAD_PARAMETER, name)
                     : memory_on_host(address, bytes, name);
}

static struct task describe_copy(void *to, size_t room, const void *from, size_t count, int direction) {
    require(direction >= HOST_TO_HOST && direction <= DEVICE_TO_DEVICE, ACL_BAD_PARAMETER,
            "there is no kind %d", direction);
    require_count(count, room);
    struct task copy = {
        .kind = TASK_COPY,
        .to = side(to, count, direction == HOST_TO_DEVICE || direction == DEVICE_TO_DEVICE, "dst"),
        .from = side(from, count, direction == DEVICE_TO_HOST || direction == DEVICE_TO_DEVICE, "src"),
    };
    copy.to.written = true;
    require(!spans_overlap(&copy.to, &copy.from), RT_BAD_PARAMETER, "dst and src overlap");
    return copy;
}

static void trace_copy(int direction, size_t count, const char *manner) {
    static const char *const names[] = {"on_host", "to_device", "to_host", "on_device"};
    ledger_trace("copy %s %zu %s", names[direction], count, manner);
}

API(aclrtMemcpy, ON_A_CARD, (void *to, size_t room, const void *from, size_t count, int direction),
    (to, room, from, count, direction)) {
    capture_forbid_blocking_call();
    struct task copy = describe_copy(to, room, from, count, direction);
    queue_require_unused(&copy.to, "dst");
    queue_require_unused(&copy.from, "src");
    trace_copy(direction, count, "blocking");
    copy_run(&copy);
}

API(aclrtMemcpyAsync, ON_A_CARD,
    (void *to, size_t room, const void *from, size_t count, int direction, const void *stream_handle),
    (to, room, from, count, direction, stream_handle)) {
    struct stream *stream = stream_from(stream_handle);
    require(direction != HOST_TO_HOST, RT_UNSUPPORTED, "a copy from host to host cannot be queued");
    struct task copy = describe_copy(to, room, from, count, direction);
    require((uintptr_t)to % 64 == 0, RT_BAD_PARAMETER, "dst, at %p, is not aligned to 64 bytes", to);
    require((uintptr_t)from % 64 == 0, RT_BAD_PARAMETER, "src, at %p, is not aligned to 64 bytes", from);
    stream_submit(stream, &copy);
    trace_copy(direction, count, stream->capture ? "captured" : "queued");
    if (copy.to.allocation && copy.from.allocation) return;
    queue_run(stream, NULL, FOR_EVER); // memory that is not pinned makes the call block
    queue_count_sync(stream->card, "unpinned_copy");
}

static struct task describe_fill(void *address, size_t room, int32_t value, size_t count) {
    require_count(count, room);
    struct task fill = {
        .kind = TASK_FILL, .to = memory_anywhere(address, count, "devPtr"), .fill = value & 0xFF};
    fill.to.written = true;
    return fill;
}

API(aclrtMemset, ON_A_CARD, (void *address, size_t room, int32_t value, size_t count),
    (address, room, value, count)) {
    capture_forbid_blocking_call();
    struct task fill = describe_fill(address, room, value, count);
    queue_require_unused(&fill.to, "devPtr");
    ledger_trace("fill %zu blocking", count);
    span_fill(&fill.to, fill.fill);
}

API(aclrtMemsetAsync, ON_A_CARD,
    (void *address, size_t room, int32_t value, size_t count, const void *stream_handle),
    (address, room, value, count, stream_handle)) {
    struct stream *stream = stream_from(stream_handle);
    struct task fill = describe_fill(address, room, value, count);
    stream_submit(stream, &fill);
    ledger_trace("fill %zu %s", count, stream->capture ? "captured" : "queued");
}
