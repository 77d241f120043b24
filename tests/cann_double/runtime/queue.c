#include "runtime/queue.h"

#include "hccl/links.h"
#include "runtime/copies.h"
#include "runtime/events.h"
#include "runtime/handles.h"
#include "runtime/ledger.h"
#include "runtime/settings.h"
#include "runtime/threads.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static struct card *running_card;
static int64_t kernels_run;

void kernel_release(struct kernel *kernel) {
    if (--kernel->references == 0) scratch_free(kernel->memory);
}

void event_release(struct event *event) {
    if (--event->references == 0) free(event);
}

void task_retain(const struct task *task) {
    if (task->kernel) task->kernel->references++;
    if (task->event) task->event->references++;
}

void task_release(const struct task *task) {
    if (task->kernel) kernel_release(task->kernel);
    if (task->event) event_release(task->event);
}

// What a task would do if it ran now.
static const struct task *contents(const struct task *task) {
    return task->kind == TASK_KERNEL && task->node ? task->node : task;
}

static bool conflict(const struct span *a, const struct span *b) {
    return (a->written || b->written) && spans_overlap(a, b);
}

static bool task_conflicts(const struct task *task, const struct span *span) {
    if (task->kind == TASK_UPDATE) return false;
    task = contents(task);
    for (int i = 0; task->kernel && i < task->kernel->span_count; i++)
        if (conflict(&task->kernel->spans[i], span)) return true;
    return conflict(&task->to, span) || conflict(&task->from, span);
}

static const struct task *conflicting_task(const struct card *card, const struct span *span) {
    for (const struct stream *stream = card->streams; stream; stream = stream->next)
        for (size_t i = stream->done; i < stream->count; i++)
            if (task_conflicts(&stream->tasks[i], span)) return &stream->tasks[i];
    return NULL;
}

static bool a_queued_copy_uses(const struct card *card, const struct span *span, bool as_source) {
    for (const struct stream *stream = card->streams; stream; stream = stream->next)
        for (size_t i = stream->done; i < stream->count; i++) {
            const struct task *task = &stream->tasks[i];
            if (task->kind == TASK_COPY && spans_overlap(as_source ? &task->from : &task->to, span))
                return true;
        }
    return false;
}

static void spoil_if_copied_to_host(const struct card *card, const struct task *task) {
    if (task->kind == TASK_COPY && !task->to.on_device && !a_queued_copy_uses(card, &task->to, true))
        copy_spoil_destination(task);
}

static const char *task_name(const struct task *task) {
    if (task->kernel) return task->kernel->name;
    return task->kind == TASK_COPY ? "aclrtMemcpyAsync" : "aclrtMemsetAsync";
}

void queue_require_unused(const struct span *span, const char *name) {
    for (int id = 0; id < settings.cards; id++) {
        const struct task *task = card_at(id)->fault ? NULL : conflicting_task(card_at(id), span);
        require(!task, RT_BAD_PARAMETER,
                "%s is in use by a queued %s, and this call does not wait: synchronize first", name,
                task_name(task));
    }
}

void queue_push(struct stream *stream, const struct task *task) {
    if (stream->done > stream->count / 2) {
        for (size_t i = stream->done; i < stream->count; i++)
            stream->tasks[i - stream->done] = stream->tasks[i];
        stream->count -= stream->done;
        stream->done = 0;
    }
    struct task queued = *task;
    if (queued.kind == TASK_COPY && !queued.from.on_device &&
        !a_queued_copy_uses(stream->card, &queued.from, false))
        copy_remember_source(&queued);
    spoil_if_copied_to_host(stream->card, &queued);
    task_retain(&queued);
    stream->tasks = grow(stream->tasks, stream->count, &stream->capacity, sizeof queued);
    stream->tasks[stream->count++] = queued;
    if (queued.kernel && queued.kernel->meeting) links_announce(); // a peer may be there already
}

void queue_drop(struct stream *stream) {
    stream->meeting = NULL;
    for (; stream->done < stream->count; stream->done++) {
        const struct task *task = &stream->tasks[stream->done];
        if (task->kind == TASK_RECORD) task->event->stream = NULL;
        task_release(task);
    }
}

void queue_drop_all(struct card *card) {
    for (struct stream *stream = card->streams; stream; stream = stream->next) queue_drop(stream);
}

const struct card *queue_running_card(void) {
    return running_card;
}

