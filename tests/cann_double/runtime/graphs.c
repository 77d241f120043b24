#include "runtime/graphs.h"

#include "runtime/handles.h"
#include "runtime/ledger.h"
#include "runtime/settings.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum capture_mode { CAPTURE_GLOBAL, CAPTURE_THREAD_LOCAL, CAPTURE_RELAXED };

struct task_group {
    struct graph *graph;
    struct task_group *next;
    const void *handle; // NULL until the group ends
    size_t first, count;
    bool updating;
    size_t updated;
};

struct graph {
    struct card *card;
    int64_t number;
    enum capture_mode mode;
    pthread_t thread;
    bool finished, invalidated;
    struct task *nodes;
    size_t node_count, node_capacity;
    struct task_group *groups; // the latest first
};

int64_t capture_number(const struct graph *graph) {
    return graph->number;
}

static bool on_its_thread(const struct graph *graph) {
    return pthread_equal(graph->thread, pthread_self());
}

static struct task_group *open_group(const struct graph *graph) {
    return graph->groups && !graph->groups->handle ? graph->groups : NULL;
}

static void require_in_capture(bool condition, struct graph *graph, enum status status, const char *rule) {
    graph->invalidated |= !condition;
    require(condition, status, "during a capture, %s", rule);
}

void capture_forbid_sync(const struct card *card) {
    for (const struct stream *stream = card->streams; stream; stream = stream->next)
        if (stream->capture)
            require_in_capture(false, stream->capture, RT_STREAM_CAPTURED,
                               "nothing may be synchronized or queried");
}

void capture_forbid_default_stream(const struct card *card) {
    for (const struct stream *stream = card->streams; stream; stream = stream->next)
        if (stream->capture)
            require_in_capture(false, stream->capture, RT_STREAM_CAPTURED,
                               "the default stream may not be used");
}

void capture_forbid_blocking_call(void) {
    for (int id = 0; id < settings.cards; id++)
        for (const struct stream *stream = card_at(id)->streams; stream; stream = stream->next) {
            struct graph *graph = stream->capture;
            if (!graph) continue;
            bool allowed = graph->mode == CAPTURE_RELAXED ||
                           (graph->mode == CAPTURE_THREAD_LOCAL && !on_its_thread(graph));
            require_in_capture(allowed, graph, RT_CAPTURE_MODE,
                               "this mode allows no blocking copy or memset");
        }
}

static void capture(struct graph *graph, const struct task *task) {
    if (graph->invalidated) fail(RT_CAPTURE_INVALIDATED, "an earlier error invalidated the capture");
    require_in_capture((task->kind == TASK_KERNEL && !task->kernel->meeting) || !open_group(graph), graph,
                       RT_TASK_TYPE, "a task group may hold only operators");
    require_in_capture(task->kind != TASK_COPY || (task->to.allocation && task->from.allocation), graph,
                       RT_BAD_PARAMETER, "host memory must come from aclrtMallocHost");
    require_in_capture(!task->event || task->event->flags == EVENT_EXTERNAL, graph, RT_UNSUPPORTED,
                       "only external events may be used: the double does not model capture across streams");
    task_retain(task);
    graph->nodes = grow(graph->nodes, graph->node_count, &graph->node_capacity, sizeof *task);
    graph->nodes[graph->node_count++] = *task;
}

static void update(struct stream *stream, const struct task *task) {
    struct task_group *group = stream->update;
    require(task->kind == TASK_KERNEL, RT_TASK_TYPE, "a task update may hold only operators");
    require(group->updated < group->count, RT_TASK_GROUP, "the update has more tasks than the group's %zu",
            group->count);
    struct task *node = &group->graph->nodes[group->first + group->updated];
    require(strcmp(node->kernel->name, task->kernel->name) == 0, RT_TASK_GROUP,
            "the group has %s in this place", node->kernel->name);
    group->updated++;
    queue_push(stream, &(struct task){.kind = TASK_UPDATE,
                                      .kernel = task->kernel,
                                      .to = task->to,
                                      .graph = group->graph,
                                      .node = node});
}

void stream_submit(struct stream *stream, const struct task *task) {
    if (stream->capture)
        capture(stream->capture, task);
    else if (stream->update)
        update(stream, task);
    else
        queue_push(stream, task);
}

static void graph_free(struct graph *graph) {
    for (size_t i = 0; i < graph->node_count; i++) task_release(&graph->nodes[i]);
    while (graph->groups) {
        struct task_group *group = graph->groups;
        graph->groups = group->next;
        if (group->handle) handle_close(group->handle);
        free(group);
    }
    free(graph->nodes);
    free(graph);
}

static struct stream *ordinary_stream(const void *handle) {
    struct stream *stream = stream_from(handle);
    require(!stream->capture, RT_STREAM_CAPTURED, "the stream is being captured");
    require(!stream->update, RT_TASK_GROUP, "the stream is in the middle of a task update");
    return stream;
}

static struct stream *captured_stream(const void *handle) {
    struct stream *stream = stream_from(handle);
    require(stream->capture, RT_STREAM_NOT_CAPTURED, "the stream is not being captured");
    return stream;
}

