/* Spreads matrix products over the threads: one matrix, an expert's for each run of rows, or a head's for
 * each run of columns. All come down to a list of blocks of rows, and a task is one block times one panel, so
 * a busy expert is shared out like any other work. Threads never split the depth, so neither they nor the
 * number of rows can change a sum. */
#include <stdalign.h>

#include "device/cpu/matrix.h"

/* A block of input rows stays in the second-level cache while the panels stream past it. */
enum { MIN_BLOCK_TILES = 4, MAX_BLOCK_ROWS = 144 };

struct row_block {
    int group; /* whose weights */
    int first_row, rows;
};

struct linear_job {
    struct cpu_device *cpu;
    const struct device_matrix *matrix;
    const struct device_buffer *in, *out;
    int in_step, out_step; /* columns from one group's to the next; 0 where groups share columns */

    char *input; /* as the kernel reads it */
    size_t input_stride, input_size;
    int block_count;
};

static size_t prepared_stride(int width) {
    return padded_row_bytes((width + 1) * sizeof(uint16_t));
}

void cpu_note_buffer(struct cpu_device *cpu, int rows, int width) {
    cpu->prepared_bytes = MAX(cpu->prepared_bytes, rows * prepared_stride(width));
    cpu->max_buffer_rows = MAX(cpu->max_buffer_rows, rows);
}

bool cpu_reserve_linear(struct cpu_device *cpu, int max_rows, int max_heads, ud_error *error) {
    /* Every block has a row of its own, unless heads share the rows. */
    const size_t blocks =
        MAX((size_t)cpu->max_buffer_rows, (size_t)max_heads * DIV_UP(max_rows, MIN_BLOCK_TILES));
    return (cpu->prepared_rows = arena_alloc(&cpu->scratch, cpu->prepared_bytes, 1, "activations", error)) &&
           (cpu->row_blocks =
                arena_alloc(&cpu->scratch, blocks, sizeof *cpu->row_blocks, "activations", error));
}

static void prepare_row(void *context, int row, int thread) {
    (void)thread;
    const struct linear_job *job = context;
    job->matrix->kernel->prepare(buffer_row(job->in, row), job->in->width,
                                 job->input + row * job->input_stride);
}

static void multiply_block(void *context, int task, int thread) {
    (void)thread;
    const struct linear_job *job = context;
    const struct device_matrix *matrix = job->matrix;
    const struct matmul_kernel *kernel = matrix->kernel;
    const struct row_block block = job->cpu->row_blocks[task / matrix->panel_count];
    const int columns = kernel->layout.columns, tiles = DIV_UP(block.rows, kernel->tile_rows);
    const int first_output = task % matrix->panel_count * matrix->panel_outputs;
    const int outputs = MIN(matrix->panel_outputs, matrix->outputs - first_output);
    const size_t panel = (size_t)block.group * matrix->panel_count + task % matrix->panel_count;

    /* Sums that still need an activation, or fill only part of the panel, take a detour. */
    alignas(CACHE_LINE) float sums[MAX_BLOCK_ROWS * MAX_PANEL_COLUMNS];
    const bool direct = outputs == columns;
    float *out = buffer_row(job->out, block.first_row) + (size_t)block.group * job->out_step + first_output;
    struct tile tile = {
        .input = job->input + block.first_row * job->input_stride +
                 (size_t)block.group * job->in_step * job->input_size,
        .input_stride = job->input_stride,
        .panel = matrix->panels + panel * matrix->panel_bytes,
        .depth = matrix->depth,
        .bias = matrix->bias ? matrix->bias + panel * columns : NULL,
        .out = direct ? out : sums,
        .out_stride = direct ? job->out->stride : (size_t)columns,
        .ahead_step = DIV_UP(CACHE_LINE, tiles),
    };
    /* One tile prefetches just ahead of itself. Several share the prefetching of the next panel. */
    tile.ahead = (uintptr_t)tile.panel + (tiles == 1 ? STREAM_AHEAD : matrix->panel_bytes);

    for (int i = 0; i < tiles; i++) {
        int tile_rows = even_share(block.rows, tiles, i);
        for (int row = 0; direct && row < tile_rows; row++)
            prefetch((uintptr_t)(tile.out + row * tile.out_stride));
        kernel->multiply(&tile, tile_rows);
        tile.input = (const char *)tile.input + tile_rows * tile.input_stride;
        tile.out += tile_rows * tile.out_stride;
        tile.ahead += matrix->panel_bytes / tiles;
    }

    if (matrix->activation.kind != ACTIVATION_NONE)
        job->cpu->kernels.gate[matrix->activation.kind](&(struct gate_block){
            matrix->activation, sums, block.rows, columns / 2, out, job->out->stride, outputs});
    else if (!direct)
        for (int row = 0; row < block.rows; row++)
            memcpy(out + row * job->out->stride, sums + row * columns, outputs * sizeof *out);
}

static struct linear_job begin_job(struct device *device, int rows, const struct device_buffer *in,
                                   const struct device_matrix *matrix, struct device_buffer *out) {
    struct linear_job job = {.cpu = cpu_of(device),
                             .matrix = matrix,
                             .in = in,
                             .out = out,
                             .input = (char *)in->values,
                             .input_stride = in->stride * sizeof(float),
                             .input_size = sizeof(float)};
    if (matrix->kernel->prepare) {
        job.input = job.cpu->prepared_rows;
        job.input_stride = prepared_stride(in->width);
        job.input_size = sizeof(uint16_t);
        cpu_for_rows(job.cpu, rows, in->width, prepare_row, &job);
    }
    return job;
}

/* Cuts a group's rows into blocks of about equal size, in whole tiles. */
static void add_blocks(struct linear_job *job, int group, int first_row, int rows) {
    const int tile_rows = job->matrix->kernel->tile_rows, tiles = DIV_UP(rows, tile_rows);
    const int fitting = (int)(job->cpu->l2_bytes / 2 / (job->matrix->depth * job->input_size)) / tile_rows;
    const int blocks = DIV_UP(tiles, MIN(MAX(fitting, MIN_BLOCK_TILES), MAX_BLOCK_ROWS / tile_rows));
    for (int i = 0, done = 0; i < blocks; i++) {
        int count = MIN(even_share(tiles, blocks, i) * tile_rows, rows - done);
        job->cpu->row_blocks[job->block_count++] = (struct row_block){group, first_row + done, count};
        done += count;
    }
}

static void run_job(struct linear_job *job) {
    thread_pool_run(job->cpu->pool, job->block_count * job->matrix->panel_count, multiply_block, job);
}

void cpu_linear(struct device *device, int rows, const struct device_buffer *in,
                const struct device_matrix *matrix, struct device_buffer *out) {
    struct linear_job job = begin_job(device, rows, in, matrix, out);
    if (matrix->group_count > 1) {
        job.in_step = in->width / matrix->group_count;
        job.out_step = out->width / matrix->group_count;
    }
    for (int group = 0; group < matrix->group_count; group++) add_blocks(&job, group, 0, rows);
    run_job(&job);
}

void cpu_grouped_linear(struct device *device, const struct device_groups *groups,
                        const struct device_buffer *in, const struct device_matrix *matrix,
                        struct device_buffer *out) {
    struct linear_job job = begin_job(device, groups->starts[groups->count], in, matrix, out);
    for (int group = 0; group < groups->count; group++)
        add_blocks(&job, group, groups->starts[group], groups->starts[group + 1] - groups->starts[group]);
    run_job(&job);
}
