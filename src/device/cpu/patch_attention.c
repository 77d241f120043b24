/* Attention among a picture's patches. A task is some queries of one head. It goes through the keys a block
 * at a time, so it never holds more scores than one block's for one panel, and a query's bits depend neither
 * on the others nor on the threads. */
#include <float.h>
#include <math.h>
#include <stdalign.h>

#include "device/cpu/internal.h"

enum {
    TASK_QUERIES = 384, /* they stay in the second-level cache, with their totals */
    MIN_TASK_QUERIES = 96,
    TASKS_PER_THREAD = 4,
    MAX_PANELS = TASK_QUERIES / 16,
    MAX_OFFSETS = 2 * MAX_GRID_SIDE - 1,
};

/* One thread's. A task touches only the start of each array. */
struct patch_scratch {
    alignas(CACHE_LINE) float scores[MAX_OFFSETS * MAX_PANEL_QUERIES];
    alignas(CACHE_LINE) uint32_t keys[MAX_OFFSETS * MAX_PATCH_HEAD_SIZE];
    alignas(CACHE_LINE) uint32_t values[(KEY_BLOCK + 1) * MAX_PATCH_HEAD_SIZE];
    alignas(CACHE_LINE) uint32_t queries[TASK_QUERIES * MAX_PATCH_HEAD_SIZE];
    alignas(CACHE_LINE) float totals[TASK_QUERIES * MAX_PATCH_HEAD_SIZE];
    alignas(CACHE_LINE) float terms[TASK_QUERIES * 2 * MAX_GRID_SIDE];
    struct query_panel panels[MAX_PANELS];
};

struct patch_job {
    const struct patch_attention_op *op;
    const struct patch_kernel *kernel;
    struct patch_scratch *threads;
    int words; /* of a query or a key */
    int task_queries, head_tasks;
};

struct patch_task {
    const struct patch_job *job;
    struct patch_scratch *scratch;
    int sequence, head;
    int first, count, panel_count; /* of the queries that are asked for */
};

bool cpu_reserve_patches(struct cpu_device *cpu, ud_error *error) {
    cpu->patches =
        arena_alloc(&cpu->scratch, thread_pool_size(cpu->pool), sizeof *cpu->patches, "attention", error);
    return cpu->patches != NULL;
}

enum patch_part { QUERIES, KEYS, VALUES };

static struct patch_rows rows_of(const struct patch_task *task, enum patch_part part, int first, int count) {
    const struct patch_attention_op *op = task->job->op;
    const float *row = buffer_row(op->qkv, task->sequence * op->length + first);
    return (struct patch_rows){row + (part * op->heads + task->head) * op->head_size, op->qkv->stride, count,
                               op->head_size};
}

/* The lanes past the last query repeat it. */
static int query_at(const struct patch_task *task, int panel, int lane) {
    return task->job->op->first_query + task->first +
           MIN(panel * task->job->kernel->columns + lane, task->count - 1);
}

static void load_panel(const struct patch_task *task, int index) {
    const struct patch_job *job = task->job;
    struct patch_scratch *scratch = task->scratch;
    struct query_panel *panel = &scratch->panels[index];
    const int columns = job->kernel->columns, size = job->op->head_size;
    panel->queries = scratch->queries + index * columns * job->words;
    panel->totals = memset(scratch->totals + index * columns * size, 0, sizeof(float) * columns * size);
    panel->terms = scratch->terms + index * columns * 2 * job->op->grid_side;
    for (int lane = 0; lane < columns; lane++) {
        const struct patch_rows query = rows_of(task, QUERIES, query_at(task, index, lane), 1);
        panel->scales[lane] = job->kernel->encode_rows(&query, scratch->keys);
        panel->maxima[lane] = -FLT_MAX;
        panel->sums[lane] = 0;
        for (int i = 0; i < job->words; i++) panel->queries[i * columns + lane] = scratch->keys[i];
    }
}

/* Scores every offset along one axis, and gives each query those from its own place. */
static void load_terms(const struct patch_task *task, int axis) {
    const struct patch_job *job = task->job;
    struct patch_scratch *scratch = task->scratch;
    const int columns = job->kernel->columns, side = job->op->grid_side, count = 2 * side - 1;
    const struct patch_rows offsets = {buffer_row(job->op->offsets, axis * count), job->op->offsets->stride,
                                       count, job->op->head_size};
    const float scale = job->kernel->encode_rows(&offsets, scratch->keys);
    for (int index = 0; index < task->panel_count; index++) {
        float *terms = scratch->panels[index].terms + axis * side * columns;
        job->kernel->score(scratch->keys, count, job->words, scale, &scratch->panels[index], scratch->scores);
        for (int lane = 0; lane < columns; lane++) {
            const int query = query_at(task, index, lane), place = axis ? query % side : query / side;
            for (int key = 0; key < side; key++)
                terms[key * columns + lane] = scratch->scores[(place - key + side - 1) * columns + lane];
        }
    }
}