void queue_violate(enum status status, const char *format, ...) {
    char message[sizeof running_card->fault_message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    card_set_fault(running_card, status, message);
    queue_drop_all(running_card);
    violate(status, "%s", message);
}

void queue_fail(enum status status, const char *message) {
    card_set_fault(running_card, status, message);
    queue_drop_all(running_card);
    fail(running_card->fault, "%s", running_card->fault_message);
}

static void require_allocated(const struct task *task, const struct span *span) {
    if (span->allocation && !handle_is_open(span->allocation))
        queue_violate(RT_KERNEL_FAULT, "%s uses memory that was freed", task_name(task));
}

static void require_operands(const struct task *task) {
    for (int i = 0; i < task->kernel->span_count; i++) require_allocated(task, &task->kernel->spans[i]);
}

static void run_kernel(const struct task *task) {
    require_operands(task);
    ledger_add(TOTAL_KERNELS, 1);
    settings.skip_math |= ++kernels_run == settings.skip_math_from;
    if (!settings.skip_math) poison(task->to.data, task->to.bytes);
    task->kernel->run(task->kernel);
    scratch_free(scratch_take());
}

static void run_update(const struct task *update) {
    task_retain(update);
    task_release(update->node);
    update->node->kernel = update->kernel;
    update->node->to = update->to;
}

static void run_task(const struct task *task) {
    require_allocated(task, &task->to);
    require_allocated(task, &task->from);
    switch (task->kind) {
    case TASK_KERNEL: run_kernel(task); break;
    case TASK_COPY: copy_run(task); break;
    case TASK_FILL: span_fill(&task->to, task->fill); break;
    case TASK_RECORD: event_run_record(task); break;
    case TASK_RESET: task->event->set = false; break;
    case TASK_UPDATE: run_update(task); break;
    case TASK_WAIT: break;
    }
}

static bool is_collective(const struct task *task) {
    return task->kind == TASK_KERNEL && task->kernel->meeting;
}

// A collective takes two steps: one to start, and one to end.
static bool step(struct stream *stream) {
    if (stream->done == stream->count) return false;
    const struct task *task = &stream->tasks[stream->done];
    if (task->kind == TASK_WAIT && !event_lets_pass(task)) return false;
    if (is_collective(task) && !stream->meeting) {
        require_operands(task);
        task->kernel->meeting->start(task->kernel);
        stream->meeting = task->kernel;
        stream->meeting_since_ms = now_ms();
        return true;
    }
    if (is_collective(task) && !task->kernel->meeting->can_finish(task->kernel)) return false;
    stream->meeting = NULL;
    run_task(contents(task));
    task_release(task);
    stream->done++;
    return true;
}

// A collective takes its time, so the other streams overtake it even if its peers are there.
static bool advance(struct stream *stream) {
    bool moved = step(stream);
    if (moved && !stream->meeting) return true;
    for (struct stream *other = running_card->streams; other; other = other->next)
        while (other != stream && step(other)) moved = true;
    return moved;
}

// For a stream that cannot advance: when the collective that holds it up times out. A peer that has ended
// looks like one that is slow.
static double end_of_patience_ms(void) {
    const struct stream *stream = running_card->streams;
    while (stream && !stream->meeting) stream = stream->next;
    if (!stream)
        queue_violate(RT_SYNC_TIMEOUT,
                      "deadlock: the stream waits for an event that no queued work can record");
    return settings.collective_seconds ? stream->meeting_since_ms + 1e3 * settings.collective_seconds
                                       : INFINITY;
}

bool queue_poll(struct stream *stream, const struct event *until) {
    running_card = stream->card;
    if (running_card->fault) queue_fail(running_card->fault, "");
    while (stream->done < stream->count && !(until && until->reached >= until->recorded)) {
        if (advance(stream)) continue;
        if (now_ms() < end_of_patience_ms()) return false;
        queue_fail(RT_PEER_TIMEOUT, "a peer did not reach a collective within HCCL_EXEC_TIMEOUT");
    }
    return true;
}

void queue_run(struct stream *stream, const struct event *until, int32_t timeout_ms) {
    static uint64_t seen;
    require(timeout_ms > 0 || timeout_ms == FOR_EVER, ACL_BAD_PARAMETER,
            "timeout is %d, neither positive nor -1", timeout_ms);
    double end_ms = timeout_ms == FOR_EVER ? INFINITY : now_ms() + timeout_ms;
    while (!queue_poll(stream, until)) {
        if (now_ms() >= end_ms)
            fail(until ? RT_EVENT_SYNC_TIMEOUT : RT_SYNC_TIMEOUT,
                 "the timeout has passed, and a collective still waits");
        links_await_news(&seen, fmin(end_ms, end_of_patience_ms()));
    }
}

void queue_serve_peers(struct card *card) {
    running_card = card;
    for (struct stream *stream = card->streams; stream && !card->fault; stream = stream->next)
        for (size_t i = stream->done; i < stream->count; i++) {
            const struct task *task = &stream->tasks[i];
            if (!is_collective(task) || !task->kernel->meeting->is_awaited(task->kernel)) continue;
            while (stream->done <= i && advance(stream)) continue;
            if (stream->done <= i) break;
        }
}

void queue_count_sync(struct card *card, const char *what) {
    bool overlapped = queue_has_work(card);
    ledger_add(TOTAL_SYNCS, 1);
    ledger_add(TOTAL_OVERLAPPED_SYNCS, overlapped);
    ledger_trace("sync %s%s", what, overlapped ? " overlapped" : "");
    // Once the host has seen one result, the card may already be writing the next.
    for (const struct stream *stream = card->streams; stream; stream = stream->next)
        for (size_t i = stream->done; i < stream->count; i++)
            spoil_if_copied_to_host(card, &stream->tasks[i]);
}

bool queue_has_work(const struct card *card) {
    for (const struct stream *stream = card->streams; stream; stream = stream->next)
        for (size_t i = stream->done; i < stream->count; i++)
            if (stream->tasks[i].kind <= TASK_FILL) return true;
    return false;
}

bool queue_uses_graph(const struct card *card, const struct graph *graph) {
    for (const struct stream *stream = card->streams; stream; stream = stream->next)
        for (size_t i = stream->done; i < stream->count; i++)
            if (stream->tasks[i].graph == graph) return true;
    return false;
}

bool queue_uses_communicator(const struct card *card, const void *communicator) {
    for (const struct stream *stream = card->streams; stream; stream = stream->next)
        for (size_t i = stream->done; i < stream->count; i++)
            if (stream->tasks[i].kernel && stream->tasks[i].kernel->communicator == communicator) return true;
    return false;
}
