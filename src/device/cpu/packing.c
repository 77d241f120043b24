#include "device/cpu/packing.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "checkpoint/tensor_read.h"
#include "device/cpu/code_panel.h"
#include "device/cpu/input.h"
#include "device/cpu/panel.h"

struct pack_job {
    struct cpu_device *cpu;
    const struct device_matrix *matrix;
    const struct matrix_source *source;
    char *scratch; /* per thread: a panel's rows as the packer takes them, and then spare room */
    size_t rows_bytes, scratch_bytes;
    char *ones[MAX_MATRIX_PARTS]; /* a prepared row of them, if static inputs have a zero point */
    atomic_bool failed;
    ud_error *error;
};

/* One panel on its way. */
struct pack_task {
    const struct pack_job *job;
    const struct matrix_part *part;
    const struct tensor *tensor;
    int panel, thread;
    char *rows, *spare;
    struct arena *arena;
};

static size_t row_bytes(const struct matrix_part *part, size_t depth) {
    return part->floats ? depth * dtype_size(part->floats->layout.dtype)
                        : quant_row_bytes(&part->codes.format, depth);
}

static bool read_rows(const struct pack_task *task, ud_error *error) {
    const struct matrix_part *part = task->part;
    const struct tensor *tensor = task->tensor;
    const int first = task->panel * part->columns, count = MIN(part->columns, part->rows - first);
    const size_t bytes = row_bytes(part, tensor->columns);
    memset(task->rows + count * bytes, 0, (part->columns - count) * bytes);
    return part->floats ? tensor_read_finite(tensor, first, count, part->floats->layout.dtype, task->rows,
                                             task->spare, error)
                        : tensor->quantization->read_codes(tensor, first, count, task->rows, error);
}

/* A column becomes words as an input row does. `scratch` has room for all the columns' words. */
static void pack_pairs(const struct matmul_kernel *kernel, void *panel, const float *weights, int depth,
                       uint32_t *scratch) {
    const int words = pair_run_words(depth);
    for (size_t column = 0; column < (size_t)kernel->layout.columns; column++)
        kernel->prepare(weights + column * depth, depth, scratch + column * words);
    panel_pack(&kernel->layout, panel, scratch, words);
}

/* Its size is known only once it is made. The plain panel passes through the spare room. */
static bool store_compact(const struct pack_task *task, struct byte_range *out, ud_error *error) {
    const struct matmul_kernel *kernel = task->part->floats;
    const int depth = task->job->matrix->depth;
    panel_pack(&kernel->layout, task->spare, task->rows, depth);
    struct byte_range made = kernel->compact.pack(task->spare, depth, task->rows);
    if (!made.start) made = (struct byte_range){task->spare, task->part->panel_bytes};
    if (!(out->start = arena_alloc(task->arena, 1, made.size, task->tensor->name, error))) return false;
    memcpy(out->start, made.start, out->size = made.size);
    return true;
}

static bool store_panel(const struct pack_task *task, struct byte_range *out, ud_error *error) {
    const struct matrix_part *part = task->part;
    const int depth = task->job->matrix->depth;
    if (part->floats && part->floats->compact.pack) return store_compact(task, out, error);
    out->size = part->panel_bytes;
    if (!(out->start = arena_alloc(task->arena, 1, out->size, task->tensor->name, error))) return false;
    if (part->floats && part->floats->layout.pair_runs)
        pack_pairs(part->floats, out->start, (const float *)task->rows, depth, (uint32_t *)task->spare);
    else if (part->floats)
        panel_pack(&part->floats->layout, out->start, task->rows, depth);
    else
        code_panel_pack(&part->codes, out->start, task->rows);
    return true;
}

/* The kernels multiply static inputs as they are, so their zero point's share goes into the bias. */
static void fold_input_zero(const struct pack_task *task, const char *ones, const char *panel) {
    const struct matrix_part *part = task->part;
    const int group = task->job->source->group;
    const struct rounding rounding = part->inputs[group].rounding;
    float sums[MAX_PANEL_COLUMNS], *bias = part_bias(part, group, task->panel);
    struct tile tile = {.input = ones, .panel = panel, .out = sums};
    code_panel_open(&part->codes, &tile, 1, cpu_thread_scratch(task->job->cpu, task->thread))(&tile, 1);
    for (int column = 0; column < part->columns; column++)
        bias[column] -= sums[column] * rounding.zero * rounding.scale;
}

