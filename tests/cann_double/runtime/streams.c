#include "runtime/graphs.h"
#include "runtime/handles.h"

#include <stdlib.h>

enum { MAX_STREAMS = 1984 };

struct stream *stream_create(struct card *card) {
    struct stream *stream = allocate(sizeof *stream);
    *stream = (struct stream){.card = card, .next = card->streams};
    card->streams = stream;
    card->stream_count++;
    return stream;
}

void stream_destroy(struct stream *stream) {
    struct stream **link = &stream->card->streams;
    while (*link != stream) link = &(*link)->next;
    *link = stream->next;
    stream->card->stream_count--;
    free(stream->tasks);
    free(stream);
}

struct stream *stream_from(const void *handle) {
    struct card *card = card_current();
    if (!handle) {
        capture_forbid_default_stream(card);
        return card->default_stream;
    }
    struct stream *stream = handle_object(HANDLE_STREAM, handle, "stream");
    require(stream->card == card, RT_OTHER_CONTEXT,
            "the stream is device %d's, and this thread is on device %d", stream->card->id, card->id);
    return stream;
}

API(aclrtCreateStream, ON_A_CARD, (const void **handle), (handle), .refusal = RT_NO_STREAMS) {
    require(handle, ACL_BAD_PARAMETER, "stream is NULL");
    require(card_current()->stream_count < MAX_STREAMS, RT_NO_STREAMS, "a device has at most %d streams",
            MAX_STREAMS);
    *handle = handle_open(HANDLE_STREAM, stream_create(card_current()));
}

API(aclrtSetStreamFailureMode, ON_A_CARD, (const void *handle, uint64_t mode), (handle, mode)) {
    struct stream *stream = stream_from(handle);
    require(mode <= 1, ACL_BAD_PARAMETER, "there is no mode %" PRIu64, mode);
    require(!stream->has_failure_mode, RT_BAD_PARAMETER, "a stream's failure mode can be set only once");
    stream->has_failure_mode = true;
}

API(aclrtDestroyStream, ON_A_CARD, (const void *handle), (handle)) {
    require(handle, ACL_BAD_PARAMETER, "stream is NULL");
    struct stream *stream = stream_from(handle);
    require(!stream->capture, RT_STREAM_CAPTURED, "the stream is being captured");
    require(!stream->update, RT_TASK_GROUP, "the stream is in the middle of a task update");
    if (stream->card->fault)
        queue_drop_all(stream->card);
    else
        queue_run(stream, NULL, FOR_EVER);
    handle_close(handle);
    stream_destroy(stream);
}

API(aclrtDestroyStreamForce, ON_A_CARD, (const void *handle), (handle)) {
    require(handle, ACL_BAD_PARAMETER, "stream is NULL");
    struct stream *stream = stream_from(handle);
    require(!stream->capture, RT_STREAM_CAPTURED, "the stream is being captured");
    require(!stream->update, RT_TASK_GROUP, "the stream is in the middle of a task update");
    queue_drop(stream);
    handle_close(handle);
    stream_destroy(stream);
}

static void synchronize(const void *handle, int32_t timeout) {
    struct stream *stream = stream_from(handle);
    capture_forbid_sync(stream->card);
    queue_run(stream, NULL, timeout);
    queue_count_sync(stream->card, "stream");
}

API(aclrtSynchronizeStream, ON_A_CARD, (const void *handle), (handle)) {
    synchronize(handle, FOR_EVER);
}

API(aclrtSynchronizeStreamWithTimeout, ON_A_CARD, (const void *handle, int32_t timeout), (handle, timeout)) {
    synchronize(handle, timeout);
}

API(aclrtStreamQuery, ON_A_CARD, (const void *handle, int *not_ready), (handle, not_ready)) {
    struct stream *stream = stream_from(handle);
    require(not_ready, ACL_BAD_PARAMETER, "status is NULL");
    capture_forbid_sync(stream->card);
    *not_ready = !queue_poll(stream, NULL);
}

API(aclrtSynchronizeDevice, ON_A_CARD, (void), ()) {
    struct card *card = card_current();
    capture_forbid_sync(card);
    for (struct stream *stream = card->streams; stream; stream = stream->next)
        queue_run(stream, NULL, FOR_EVER);
    queue_count_sync(card, "device");
}
