#include "runtime/events.h"

#include "runtime/graphs.h"
#include "runtime/handles.h"
#include "runtime/threads.h"

enum { MAX_EVENTS = 65536, ORDINARY_FLAGS = EVENT_SYNC | EVENT_PROGRESS | EVENT_TIME_LINE };

static bool is_external(const struct event *event) {
    return event->flags == EVENT_EXTERNAL;
}

void event_run_record(const struct task *record) {
    struct event *event = record->event;
    if (is_external(event) && event->set)
        queue_violate(RT_SYNC_TIMEOUT,
                      "an external event was recorded again before it was reset, so one record is lost: the "
                      "update for a replay must wait until the replay before it has run");
    event->reached_at_ms = now_ms();
    if (record->record > event->reached) event->reached = record->record;
    event->set = true;
}

bool event_lets_pass(const struct task *wait) {
    return is_external(wait->event) ? wait->event->set : wait->event->reached >= wait->record;
}

static struct event *create(const void **handle, unsigned flags) {
    struct card *card = card_current();
    require(handle, ACL_BAD_PARAMETER, "event is NULL");
    require(card->event_count < MAX_EVENTS, RT_NO_EVENTS, "a device has at most %d events", MAX_EVENTS);
    struct event *event = allocate(sizeof *event);
    *event = (struct event){.card = card, .references = 1, .flags = flags};
    card->event_count++;
    *handle = handle_open(HANDLE_EVENT, event);
    return event;
}

static struct event *event_from(const void *handle) {
    struct event *event = handle_object(HANDLE_EVENT, handle, "event");
    require(event->card == card_current(), RT_OTHER_CONTEXT,
            "the event is device %d's, and this thread is on device %d", event->card->id, card_current()->id);
    return event;
}

// An event that the host is about to look at.
static struct event *observed_event(const void *handle) {
    struct event *event = event_from(handle);
    require(!is_external(event), RT_UNSUPPORTED, "the host cannot wait for an external event, or query one");
    capture_forbid_sync(event->card);
    return event;
}

API(aclrtCreateEvent, ON_A_CARD, (const void **handle), (handle), .refusal = RT_NO_EVENTS) {
    create(handle, ORDINARY_FLAGS);
}

API(aclrtCreateEventWithFlag, ON_A_CARD, (const void **handle, uint32_t flags), (handle, flags),
    .refusal = RT_NO_EVENTS) {
    require(flags == EVENT_EXTERNAL || (flags && !(flags & ~ORDINARY_FLAGS)), RT_BAD_PARAMETER,
            "flag is %#x: neither EXTERNAL alone nor a mix of SYNC, CAPTURE_STREAM_PROGRESS and TIME_LINE",
            flags);
    create(handle, flags)->resettable = flags & (EVENT_SYNC | EVENT_EXTERNAL);
}

API(aclrtCreateEventExWithFlag, ON_A_CARD, (const void **handle, uint32_t flags), (handle, flags),
    .refusal = RT_NO_EVENTS) {
    require(flags && !(flags & ~ORDINARY_FLAGS), RT_BAD_PARAMETER,
            "flag is %#x, not a mix of SYNC, CAPTURE_STREAM_PROGRESS and TIME_LINE", flags);
    create(handle, flags)->armed = true; // with no record yet, there is nothing to wait for
}

API(aclrtDestroyEvent, ON_A_CARD, (const void *handle), (handle)) {
    struct event *event = event_from(handle);
    event->destroyed = true;
    event->card->event_count--;
    handle_close(handle);
    event_release(event);
}

API(aclrtRecordEvent, ON_A_CARD, (const void *handle, const void *stream_handle), (handle, stream_handle)) {
    struct event *event = event_from(handle);
    struct stream *stream = stream_from(stream_handle);
    stream_submit(stream, &(struct task){.kind = TASK_RECORD, .event = event, .record = event->recorded + 1});
    event->recorded++;
    event->armed = true;
    event->polled = false;
    event->stream = stream;
}

API(aclrtResetEvent, ON_A_CARD, (const void *handle, const void *stream), (handle, stream)) {
    struct event *event = event_from(handle);
    require(event->resettable, RT_BAD_PARAMETER,
            "only an event from aclrtCreateEventWithFlag, with SYNC or EXTERNAL, can be reset");
    stream_submit(stream_from(stream), &(struct task){.kind = TASK_RESET, .event = event});
    event->armed = false;
}

API(aclrtStreamWaitEvent, ON_A_CARD, (const void *stream, const void *handle), (stream, handle)) {
    struct event *event = event_from(handle);
    require(event->flags & (EVENT_SYNC | EVENT_EXTERNAL), RT_BAD_PARAMETER,
            "a stream can wait only for an event with the flag SYNC or EXTERNAL");
    stream_submit(
        stream_from(stream),
        &(struct task){.kind = TASK_WAIT, .event = event, .record = event->recorded + !event->armed});
}

static void synchronize(const struct event *event, int32_t timeout) {
    struct card *card = event->card;
    if (card->fault) fail(card->fault, "%s", card->fault_message);
    // The last record's stream cannot have been destroyed before that record was reached.
    if (event->stream && event->reached < event->recorded) queue_run(event->stream, event, timeout);
    queue_count_sync(card, "event");
}

API(aclrtSynchronizeEvent, ON_A_CARD, (const void *handle), (handle)) {
    synchronize(observed_event(handle), FOR_EVER);
}

API(aclrtSynchronizeEventWithTimeout, ON_A_CARD, (const void *handle, int32_t timeout), (handle, timeout)) {
    synchronize(observed_event(handle), timeout);
}

// The first query finds the work not done. A second is taken for a polling loop, which is a sync unless
// peers keep the work waiting.
API(aclrtQueryEventStatus, ON_A_CARD, (const void *handle, int *complete), (handle, complete)) {
    struct event *event = observed_event(handle);
    require(complete, ACL_BAD_PARAMETER, "status is NULL");
    if (event->polled && event->reached < event->recorded &&
        (!event->stream || queue_poll(event->stream, event)))
        synchronize(event, FOR_EVER);
    event->polled = true;
    *complete = event->reached >= event->recorded;
}

static double time_of(const void *handle, const char *name) {
    const struct event *event = observed_event(handle);
    require(event->flags & EVENT_TIME_LINE, RT_BAD_PARAMETER, "the %s event lacks the flag TIME_LINE", name);
    require(event->recorded && event->reached >= event->recorded, RT_BAD_PARAMETER,
            "the %s event has not been reached: record it and synchronize first", name);
    return event->reached_at_ms;
}

API(aclrtEventElapsedTime, ON_A_CARD, (float *ms, const void *start, const void *end), (ms, start, end)) {
    require(ms, ACL_BAD_PARAMETER, "ms is NULL");
    *ms = (float)(time_of(end, "end") - time_of(start, "start"));
}
