/* Loads a matrix: every thread packs panels into pinned memory, while the ones before are being copied. */
#include "device/cuda/module/matrix.h"

#include <stdatomic.h>

#include "checkpoint/tensor_read.h"
#include "device/cuda/module/operations.h"

enum { TASK_OUTPUTS = 32 };

static int part_count(const struct matrix_source *source) {
    int count = 0;
    while (count < MAX_MATRIX_PARTS && source->weights[count]) count++;
    return count;
}

/* Where a part's row goes, if `start` outputs come before the part. */
static int packed_row(const struct packed_matrix *matrix, int part, int start, int row) {
    return matrix->paired ? row / HALF_PANEL * PANEL + part * HALF_PANEL + row % HALF_PANEL : start + row;
}

static int panel_outputs(const struct packed_matrix *matrix) {
    return matrix->paired ? HALF_PANEL : PANEL;
}

static struct device_matrix *new_matrix(struct gpu *gpu, const struct matrix_source *source) {
    const bool gated = source->activation.kind != ACTIVATION_NONE;
    if (source->precise && part_count(source) > 1)
        work_refuse(&gpu->notes, "a product in float32 has several parts");
    struct device_matrix *matrix = gpu_allocate_handle(gpu, sizeof *matrix);
    if (!matrix) return NULL;
    *matrix = (struct device_matrix){
        .packed = {.dtype = gpu->dtype, .paired = gated || source->precise, .activation = source->activation},
        .use = source->use,
        .depth = (int)source->weights[0]->columns,
        .groups = source->group_count,
        .precise = source->precise};
    struct packed_matrix *packed = &matrix->packed;
    const int32_t *order = form_choose(gpu, source, packed);
    for (int part = 0; part < (gated ? 1 : part_count(source)); part++)
        packed->outputs += (int)source->weights[part]->rows;
    packed->panels = DIV_UP(packed->outputs, panel_outputs(packed));
    packed->chunks = DIV_UP(matrix->depth, chunk_columns(packed->form));

    const size_t panels = (size_t)matrix->groups * packed->panels;
    packed->weights = gpu_allocate(gpu, panels * panel_weight_bytes(packed));
    if (packed->form != FORM_FLOATS) packed->scales = gpu_allocate(gpu, panels * panel_scale_bytes(packed));
    if (order && (matrix->order = gpu_allocate(gpu, matrix->depth * sizeof *order)))
        gpu_upload(gpu, matrix->order, order, matrix->depth * sizeof *order);
    gpu->notes.matrix_bytes += (double)(panels * (panel_weight_bytes(packed) + panel_scale_bytes(packed)));
    return matrix;
}

struct pack_job {
    const struct device_matrix *matrix;
    const struct matrix_source *source;
    struct packed_matrix staged; /* the panels from `first_panel` on */
    int first_panel, task_panels;
    char *scratch;
    size_t scratch_bytes; /* for each thread: rows as they are stored, and then converted */
    atomic_bool failed;
    ud_error *error;
};

/* A float32 becomes the nearest 16-bit value, and what that lacks. */
static void pack_precise(const struct packed_matrix *staged, int row, const float *values, int depth) {
    const size_t upper = (size_t)row * padded_depth(staged),
                 lower = upper + (size_t)HALF_PANEL * padded_depth(staged);
    for (int i = 0; i < depth; i++) {
        dtype_set(staged->dtype, staged->weights, upper + i, values[i]);
        dtype_set(staged->dtype, staged->weights, lower + i,
                  values[i] - dtype_get(staged->dtype, staged->weights, upper + i));
    }
}

static bool pack_part(const struct pack_job *job, int part, int start, int first, int count, char *scratch,
                      ud_error *error) {
    const struct tensor *tensor = job->source->weights[part];
    const struct quantization *quantization = tensor->quantization;
    const struct packed_matrix *staged = &job->staged;
    const int depth = job->matrix->depth;
    const enum dtype dtype = job->matrix->precise ? DTYPE_F32 : staged->dtype;
    char *converted = scratch + job->scratch_bytes / 2;
    if (staged->form != FORM_FLOATS && quantization->column_order && !job->matrix->order)
        return FAIL(error, UD_ERR_UNSUPPORTED,
                    "tensor %s has reordered columns, and the first expert's had none", tensor->name);
    if (staged->form == FORM_FLOATS
            ? !tensor_read_finite(tensor, first, count, dtype, converted, scratch, error)
            : !quantization->read_codes(tensor, first, count, scratch, error))
        return false;
    for (int i = 0; i < count; i++) {
        const int row = packed_row(staged, part, start, first + i) - job->first_panel * PANEL;
        const void *values = converted + (size_t)i * depth * dtype_size(dtype);
        if (staged->form != FORM_FLOATS)
            form_pack_codes(staged, row, &quantization->format,
                            quant_row_at(&quantization->format, depth, scratch, i), depth);
        else if (job->matrix->precise)
            pack_precise(staged, row, values, depth);
        else
            form_pack_floats(staged, row, values, depth);
    }
    return true;
}

