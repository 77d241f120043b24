/* Packs a matrix at load, on every thread, straight from the checkpoint. */
#include "device/cpu/matrix.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "checkpoint/tensor_read.h"
#include "device/cpu/code_panel.h"
#include "device/cpu/input.h"
#include "device/cpu/panel.h"

struct pack_job {
    const struct cpu_device *cpu;
    const struct device_matrix *matrix;
    const struct matrix_part *part;
    const struct tensor *tensor;
    int group;
    char *scratch; /* per thread: a panel's rows as the packer takes them, and as they are stored */
    size_t row_bytes, scratch_bytes;
    const char *ones; /* a prepared row of them, if static inputs have a zero point */
    atomic_bool failed;
    ud_error *error;
};

/* The kernels multiply static inputs as they are, so their zero point's share goes into the bias. */
static void fold_input_zero(const struct pack_job *job, int panel, int thread) {
    const struct matrix_part *part = job->part;
    const struct rounding rounding = part->inputs[job->group].rounding;
    float sums[MAX_PANEL_COLUMNS], *bias = part_bias(part, job->group, panel);
    struct tile tile = {
        .input = job->ones, .panel = part_panel(job->matrix, part, job->group, panel), .out = sums};
    code_panel_open(&part->codes, &tile, 1, cpu_thread_scratch(job->cpu, thread))(&tile, 1);
    for (int column = 0; column < part->columns; column++)
        bias[column] -= sums[column] * rounding.zero * rounding.scale;
}

/* A column becomes words as an input row does. `scratch` has room for all the columns' words. */
static void pack_pairs(const struct matmul_kernel *kernel, void *panel, const float *weights, int depth,
                       uint32_t *scratch) {
    const int words = pair_run_words(depth);
    for (size_t column = 0; column < (size_t)kernel->layout.columns; column++)
        kernel->prepare(weights + column * depth, depth, scratch + column * words);
    panel_pack(&kernel->layout, panel, scratch, words);
}

static void pack_panel(void *context, int panel, int thread) {
    struct pack_job *job = context;
    const struct matrix_part *part = job->part;
    const struct tensor *tensor = job->tensor;
    const int first = panel * part->columns, count = MIN(part->columns, part->rows - first);
    char *rows = job->scratch + thread * job->scratch_bytes, *stored = rows + part->columns * job->row_bytes;
    if (atomic_load_explicit(&job->failed, memory_order_relaxed)) return;

    ud_error error;
    if (part->floats
            ? !tensor_read_finite(tensor, first, count, part->floats->layout.dtype, rows, stored, &error)
            : !tensor->quantization->read_codes(tensor, first, count, rows, &error)) {
        if (!atomic_exchange(&job->failed, true)) *job->error = error;
        return;
    }
    memset(rows + count * job->row_bytes, 0, (part->columns - count) * job->row_bytes);
    char *out = part_panel(job->matrix, part, job->group, panel);
    if (part->floats && part->floats->layout.pair_runs)
        pack_pairs(part->floats, out, (const float *)rows, job->matrix->depth, (uint32_t *)stored);
    else if (part->floats)
        panel_pack(&part->floats->layout, out, rows, job->matrix->depth);
    else
        code_panel_pack(&part->codes, out, rows);
    if (job->ones) fold_input_zero(job, panel, thread);
}

/* `out` has room for the prepared row, and then for the floats. */
static void prepare_ones(const struct pack_job *job, char *out) {
    const int depth = job->matrix->depth;
    const struct part_input input = {.sources = job->part->inputs[job->group].sources, .rounding.scale = 1};
    float *ones = (float *)(out + input_stride(job->part, depth));
    for (int i = 0; i < depth; i++) ones[i] = 1;
    input_prepare(job->part, &input, ones, depth, cpu_thread_scratch(job->cpu, 0), out);
}

static bool pack_weights(struct pack_job *job) {
    const struct matrix_part *part = job->part;
    const size_t depth = job->matrix->depth, threads = thread_pool_size(job->cpu->pool);
    job->row_bytes = part->floats ? depth * dtype_size(part->floats->layout.dtype)
                                  : quant_row_bytes(&part->codes.format, depth);
    job->scratch_bytes = part->columns * (job->row_bytes + (part->floats ? (depth + 1) * sizeof(float) : 0));
    job->scratch =
        malloc(threads * job->scratch_bytes + input_stride(part, (int)depth) + depth * sizeof(float));
    if (!job->scratch) return FAIL_MEMORY(job->error, job->tensor->name);
    if (part->inputs[job->group].rounding.zero != 0) {
        char *ones = job->scratch + threads * job->scratch_bytes;
        prepare_ones(job, ones);
        job->ones = ones;
    }
    thread_pool_run(job->cpu->pool, DIV_UP(part->rows, part->columns), pack_panel, job);
    free(job->scratch);
    return !atomic_load(&job->failed);
}

static bool load_part(struct cpu_device *cpu, struct device_matrix *matrix, int index,
                      const struct matrix_source *source, ud_error *error) {
    struct matrix_part *part = &matrix->parts[index];
    const struct tensor *tensor = source->weights[index], *bias = source->biases[index];
    if (!input_plan(matrix, index, source, &cpu->weights, error)) return false;
    if (!part->bias && (bias || part->inputs[source->group].rounding.zero != 0)) {
        part->bias = arena_alloc(&cpu->weights, matrix->group_count,
                                 ROUND_UP(part->rows, BAND) * sizeof(float), tensor->name, error);
        if (!part->bias) return false;
    }
    if (bias && !tensor_read_floats(bias, part_bias(part, source->group, 0), error)) return false;
    return pack_weights(&(struct pack_job){.cpu = cpu,
                                           .matrix = matrix,
                                           .part = part,
                                           .tensor = tensor,
                                           .group = source->group,
                                           .error = error});
}

