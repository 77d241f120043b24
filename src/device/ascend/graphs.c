#include "device/ascend/graphs.h"

#include <stdlib.h>

#define WITHOUT_GRAPHS "decode steps are launched without graphs"

struct captured_attention {
    struct attention_task task;
    aclrtTaskGrp group;
    aclrtEvent updated;
};

struct graph {
    bool seen;
    aclmdlRI handle; /* NULL until it is captured */
    struct captured_attention *attention;
    size_t attention_count, attention_capacity;
};

struct graphs {
    aclrtStream update_stream;
    aclrtEvent earlier_work; /* a graph must not be updated while its last replay may still run */
    bool captures;           /* until a capture or a replay has failed */
    bool replays;            /* from the first graph on, until a replay has failed */

    struct device_peers *peers; /* or NULL */
    bool enclosing;             /* between begin_repeat and end_repeat */

    /* Of the capture under way. */
    const struct batch *batch;
    bool spoiled; /* by this batch; a later one may do */

    int max_rows;
    struct graph by_rows[];
};

/* Turns any failure into a log line, unless the card is broken. Returns whether there was one. */
static bool set_failure_aside(struct npu *npu, const char *outcome) {
    ud_error reason;
    if (npu_take_failure(npu, &reason)) return false;
    if (!npu->notes.broken && strcmp(reason.message, npu->graph_obstacle.message) != 0)
        log_line(npu->logger, LOG_INFO, "%s: %s: %s", npu->base.name, outcome, reason.message);
    npu->graph_obstacle = reason;
    return true;
}

/* A card has room for only so many graphs and events, so the graphs that it holds stay in use. */
static void check_capture(struct npu *npu) {
    struct graphs *graphs = npu->graphs;
    if (set_failure_aside(npu, graphs->replays ? "no more decode steps are captured" : WITHOUT_GRAPHS))
        graphs->captures = false;
}

void graphs_reserve(struct npu *npu, int max_rows) {
    max_rows = MIN(max_rows, npu->max_graph_rows);
    if (max_rows == 0 || npu_failed(npu)) return;
    npu->graphs = npu_allocate_host(npu, 1, sizeof *npu->graphs + (max_rows + 1) * sizeof(struct graph));
    if (!npu->graphs) return;
    npu->graphs->max_rows = max_rows;
    if (npu->cann.missing_for_graphs)
        work_refuse(&npu->notes, "%s is not in this CANN release", npu->cann.missing_for_graphs);
    npu->graphs->earlier_work = npu_new_event(npu, ACL_EVENT_SYNC);
    (void)CALL(npu, aclrtCreateStream, &npu->graphs->update_stream);
    npu->graphs->captures = !set_failure_aside(npu, WITHOUT_GRAPHS);
}

static void discard(struct npu *npu, struct graph *graph) {
    if (graph->handle) npu->cann.aclmdlRIDestroy(graph->handle);
    for (size_t i = 0; i < graph->attention_count; i++)
        if (graph->attention[i].updated) npu->cann.aclrtDestroyEvent(graph->attention[i].updated);
    free(graph->attention);
    *graph = (struct graph){.seen = graph->seen};
}

void graphs_free(struct npu *npu) {
    struct graphs *graphs = npu->graphs;
    if (graphs && graphs->update_stream) {
        npu_destroy_stream(npu, &graphs->update_stream);
        for (int rows = 0; rows <= graphs->max_rows; rows++) discard(npu, &graphs->by_rows[rows]);
    }
    npu->graphs = NULL;
}

/* Runs `end` whenever its beginning succeeded, so that the stream is left as it was. */
static void update_attention(struct npu *npu, const struct captured_attention *captured,
                             const struct attention_call *call) {
    if (!CALL(npu, aclmdlRICaptureTaskUpdateBegin, npu->stream, captured->group)) return;
    attention_launch(npu, &captured->task, call);
    npu_check(npu, "aclmdlRICaptureTaskUpdateEnd", npu->cann.aclmdlRICaptureTaskUpdateEnd(npu->stream));
    (void)CALL(npu, aclrtRecordEvent, captured->updated, npu->stream);
}

static bool fits(struct npu *npu, const struct graph *graph, const struct batch *batch) {
    for (size_t i = 0; i < graph->attention_count; i++) {
        const struct attention_task *task = &graph->attention[i].task;
        if (attention_plan(npu, batch, &task->op, task->way).call_count != 1) return false;
    }
    return !npu_failed(npu);
}

/* Whether all ranks have come this far without a failure. If not, all have one. */
static bool all_are_sound(struct npu *npu) {
    if (!peers_agree(npu, npu->graphs->peers, npu_failed(npu)))
        work_refuse(&npu->notes, "another rank cannot use its graph");
    return !npu_failed(npu);
}

/* The graph is queued only once all its updates are, as it would wait for ever for one that is missing. After
 * a failure some of its events may be set, so it can never run again. */