/* A head's keys and values lie a whole row apart, where the processor does not look for them. */
static void prefetch_keys(const struct patch_task *task, int first, int end) {
    for (int key = first; key < MIN(end, task->job->op->length); key++) {
        for (enum patch_part part = KEYS; part <= VALUES; part++) {
            const struct patch_rows row = rows_of(task, part, key, 1);
            for (size_t at = 0; at < row.size * sizeof(float); at += CACHE_LINE)
                __builtin_prefetch((const char *)row.first + at, 0, 2);
        }
    }
}

static void attend_block(const struct patch_task *task, int first, int count) {
    const struct patch_attention_op *op = task->job->op;
    const struct patch_kernel *kernel = task->job->kernel;
    struct patch_scratch *scratch = task->scratch;
    const struct patch_rows keys = rows_of(task, KEYS, first, count),
                            given = rows_of(task, VALUES, first, count);
    const float scale = kernel->encode_rows(&keys, scratch->keys) / sqrtf((float)op->head_size);
    const struct value_block values = {scratch->values, kernel->encode_values(&given, scratch->values), count,
                                       op->head_size};
    const int share = DIV_UP(KEY_BLOCK, task->panel_count);
    for (int index = 0; index < task->panel_count; index++) {
        struct query_panel *panel = &scratch->panels[index];
        prefetch_keys(task, first + count + index * share, first + count + (index + 1) * share);
        kernel->score(scratch->keys, count, task->job->words, scale, panel, scratch->scores);
        if (op->offsets) kernel->add_terms(scratch->scores, first, count, op->grid_side, panel->terms);
        kernel->absorb(scratch->scores, &values, panel);
    }
}

static void write_output(const struct patch_task *task) {
    const struct patch_attention_op *op = task->job->op;
    const int columns = task->job->kernel->columns;
    for (int query = 0; query < task->count; query++) {
        const struct query_panel *panel = &task->scratch->panels[query / columns];
        const float *totals = panel->totals + query % columns, factor = 1 / panel->sums[query % columns];
        float *out = buffer_row(op->out, task->sequence * op->query_count + task->first + query) +
                     task->head * op->head_size;
        for (int i = 0; i < op->head_size; i++) out[i] = totals[i * columns] * factor;
    }
}

static void run_task(void *context, int number, int thread) {
    const struct patch_job *job = context;
    const struct patch_attention_op *op = job->op;
    struct patch_task task = {.job = job,
                              .scratch = &job->threads[thread],
                              .sequence = number / job->head_tasks / op->heads,
                              .head = number / job->head_tasks % op->heads,
                              .first = number % job->head_tasks * job->task_queries};
    task.count = MIN(job->task_queries, op->query_count - task.first);
    task.panel_count = DIV_UP(task.count, job->kernel->columns);
    for (int index = 0; index < task.panel_count; index++) load_panel(&task, index);
    for (int axis = 0; op->offsets && axis < 2; axis++) load_terms(&task, axis);

    /* Even blocks, in whole tiles of any level. */
    const int block = ROUND_UP(DIV_UP(op->length, DIV_UP(op->length, KEY_BLOCK)), MAX_TILE_ROWS);
    for (int first = 0; first < op->length; first += block)
        attend_block(&task, first, MIN(block, op->length - first));
    write_output(&task);
}

void cpu_attend_patches(struct device *device, const struct patch_attention_op *op) {
    struct cpu_device *cpu = cpu_of(device);
    const struct cpu_kernels *kernels = &cpu->kernels;
    const struct patch_kernel *kernel =
        cpu->rounds_inputs && kernels->pair_patches.columns ? &kernels->pair_patches : &kernels->patches;
    const int heads = op->sequences * op->heads;
    const int wanted = DIV_UP(thread_pool_size(cpu->pool) * TASKS_PER_THREAD, heads);
    const int tasks =
        MAX(DIV_UP(op->query_count, TASK_QUERIES), MIN(wanted, op->query_count / MIN_TASK_QUERIES));
    struct patch_job job = {.op = op,
                            .kernel = kernel,
                            .threads = cpu->patches,
                            .words = DIV_UP(op->head_size, kernel->word_values),
                            .task_queries = ROUND_UP(DIV_UP(op->query_count, tasks), kernel->columns)};
    job.head_tasks = DIV_UP(op->query_count, job.task_queries);
    thread_pool_run(cpu->pool, heads * job.head_tasks, run_task, &job);
}
