/* Spreads a matrix product over the threads. A task is one block of rows times one panel. Threads split rows
 * and columns but never the depth, so neither they nor the number of rows can change a sum. */
#include <stdalign.h>

#include "device/cpu/matrix.h"

/* A block of input rows stays in the second-level cache while the panels stream past it. */
enum { MIN_BLOCK_TILES = 4, MAX_BLOCK_ROWS = 144 };

struct linear_job {
    const struct cpu_kernels *kernels;
    const struct device_matrix *matrix;
    const struct device_buffer *in, *out;
    char *input; /* as the kernel reads it */
    size_t input_stride;
    int rows, block_rows;
};

static size_t prepared_stride(int depth) {
    return padded_row_bytes((depth + 1) * sizeof(uint16_t));
}

bool cpu_reserve_linear(struct cpu_device *cpu, int max_rows, ud_error *error) {
    cpu->prepared_rows =
        arena_alloc(&cpu->scratch, max_rows, prepared_stride(cpu->max_prepared_depth), "activations", error);
    return cpu->prepared_rows != NULL;
}

static void prepare_row(void *context, int row, int thread) {
    (void)thread;
    const struct linear_job *job = context;
    job->matrix->kernel->prepare(buffer_row(job->in, row), job->matrix->depth,
                                 job->input + row * job->input_stride);
}

static void multiply_block(void *context, int task, int thread) {
    (void)thread;
    const struct linear_job *job = context;
    const struct device_matrix *matrix = job->matrix;
    const struct matmul_kernel *kernel = matrix->kernel;
    const int columns = kernel->layout.columns, panel = task % matrix->panel_count;
    const int first_row = task / matrix->panel_count * job->block_rows;
    const int rows = MIN(job->block_rows, job->rows - first_row), tiles = DIV_UP(rows, kernel->tile_rows);
    const int first_output = panel * matrix->panel_outputs;
    const int outputs = MIN(matrix->panel_outputs, matrix->outputs - first_output);

    /* Sums that still need an activation, or fill only part of the panel, take a detour. */
    alignas(CACHE_LINE) float sums[MAX_BLOCK_ROWS * MAX_PANEL_COLUMNS];
    const bool direct = outputs == columns;
    float *out = buffer_row(job->out, first_row) + first_output;
    struct tile tile = {
        .input = job->input + first_row * job->input_stride,
        .input_stride = job->input_stride,
        .panel = matrix->panels + panel * matrix->panel_bytes,
        .depth = matrix->depth,
        .bias = matrix->bias ? matrix->bias + (size_t)panel * columns : NULL,
        .out = direct ? out : sums,
        .out_stride = direct ? job->out->stride : (size_t)columns,
        .ahead_step = DIV_UP(CACHE_LINE, tiles),
    };
    /* One tile prefetches just ahead of itself. Several share the prefetching of the next panel. */
    tile.ahead = (uintptr_t)tile.panel + (tiles == 1 ? STREAM_AHEAD : matrix->panel_bytes);

    for (int i = 0; i < tiles; i++) {
        int tile_rows = even_share(rows, tiles, i);
        for (int row = 0; direct && row < tile_rows; row++)
            prefetch((uintptr_t)(tile.out + row * tile.out_stride));
        kernel->multiply(&tile, tile_rows);
        tile.input = (const char *)tile.input + tile_rows * tile.input_stride;
        tile.out += tile_rows * tile.out_stride;
        tile.ahead += matrix->panel_bytes / tiles;
    }

    if (matrix->activation != ACTIVATION_NONE)
        job->kernels->gate[matrix->activation](sums, rows, columns / 2, out, job->out->stride, outputs);
    else if (!direct)
        for (int row = 0; row < rows; row++)
            memcpy(out + row * job->out->stride, sums + row * columns, outputs * sizeof *out);
}

/* Blocks are of equal size, in whole tiles. */
static int choose_block_rows(const struct cpu_device *cpu, const struct linear_job *job) {
    int tile_rows = job->matrix->kernel->tile_rows, tiles = DIV_UP(job->rows, tile_rows);
    int fitting = (int)(cpu->l2_bytes / 2 / job->input_stride) / tile_rows;
    int blocks = DIV_UP(tiles, MIN(MAX(fitting, MIN_BLOCK_TILES), MAX_BLOCK_ROWS / tile_rows));
    return DIV_UP(tiles, blocks) * tile_rows;
}

void cpu_linear(struct device *device, int rows, const struct device_buffer *in,
                const struct device_matrix *matrix, struct device_buffer *out) {
    struct cpu_device *cpu = cpu_of(device);
    if (rows == 0) return;
    struct linear_job job = {&cpu->kernels, matrix, in, out, (char *)in->values, in->stride * sizeof(float),
                             rows,          0};
    if (matrix->kernel->prepare) {
        job.input = cpu->prepared_rows;
        job.input_stride = prepared_stride(matrix->depth);
        cpu_for_rows(cpu, rows, matrix->depth, prepare_row, &job);
    }
    job.block_rows = choose_block_rows(cpu, &job);
    thread_pool_run(cpu->pool, DIV_UP(rows, job.block_rows) * matrix->panel_count, multiply_block, &job);
}