static bool replay(struct npu *npu, const struct graph *graph, const struct batch *batch) {
    const struct captured_attention *const end = graph->attention + graph->attention_count;
    aclrtStream main_stream = npu->stream;
    (void)CALL(npu, aclrtRecordEvent, npu->graphs->earlier_work, main_stream);
    npu->stream = npu->graphs->update_stream;
    (void)CALL(npu, aclrtStreamWaitEvent, npu->stream, npu->graphs->earlier_work);
    (void)CALL(npu, aclrtResetEvent, npu->graphs->earlier_work, npu->stream);
    for (const struct captured_attention *at = graph->attention; at < end; at++)
        update_attention(npu, at, attention_plan(npu, batch, &at->task.op, at->task.way).calls);
    npu->stream = main_stream;

    if (all_are_sound(npu) && !CALL(npu, aclmdlRIExecuteAsync, graph->handle, main_stream) &&
        npu->graphs->peers)
        peers_abandon_if_failed(npu);
    npu->graphs->replays = !set_failure_aside(npu, WITHOUT_GRAPHS);
    npu->graphs->captures &= npu->graphs->replays;
    return npu->graphs->replays;
}

static bool is_plain_decode(const struct batch *batch) {
    return batch->row_count > 0 && batch->row_count == batch->sequence_count && !attention_has_tree(batch);
}

static void end_capture(struct npu *npu, struct graph *graph) {
    npu_check(npu, "aclmdlRICaptureEnd", npu->cann.aclmdlRICaptureEnd(npu->stream, &graph->handle));
    npu->capturing = false;
    npu->rotation.angles = NULL;
    attention_forget_plans(npu);
}

static void begin_capture(struct npu *npu, struct graph *graph, const struct batch *batch) {
    npu->graphs->batch = batch;
    npu->graphs->spoiled = false;
    attention_forget_plans(npu);
    npu->capturing = CALL(npu, aclmdlRICaptureBegin, npu->stream, ACL_MODEL_RI_CAPTURE_MODE_RELAXED);
    if (!all_are_sound(npu) && npu->capturing) {
        end_capture(npu, graph);
        discard(npu, graph);
    }
    check_capture(npu);
}

enum launch { LAUNCH_PLAINLY, LAUNCH_CAPTURED, LAUNCH_REPLAYED, LAUNCH_KINDS };

static enum launch choose_launch(struct npu *npu, const struct batch *batch) {
    struct graphs *graphs = npu->graphs;
    if (npu_failed(npu) || batch->row_count > graphs->max_rows || !is_plain_decode(batch))
        return LAUNCH_PLAINLY;
    struct graph *graph = &graphs->by_rows[batch->row_count];
    const bool seen = graph->seen;
    graph->seen = true;
    npu->rotation.angles = NULL;
    if (graph->handle) return graphs->replays && fits(npu, graph, batch) ? LAUNCH_REPLAYED : LAUNCH_PLAINLY;
    return seen && graphs->captures ? LAUNCH_CAPTURED : LAUNCH_PLAINLY;
}

bool npu_begin_repeat(struct device *device, const struct batch *batch) {
    struct npu *npu = npu_of(device);
    struct graphs *graphs = npu->graphs;
    if (!graphs) return false;
    enum launch launch = choose_launch(npu, batch);
    if (!peers_agree(npu, graphs->peers, (int64_t)batch->row_count * LAUNCH_KINDS + launch))
        launch = LAUNCH_PLAINLY;
    if (launch == LAUNCH_REPLAYED && replay(npu, &graphs->by_rows[batch->row_count], batch)) return true;
    if (launch == LAUNCH_CAPTURED) begin_capture(npu, &graphs->by_rows[batch->row_count], batch);
    graphs->enclosing = true;
    return false;
}

void graphs_note_peers(struct npu *npu, struct device_peers *peers) {
    struct graphs *graphs = npu->graphs;
    if (graphs && graphs->enclosing && (!graphs->peers || peers->size > graphs->peers->size))
        graphs->peers = peers;
}

void graphs_capture_attention(struct npu *npu, const struct attention_task *task,
                              struct attention_plan plan) {
    struct graph *graph = &npu->graphs->by_rows[npu->graphs->batch->row_count];
    npu->graphs->spoiled |= plan.call_count != 1;
    if (npu->graphs->spoiled || npu_failed(npu)) return;
    if (!ARRAY_RESERVE(graph->attention, graph->attention_capacity, graph->attention_count + 1)) {
        error_set_memory(&npu->notes.failure, "a graph");
        return;
    }
    struct captured_attention *captured = &graph->attention[graph->attention_count++];
    *captured = (struct captured_attention){.task = *task};
    if (!CALL(npu, aclrtCreateEventWithFlag, &captured->updated, ACL_EVENT_EXTERNAL) ||
        !CALL(npu, aclrtStreamWaitEvent, npu->stream, captured->updated) ||
        !CALL(npu, aclrtResetEvent, captured->updated, npu->stream) ||
        !CALL(npu, aclmdlRICaptureTaskGrpBegin, npu->stream))
        return;
    attention_launch(npu, task, plan.calls);
    npu_check(npu, "aclmdlRICaptureTaskGrpEnd",
              npu->cann.aclmdlRICaptureTaskGrpEnd(npu->stream, &captured->group));
}

bool npu_end_repeat(struct device *device) {
    struct npu *npu = npu_of(device);
    struct graphs *graphs = npu->graphs;
    if (graphs) graphs->enclosing = false;
    if (!graphs || !npu->capturing) return true;
    struct graph *graph = &graphs->by_rows[graphs->batch->row_count];
    end_capture(npu, graph);
    const bool whole = all_are_sound(npu) && !graphs->spoiled && fits(npu, graph, graphs->batch);
    if (peers_agree(npu, graphs->peers, whole) && whole) return replay(npu, graph, graphs->batch);
    check_capture(npu);
    discard(npu, graph);
    return false;
}
