// Streams, the tasks that wait on them, and the order in which those run.
//
// Nothing runs before a sync. A sync runs its own stream first, and no further than it must, which exposes a
// stream that does not wait for its inputs. Only when that stream is blocked do the others run, and then as
// far as they can, which exposes a stream that overtakes its readers. The one exception is a collective that
// a peer has reached: its stream then runs that far, whatever the host is doing.
#pragma once

#include "runtime/memory.h"

struct kernel;

// What a collective does before it runs.
struct meeting_steps {
    void (*start)(const struct kernel *kernel);
    bool (*can_finish)(const struct kernel *kernel);
    bool (*is_awaited)(const struct kernel *kernel);
};

// An operator or a collective with its arguments, as the runtime sees it.
struct kernel {
    const char *name;
    int references;
    const struct span *spans; // of its tensors
    int span_count;
    void (*run)(const struct kernel *kernel);
    struct scratch_chain *memory; // holds this struct too

    // Of a collective.
    const void *communicator;
    const struct meeting_steps *meeting;
};

struct event {
    struct card *card;
    int references;
    unsigned flags;
    bool resettable;
    bool destroyed;
    // An ordinary event numbers its records, and a wait is for one of them.
    int64_t recorded, reached;
    bool armed;            // recorded since it was made or reset
    struct stream *stream; // of the last record, until that is reached; NULL if a fault dropped it
    double reached_at_ms;
    bool polled;
    bool set; // all that an external event has
};

enum { EVENT_SYNC = 0x1, EVENT_PROGRESS = 0x2, EVENT_TIME_LINE = 0x8, EVENT_EXTERNAL = 0x20 };

enum task_kind { TASK_KERNEL, TASK_COPY, TASK_FILL, TASK_RECORD, TASK_WAIT, TASK_RESET, TASK_UPDATE };

struct task {
    enum task_kind kind;
    struct kernel *kernel; // a reference
    struct event *event;   // a reference
    int64_t record;
    struct span to, from; // `to` is also a kernel's workspace
    int fill;
    bool digested;
    uint64_t digest;     // of a copy's pinned source when it was queued
    struct graph *graph; // of a replayed task or an update
    struct task *node; // in that graph: where a replayed kernel's arguments are, and what an update replaces
};

struct stream {
    struct card *card;
    struct stream *next;
    struct task *tasks;
    size_t done, count, capacity;
    struct graph *capture;        // between CaptureBegin and CaptureEnd
    struct task_group *update;    // between TaskUpdateBegin and TaskUpdateEnd
    const struct kernel *meeting; // its next task, if that is a collective and has started
    double meeting_since_ms;
    bool has_failure_mode;
};

struct stream *stream_create(struct card *card);
void stream_destroy(struct stream *stream);
// The stream must be the current card's. NULL is its default stream.
struct stream *stream_from(const void *handle);

void kernel_release(struct kernel *kernel);
void event_release(struct event *event);
void task_retain(const struct task *task);
void task_release(const struct task *task);

// Takes references of its own.
void queue_push(struct stream *stream, const struct task *task);
// Runs the stream to its end, or, given an event, until that is reached. Fails if the card has a fault, or if
// peers keep it waiting for longer than the timeout, in which case the work stays queued.
enum { FOR_EVER = -1 };
void queue_run(struct stream *stream, const struct event *until, int32_t timeout_ms);
// The same for a host that polls: it goes as far as it can without peers, and says whether that was all.
bool queue_poll(struct stream *stream, const struct event *until);
// Runs whatever peers wait for, as far as it can without waiting itself.
void queue_serve_peers(struct card *card);
// Counts and traces a sync that is about to return.
void queue_count_sync(struct card *card, const char *what);
void queue_drop_all(struct card *card);
void queue_drop(struct stream *stream);
bool queue_has_work(const struct card *card);
bool queue_uses_graph(const struct card *card, const struct graph *graph);
bool queue_uses_communicator(const struct card *card, const void *communicator);
// The host is about to read or write the span without waiting, so no queued work may conflict with it.
void queue_require_unused(const struct span *span, const char *name);

// For a kernel, which may run on a thread that has no context.
const struct card *queue_running_card(void);
// Ends the running task and the sync, and leaves the card faulted, because the caller broke a rule.
_Noreturn void queue_violate(enum status status, const char *format, ...) PRINTF_LIKE(2);
// The same when it is not the caller's doing.
_Noreturn void queue_fail(enum status status, const char *message);
