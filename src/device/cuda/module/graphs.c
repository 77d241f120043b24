/* Decode steps as CUDA graphs, one for each number of rows. Lengths, pages and tokens are read from the
 * step's inputs, so a graph needs no updating. A size runs once as it is, which grows the scratch memory and
 * lets cuBLASLt load its kernels, and is captured the second time. */
#include "device/cuda/module/operations.h"

struct graph {
    bool seen;
    cudaGraphExec_t runnable; /* or NULL */
};

void graphs_reserve(struct gpu *gpu, int max_rows) {
    const int count = MIN(max_rows, gpu->max_graph_rows) + 1;
    gpu->graphs = gpu_allocate_handle(gpu, count * sizeof *gpu->graphs);
    gpu->graph_count = gpu->graphs ? count : 0;
}

void graphs_discard(struct gpu *gpu) {
    for (struct graph *graph = gpu->graphs; graph < gpu->graphs + gpu->graph_count; graph++) {
        if (graph->runnable) cudaGraphExecDestroy(graph->runnable);
        *graph = (struct graph){0};
    }
}

static bool begin_repeat(struct device *device, const struct batch *batch) {
    struct gpu *gpu = gpu_of(device);
    if (gpu_failed(gpu) || batch->row_count == 0 || batch->row_count >= gpu->graph_count) return false;
    struct graph *graph = &gpu->graphs[batch->row_count];
    if (graph->runnable) {
        (void)CALL(gpu, cudaGraphLaunch, graph->runnable, gpu->launcher.stream);
        return true;
    }
    if (graph->seen && !gpu->captures_failed &&
        CALL(gpu, cudaStreamBeginCapture, gpu->launcher.stream, cudaStreamCaptureModeRelaxed))
        gpu->capturing = graph;
    graph->seen = true;
    return false;
}

/* What spoiled one capture would spoil the next, so there are no more. The graphs at hand stay in use. */
static void stop_capturing(struct gpu *gpu) {
    ud_error reason;
    gpu_take_failure(gpu, &reason);
    if (!gpu->notes.broken)
        log_line(gpu->logger, LOG_WARNING, "%s: no more decode steps are captured as graphs: %s",
                 gpu->base.name, reason.message);
    gpu->captures_failed = true;
}

static bool end_repeat(struct device *device) {
    struct gpu *gpu = gpu_of(device);
    struct graph *graph = gpu->capturing;
    if (!graph) return true;
    gpu->capturing = NULL;
    cudaGraph_t captured = NULL;
    gpu_check(gpu, "cudaStreamEndCapture", cudaStreamEndCapture(gpu->launcher.stream, &captured));
    const bool made = CALL(gpu, cudaGraphInstantiate, &graph->runnable, captured, 0);
    if (captured) cudaGraphDestroy(captured);
    if (made) {
        log_line(gpu->logger, LOG_DEBUG, "%s: captured the decode step of %d rows", gpu->base.name,
                 (int)(graph - gpu->graphs));
        (void)CALL(gpu, cudaGraphLaunch, graph->runnable, gpu->launcher.stream);
    } else {
        stop_capturing(gpu);
    }
    return made;
}

void gpu_add_graphs(struct device_ops *ops) {
    ops->begin_repeat = begin_repeat;
    ops->end_repeat = end_repeat;
}
