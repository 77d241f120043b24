/* Packs a matrix at load, on every thread, straight from the checkpoint. */
#include "device/cpu/matrix.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "device/cpu/panel.h"

/* Rows of a source tensor that land in consecutive columns of one panel. */
struct run {
    int part, first_row, count, column;
};

/* Returns how many runs fill the panel. Columns past them stay zero. */
static int panel_runs(const struct device_matrix *matrix, const struct matrix_source *source, int panel,
                      struct run runs[MAX_MATRIX_PARTS]) {
    int first = panel * matrix->panel_outputs, end = MIN(matrix->outputs, first + matrix->panel_outputs);
    if (matrix->activation.kind != ACTIVATION_NONE) {
        runs[0] = (struct run){0, first, end - first, 0};
        runs[1] = (struct run){1, first, end - first, matrix->panel_outputs};
        return 2;
    }
    int count = 0;
    for (int part = 0, start = 0; part < MAX_MATRIX_PARTS && source->weights[part]; part++) {
        int rows = (int)source->weights[part]->rows, from = MAX(first, start), to = MIN(end, start + rows);
        if (from < to) runs[count++] = (struct run){part, from - start, to - from, from - first};
        start += rows;
    }
    return count;
}

struct pack_job {
    const struct device_matrix *matrix;
    const struct matrix_source *source;
    char *scratch;       /* per thread: a panel's rows as stored, then in the kernel's type */
    size_t scratch_half; /* in bytes */
    atomic_bool failed;
    ud_error *error;
};

static void pack_panel(void *context, int panel, int thread) {
    struct pack_job *job = context;
    const struct device_matrix *matrix = job->matrix;
    const struct panel_layout *layout = &matrix->kernel->layout;
    size_t row_bytes = matrix->depth * dtype_size(layout->dtype);
    char *stored = job->scratch + 2 * job->scratch_half * thread, *rows = stored + job->scratch_half;
    if (panel == matrix->panel_count - 1) memset(rows, 0, layout->columns * row_bytes);

    struct run runs[MAX_MATRIX_PARTS];
    for (int i = 0, count = panel_runs(matrix, job->source, panel, runs); i < count; i++) {
        const struct tensor *tensor = job->source->weights[runs[i].part];
        char *out = rows + runs[i].column * row_bytes;
        ud_error error;
        if (atomic_load_explicit(&job->failed, memory_order_relaxed)) return;
        if (!cpu_read_rows(tensor, runs[i].first_row, runs[i].count, layout->dtype, out, stored, &error)) {
            if (!atomic_exchange(&job->failed, true)) *job->error = error;
            return;
        }
    }
    const size_t index = (size_t)job->source->group * matrix->panel_count + panel;
    panel_pack(layout, matrix->panels + index * matrix->panel_bytes, rows, matrix->depth);
}

static bool pack_weights(struct cpu_device *cpu, struct device_matrix *matrix,
                         const struct matrix_source *source, ud_error *error) {
    const char *name = source->weights[0]->name;
    struct pack_job job = {.matrix = matrix, .source = source, .error = error};
    job.scratch_half = (size_t)matrix->kernel->layout.columns * matrix->depth * sizeof(float);
    job.scratch = malloc(2 * job.scratch_half * thread_pool_size(cpu->pool));
    if (!job.scratch) return FAIL_MEMORY(error, name);
    thread_pool_run(cpu->pool, matrix->panel_count, pack_panel, &job);
    free(job.scratch);
    return !atomic_load(&job.failed);
}

static bool pack_bias(struct cpu_device *cpu, struct device_matrix *matrix,
                      const struct matrix_source *source, int part, ud_error *error) {
    const struct tensor *tensor = source->biases[part];
    const size_t columns = matrix->kernel->layout.columns, group_size = matrix->panel_count * columns;
    if (!matrix->bias)
        matrix->bias =
            arena_alloc(&cpu->weights, matrix->group_count, group_size * sizeof(float), tensor->name, error);
    float *values = matrix->bias
                        ? allocate_zeroed(tensor->rows * tensor->columns, sizeof *values, tensor->name, error)
                        : NULL;
    bool read = values && cpu_read_vector(tensor, values, error);
    for (int panel = 0; read && panel < matrix->panel_count; panel++) {
        float *bias = matrix->bias + source->group * group_size + panel * columns;
        struct run runs[MAX_MATRIX_PARTS];
        for (int i = 0, count = panel_runs(matrix, source, panel, runs); i < count; i++)
            if (runs[i].part == part)
                memcpy(bias + runs[i].column, values + runs[i].first_row, runs[i].count * sizeof *values);
    }
    free(values);
    return read;
}

static struct device_matrix *new_matrix(struct cpu_device *cpu, const struct matrix_source *source,
                                        ud_error *error) {
    const char *name = source->weights[0]->name;
    struct device_matrix *matrix = arena_alloc(&cpu->weights, 1, sizeof *matrix, name, error);
    if (!matrix) return NULL;
    int sides = source->activation.kind == ACTIVATION_NONE ? 1 : 2;
    size_t rows = source->weights[0]->rows;
    for (int part = 1; part < MAX_MATRIX_PARTS && source->weights[part]; part++)
        rows += source->weights[part]->rows;

    matrix->kernel = &cpu->kernels.matmul[source->dtype];
    matrix->activation = source->activation;
    matrix->group_count = source->group_count;
    matrix->outputs = (int)(rows / sides);
    matrix->depth = (int)source->weights[0]->columns;
    matrix->panel_outputs = matrix->kernel->layout.columns / sides;
    matrix->panel_count = DIV_UP(matrix->outputs, matrix->panel_outputs);
    matrix->panel_bytes = panel_bytes(&matrix->kernel->layout, matrix->depth);
    matrix->panels = arena_alloc(&cpu->weights, (size_t)matrix->group_count * matrix->panel_count,
                                 matrix->panel_bytes, name, error);
    return matrix->panels ? matrix : NULL;
}

bool cpu_load_matrix(struct device *device, const struct matrix_source *source, struct device_matrix **matrix,
                     ud_error *error) {
    struct cpu_device *cpu = cpu_of(device);
    if (source->group == 0 && !(*matrix = new_matrix(cpu, source, error))) return false;
    for (int part = 0; part < MAX_MATRIX_PARTS; part++)
        if (source->biases[part] && !pack_bias(cpu, *matrix, source, part, error)) return false;
    return pack_weights(cpu, *matrix, source, error);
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
    int token = job->tokens[row], columns = table->panel_outputs;
    float *out = buffer_row(job->out, row);
    panel_read_column(&table->kernel->layout, table->panels + token / columns * table->panel_bytes,
                      token % columns, table->depth, out);
    if (job->scale != 1) job->kernels->scale(out, out, job->scale, table->depth);
}

void cpu_embed(struct device *device, const struct batch *batch, const struct device_matrix *table,
               float scale, struct device_buffer *out) {
    struct embed_job job = {&cpu_of(device)->kernels, scale, table, batch->tokens, out};
    cpu_for_rows(cpu_of(device), batch->row_count, table->depth, embed_row, &job);
}