static void pack_task(void *context, int task, int thread) {
    struct pack_job *job = context;
    const struct packed_matrix *staged = &job->staged;
    const size_t first_panel = (size_t)task * job->task_panels,
                 panels = MIN((size_t)job->task_panels, staged->panels - first_panel);
    memset(staged->weights + first_panel * panel_weight_bytes(staged), 0,
           panels * panel_weight_bytes(staged));
    memset((char *)staged->scales + first_panel * panel_scale_bytes(staged), 0,
           panels * panel_scale_bytes(staged));

    const int first = (job->first_panel + (int)first_panel) * panel_outputs(staged);
    for (int part = 0, start = 0; part < part_count(job->source); part++) {
        const int rows = (int)job->source->weights[part]->rows;
        const int from = MAX(first - start, 0), to = MIN(first + TASK_OUTPUTS - start, rows);
        ud_error error;
        if (from < to && !atomic_load(&job->failed) &&
            !pack_part(job, part, start, from, to - from, job->scratch + thread * job->scratch_bytes,
                       &error) &&
            !atomic_exchange(&job->failed, true))
            *job->error = error;
        if (!staged->paired) start += rows;
    }
}

static bool reserve_scratch(struct gpu *gpu, struct pack_job *job) {
    size_t row_bytes = job->matrix->depth * sizeof(float);
    for (int part = 0; part < part_count(job->source); part++) {
        const struct quantization *quantization = job->source->weights[part]->quantization;
        if (quantization)
            row_bytes = MAX(row_bytes, quant_row_bytes(&quantization->format, job->matrix->depth));
    }
    job->scratch_bytes = 2 * row_bytes * TASK_OUTPUTS;
    const bool reserved = buffer_reserve(&gpu->packing, job->scratch_bytes * thread_pool_size(gpu->pool));
    if (!reserved) buffer_free(&gpu->packing);
    job->scratch = gpu->packing.data;
    return reserved || FAIL_MEMORY(&gpu->notes.failure, "packing a matrix");
}

static void load_weights(struct gpu *gpu, const struct device_matrix *matrix,
                         const struct matrix_source *source) {
    const struct packed_matrix *packed = &matrix->packed;
    const size_t weight_bytes = panel_weight_bytes(packed), scale_bytes = panel_scale_bytes(packed);
    struct pack_job job = {matrix, source, *packed, .task_panels = TASK_OUTPUTS / panel_outputs(packed),
                           .error = &gpu->notes.failure};
    const int tasks_at_once = (int)MAX(STAGING_BYTES / (job.task_panels * (weight_bytes + scale_bytes)), 1);
    if (!reserve_scratch(gpu, &job)) return;
    for (; job.first_panel < packed->panels; job.first_panel += job.staged.panels) {
        const size_t panels = job.staged.panels =
            MIN(tasks_at_once * job.task_panels, packed->panels - job.first_panel);
        const size_t first = (size_t)source->group * packed->panels + job.first_panel;
        if (!(job.staged.weights = gpu_stage(gpu, panels * (weight_bytes + scale_bytes)))) return;
        job.staged.scales = job.staged.weights + panels * weight_bytes;
        thread_pool_run(gpu->pool, DIV_UP(job.staged.panels, job.task_panels), pack_task, &job);
        gpu_send(gpu, packed->weights + first * weight_bytes, job.staged.weights, panels * weight_bytes);
        if (scale_bytes)
            gpu_send(gpu, (char *)packed->scales + first * scale_bytes, job.staged.scales,
                     panels * scale_bytes);
    }
}

static void load_bias(struct gpu *gpu, struct device_matrix *matrix, const struct matrix_source *source) {
    struct packed_matrix *packed = &matrix->packed;
    const size_t rows = (size_t)packed->panels * PANEL;
    if (!packed->bias) packed->bias = gpu_allocate(gpu, matrix->groups * rows * sizeof(float));
    float *staged = gpu_stage(gpu, 2 * rows * sizeof *staged);
    if (!staged) return;
    float *stored = (float *)memset(staged, 0, rows * sizeof *staged) + rows;
    for (int part = 0, start = 0; part < part_count(source); start += (int)source->weights[part++]->rows) {
        if (!source->biases[part]) continue;
        if (!tensor_read_floats(source->biases[part], stored, &gpu->notes.failure)) return;
        for (int row = 0; row < (int)source->weights[part]->rows; row++)
            staged[packed_row(packed, part, start, row)] = stored[row];
    }
    gpu_send(gpu, packed->bias + source->group * rows, staged, rows * sizeof *staged);
}

static bool load_matrix(struct device *device, const struct matrix_source *source,
                        struct device_matrix **matrix, ud_error *error) {
    struct gpu *gpu = gpu_of(device);
    bool biased = false;
    for (int part = 0; part < MAX_MATRIX_PARTS; part++) biased |= source->biases[part] != NULL;
    if (source->group == 0) *matrix = new_matrix(gpu, source);
    if (*matrix && !gpu_failed(gpu)) load_weights(gpu, *matrix, source);
    if (*matrix && biased) load_bias(gpu, *matrix, source);
    return gpu_take_failure(gpu, error);
}

void gpu_add_matrices(struct device_ops *ops) {
    ops->load_matrix = load_matrix;
}