static struct matrix_part choose_kernel(const struct cpu_device *cpu, const struct matrix_source *source,
                                        const struct tensor *tensor) {
    const struct cpu_kernels *kernels = &cpu->kernels;
    const bool pairs = cpu->rounds_inputs && kernels->pair_matmul.multiply && source->use == MATRIX_LINEAR &&
                       source->dtype != DTYPE_F32;
    struct matrix_part part = {.rows = (int)tensor->rows};
    if (tensor->quantization && !source->precise) {
        part.codes = code_layout_choose(kernels, &tensor->quantization->format, (int)tensor->columns);
        part.columns = part.codes.kernel->columns;
        part.tile_rows = part.codes.kernel->tile_rows;
        part.panel_bytes = part.codes.bytes;
    } else {
        part.floats = pairs ? &kernels->pair_matmul : &kernels->matmul[source->dtype];
        part.columns = part.floats->layout.columns;
        part.tile_rows = part.floats->tile_rows;
        part.panel_bytes = panel_bytes(&part.floats->layout, (int)tensor->columns);
    }
    return part;
}

static void place_stacked(struct device_matrix *matrix) {
    for (int i = 0, outputs = 0; i < matrix->part_count; outputs += matrix->parts[i++].rows) {
        struct matrix_part *part = &matrix->parts[i];
        const int panels = DIV_UP(part->rows, part->columns);
        part->first_output = outputs;
        part->first_band = matrix->band_count;
        part->band_panels = 1;
        part->offset = matrix->group_bytes;
        part->band_stride = part->panel_bytes;
        matrix->band_count += panels;
        matrix->group_bytes += panels * part->panel_bytes;
    }
}

static void place_gated(struct device_matrix *matrix) {
    struct matrix_part *gate = &matrix->parts[0], *up = &matrix->parts[1];
    gate->band_panels = BAND / gate->columns;
    up->band_panels = BAND / up->columns;
    up->offset = gate->band_panels * gate->panel_bytes;
    gate->band_stride = up->band_stride = up->offset + up->band_panels * up->panel_bytes;
    matrix->band_count = DIV_UP(gate->rows, BAND);
    matrix->group_bytes = matrix->band_count * gate->band_stride;
}

static struct device_matrix *new_matrix(struct cpu_device *cpu, const struct matrix_source *source,
                                        ud_error *error) {
    const char *name = source->weights[0]->name;
    struct device_matrix *matrix = arena_alloc(&cpu->weights, 1, sizeof *matrix, name, error);
    if (!matrix) return NULL;
    matrix->activation = source->activation;
    matrix->group_count = source->group_count;
    matrix->depth = (int)source->weights[0]->columns;
    for (int i = 0; i < MAX_MATRIX_PARTS && source->weights[i]; matrix->part_count = ++i) {
        struct matrix_part *part = &matrix->parts[i];
        *part = choose_kernel(cpu, source, source->weights[i]);
        part->inputs = arena_alloc(&cpu->weights, matrix->group_count, sizeof *part->inputs, name, error);
        if (!part->inputs) return NULL;
    }
    (matrix->activation.kind == ACTIVATION_NONE ? place_stacked : place_gated)(matrix);
    matrix->panels = arena_alloc(&cpu->weights, matrix->group_count, matrix->group_bytes, name, error);
    return matrix->panels && cpu_note_matrix(cpu, matrix, error) ? matrix : NULL;
}

bool cpu_load_matrix(struct device *device, const struct matrix_source *source, struct device_matrix **matrix,
                     ud_error *error) {
    struct cpu_device *cpu = cpu_of(device);
    if (source->group == 0 && !(*matrix = new_matrix(cpu, source, error))) return false;
    for (int i = 0; i < MAX_MATRIX_PARTS && source->weights[i]; i++)
        if (!load_part(cpu, *matrix, i, source, error)) return false;
    return true;
}

struct embed_job {
    const struct cpu_kernels *kernels;
    float scale;
    const struct device_matrix *table;
    const int32_t *tokens;
    const struct device_buffer *out;
};

/* A tied head and the embedding are one packed matrix, so a token's row is picked out of its panel. */
static void embed_row(void *context, int row, int thread) {
    (void)thread;
    const struct embed_job *job = context;
    const struct device_matrix *table = job->table;
    const struct matrix_part *part = table->parts;
    int token = job->tokens[row];
    while (token >= part->rows) token -= part++->rows;

    const char *panel = part_panel(table, part, 0, token / part->columns);
    float *out = buffer_row(job->out, row);
    if (part->floats)
        panel_read_column(&part->floats->layout, panel, token % part->columns, table->depth, out);
    else
        code_panel_read_column(&part->codes, panel, token % part->columns, part->inputs->sources, out);
    if (job->scale != 1) job->kernels->scale(out, out, job->scale, table->depth);
}

void cpu_embed(struct device *device, const struct batch *batch, const struct device_matrix *table,
               float scale, struct device_buffer *out) {
    struct embed_job job = {&cpu_of(device)->kernels, scale, table, batch->tokens, out};
    cpu_for_rows(cpu_of(device), batch->row_count, table->depth, embed_row, &job);
}