API(aclmdlRICaptureBegin, ON_A_CARD, (const void *handle, int mode), (handle, mode),
    .refusal = RT_UNSUPPORTED) {
    require(handle, RT_BAD_PARAMETER, "the default stream cannot be captured");
    require(mode >= CAPTURE_GLOBAL && mode <= CAPTURE_RELAXED, RT_BAD_PARAMETER, "there is no mode %d", mode);
    struct stream *stream = ordinary_stream(handle);
    stream->capture = allocate(sizeof *stream->capture);
    *stream->capture = (struct graph){.card = stream->card,
                                      .number = aclmdlRICaptureBegin_symbol.calls,
                                      .mode = mode,
                                      .thread = pthread_self()};
}

API(aclmdlRICaptureEnd, ON_A_CARD, (const void *handle, const void **graph_handle), (handle, graph_handle),
    .refusal = RT_CAPTURE_INVALIDATED, .refuses_itself = true) {
    struct stream *stream = captured_stream(handle);
    struct graph *graph = stream->capture;
    require(graph_handle, ACL_BAD_PARAMETER, "modelRI is NULL");
    require(graph->mode == CAPTURE_RELAXED || on_its_thread(graph), RT_CAPTURE_THREAD,
            "a capture must end on the thread that began it");
    stream->capture = NULL;
    bool group_is_open = open_group(graph);
    if (graph->invalidated || group_is_open || api_refusal_is_due()) {
        graph_free(graph);
        require(!group_is_open, RT_TASK_GROUP, "a task group was begun and not ended");
        fail(RT_CAPTURE_INVALIDATED, "the capture was invalidated");
    }
    graph->finished = true;
    *graph_handle = handle_open(HANDLE_GRAPH, graph);
}

API(aclmdlRIExecuteAsync, ON_A_CARD, (const void *graph_handle, const void *handle), (graph_handle, handle)) {
    struct graph *graph = handle_object(HANDLE_GRAPH, graph_handle, "modelRI");
    struct stream *stream = ordinary_stream(handle);
    require(graph->card == stream->card, RT_OTHER_CONTEXT, "the graph is device %d's", graph->card->id);
    for (size_t i = 0; i < graph->node_count; i++)
        require(!graph->nodes[i].event || !graph->nodes[i].event->destroyed, RT_BAD_PARAMETER,
                "the graph uses an event that was destroyed");
    for (size_t i = 0; i < graph->node_count; i++) {
        struct task replayed = graph->nodes[i];
        replayed.graph = graph;
        replayed.node = &graph->nodes[i];
        queue_push(stream, &replayed);
    }
    ledger_trace("replay %zu", graph->node_count);
}

API(aclmdlRIDestroy, ON_A_CARD, (const void *handle), (handle)) {
    struct graph *graph = handle_object(HANDLE_GRAPH, handle, "modelRI");
    if (graph->card->fault) queue_drop_all(graph->card);
    require(!queue_uses_graph(graph->card, graph), RT_BAD_PARAMETER,
            "a replay or an update of the graph is still queued: synchronize first");
    for (const struct task_group *group = graph->groups; group; group = group->next)
        require(!group->updating, RT_TASK_GROUP, "one of the graph's task groups is being updated");
    handle_close(handle);
    graph_free(graph);
}

API(aclmdlRICaptureTaskGrpBegin, ON_A_CARD, (const void *handle), (handle), .refusal = RT_UNSUPPORTED) {
    struct graph *graph = captured_stream(handle)->capture;
    require(!open_group(graph), RT_TASK_GROUP, "a task group is already open");
    struct task_group *group = allocate(sizeof *group);
    *group = (struct task_group){.graph = graph, .next = graph->groups, .first = graph->node_count};
    graph->groups = group;
}

API(aclmdlRICaptureTaskGrpEnd, ON_A_CARD, (const void *handle, const void **group_handle),
    (handle, group_handle), .refuses_itself = true) {
    struct graph *graph = captured_stream(handle)->capture;
    struct task_group *group = open_group(graph);
    require(group, RT_TASK_GROUP, "no task group is open");
    require(group_handle, ACL_BAD_PARAMETER, "handle is NULL");
    group->count = graph->node_count - group->first;
    group->handle = handle_open(HANDLE_TASK_GROUP, group);
    graph->invalidated |= api_refusal_is_due();
    api_refuse_if_due();
    *group_handle = group->handle;
}

API(aclmdlRICaptureTaskUpdateBegin, ON_A_CARD, (const void *handle, const void *group_handle),
    (handle, group_handle), .refusal = RT_UNSUPPORTED) {
    struct stream *stream = ordinary_stream(handle);
    struct task_group *group = handle_object(HANDLE_TASK_GROUP, group_handle, "handle");
    require(group->graph->card == stream->card, RT_OTHER_CONTEXT, "the group is device %d's",
            group->graph->card->id);
    require(group->graph->finished, RT_TASK_GROUP, "the group's graph is still being captured");
    require(!group->updating, RT_TASK_GROUP, "another stream is updating the group");
    group->updating = true;
    group->updated = 0;
    stream->update = group;
}

API(aclmdlRICaptureTaskUpdateEnd, ON_A_CARD, (const void *handle), (handle), .refuses_itself = true) {
    struct stream *stream = stream_from(handle);
    struct task_group *group = stream->update;
    require(group, RT_TASK_GROUP, "no task update was begun on the stream");
    stream->update = NULL;
    group->updating = false;
    api_refuse_if_due();
    require(group->updated == group->count, RT_TASK_GROUP, "the update has %zu tasks, and the group %zu",
            group->updated, group->count);
}