/* Tasks are in the order in which a product reads the panels, so a thread packs what it will multiply. */
static void pack_panel(void *context, int number, int thread) {
    struct pack_job *job = context;
    const struct device_matrix *matrix = job->matrix;
    const int band = number / matrix->band_panels, in_band = number % matrix->band_panels;
    int index = matrix->part_count - 1;
    while (band < matrix->parts[index].first_band || in_band < matrix->parts[index].earlier_panels) index--;
    const struct matrix_part *part = &matrix->parts[index];
    char *rows = job->scratch + thread * job->scratch_bytes;
    const struct pack_task task = {
        .job = job,
        .part = part,
        .tensor = job->source->weights[index],
        .panel = (band - part->first_band) * part->band_panels + in_band - part->earlier_panels,
        .thread = thread,
        .rows = rows,
        .spare = rows + job->rows_bytes,
        .arena = &job->cpu->panels[thread * job->cpu->nodes + slice_of_band(matrix, job->cpu->nodes, band)],
    };
    if (task.panel * part->columns >= part->rows || atomic_load_explicit(&job->failed, memory_order_relaxed))
        return;

    ud_error error;
    struct byte_range *out = part_panel(matrix, part, job->source->group, task.panel);
    if (!read_rows(&task, &error) || !store_panel(&task, out, &error)) {
        if (!atomic_exchange(&job->failed, true)) *job->error = error;
        return;
    }
    if (job->ones[index]) fold_input_zero(&task, job->ones[index], out->start);
}

static bool prepare_ones(struct pack_job *job, int index) {
    const struct matrix_part *part = &job->matrix->parts[index];
    const struct part_input *own = &part->inputs[job->source->group];
    if (own->rounding.zero == 0) return true;
    const int depth = job->matrix->depth;
    const size_t stride = input_stride(part, depth);
    if (!(job->ones[index] = malloc(stride + depth * sizeof(float)))) return false;
    float *ones = (float *)(job->ones[index] + stride);
    for (int i = 0; i < depth; i++) ones[i] = 1;
    input_prepare(part, &(struct part_input){.sources = own->sources, .rounding.scale = 1}, ones, depth,
                  cpu_thread_scratch(job->cpu, 0), job->ones[index]);
    return true;
}

static void count_bytes(struct cpu_device *cpu, const struct device_matrix *matrix, int group) {
    for (const struct matrix_part *part = matrix->parts; part < matrix->parts + matrix->part_count; part++)
        for (int panel = 0; panel * part->columns < part->rows; panel++) {
            cpu->plain_bytes += part->panel_bytes;
            cpu->stored_bytes += part_panel(matrix, part, group, panel)->size;
        }
    cpu->base.weight_saving = 1 - (double)cpu->stored_bytes / (double)MAX(cpu->plain_bytes, 1);
}

bool packing_run(struct cpu_device *cpu, const struct device_matrix *matrix,
                 const struct matrix_source *source, ud_error *error) {
    struct pack_job job = {.cpu = cpu, .matrix = matrix, .source = source, .error = error};
    size_t spare_bytes = 0;
    bool ready = true;
    for (int i = 0; i < matrix->part_count; i++) {
        const struct matrix_part *part = &matrix->parts[i];
        const size_t bytes = ROUND_UP(part->columns * row_bytes(part, matrix->depth), CACHE_LINE);
        job.rows_bytes = MAX(job.rows_bytes, bytes);
        if (part->floats) spare_bytes = MAX_PANEL_COLUMNS * sizeof(float) * (matrix->depth + 1);
        ready = ready && prepare_ones(&job, i);
    }
    job.scratch_bytes = job.rows_bytes + spare_bytes;
    job.scratch = ready ? aligned_alloc(CACHE_LINE, thread_pool_size(cpu->pool) * job.scratch_bytes) : NULL;
    if (job.scratch) thread_pool_run(cpu->pool, matrix->band_count * matrix->band_panels, pack_panel, &job);
    const bool packed = job.scratch ? !job.failed : FAIL_MEMORY(error, source->weights[0]->name);
    if (packed) count_bytes(cpu, matrix, source->group);
    for (int i = 0; i < matrix->part_count; i++) free(job.ones[i]);
    free(job.scratch);
    return packed;
}
