/* Spreads matrix products over the threads: one matrix, an expert's for each run of rows, or a head's for
 * each run of columns. All come down to a list of blocks of rows, and a task is one block times one band, so
 * a busy expert is shared out like any other work. Threads never split the depth, so neither they nor the
 * number of rows can change a sum. */
#include <stdalign.h>
#include <stdatomic.h>

#include "device/cpu/code_panel.h"
#include "device/cpu/input.h"
#include "device/cpu/lent.h"
#include "device/cpu/panel.h"

/* A block of input rows stays in the second-level cache while the panels stream past it. */
enum { MIN_BLOCK_TILES = 4, MAX_BLOCK_ROWS = 144 };

struct row_block {
    alignas(CACHE_LINE) int group; /* whose weights */
    int first_row, rows;
    atomic_int bands_done;
};

/* A part's input, as its kernel reads it. */
struct part_rows {
    char *first;
    size_t stride;
    bool prepared;
};

struct linear_job {
    struct cpu_device *cpu;
    const struct device_matrix *matrix;
    const struct device_groups *groups; /* or NULL */
    int rows;
    const struct device_buffer *in, *out;
    int in_step, out_step; /* columns from one group's to the next; 0 where groups share columns */
    struct part_rows inputs[MAX_MATRIX_PARTS];
    const struct linear_job *next; /* the product whose input this one's activation prepares, or NULL */
    int block_count;
};

/* ---- Memory ---- */

void cpu_note_buffer(struct cpu_device *cpu, int rows, int width) {
    struct linear_scratch *scratch = &cpu->linear;
    scratch->halves_bytes = MAX(scratch->halves_bytes, rows * prepared_halves_stride(width));
    scratch->max_values = MAX(scratch->max_values, (size_t)rows * width);
    scratch->max_rows = MAX(scratch->max_rows, rows);
    scratch->max_width = MAX(scratch->max_width, width);
}

static bool reserve_prepared(struct cpu_device *cpu, ud_error *error) {
    struct linear_scratch *scratch = &cpu->linear;
    const size_t bytes = MAX(scratch->halves_bytes, scratch->max_values * scratch->bytes_per_value);
    return (scratch->prepared[0] = arena_alloc(&cpu->scratch, bytes, 1, "activations", error)) &&
           (scratch->prepared[1] = arena_alloc(&cpu->scratch, bytes, 1, "activations", error));
}

static bool reserve_for_threads(struct cpu_device *cpu, size_t bytes, ud_error *error) {
    struct linear_scratch *scratch = &cpu->linear;
    if (bytes <= scratch->thread_bytes) return true;
    char *memory = arena_alloc(&cpu->scratch, cpu->threads, padded_row_bytes(bytes), "activations", error);
    if (!memory) return false;
    scratch->threads = memory;
    scratch->thread_bytes = padded_row_bytes(bytes);
    return true;
}

bool cpu_note_matrix(struct cpu_device *cpu, const struct device_matrix *matrix, ud_error *error) {
    struct linear_scratch *scratch = &cpu->linear;
    size_t row_bytes = 0, thread_bytes = 0;
    for (const struct matrix_part *part = matrix->parts; part < matrix->parts + matrix->part_count; part++) {
        row_bytes += input_stride(part, matrix->depth);
        if (part->floats) continue;
        const size_t bytes = MAX(code_panel_scratch_bytes(&part->codes), input_scratch_bytes(part));
        thread_bytes = MAX(thread_bytes, bytes);
    }
    if (!reserve_for_threads(cpu, thread_bytes, error)) return false;
    if (thread_bytes == 0 || row_bytes <= scratch->bytes_per_value * matrix->depth) return true;
    scratch->bytes_per_value = DIV_UP(row_bytes, matrix->depth);
    return !scratch->blocks || reserve_prepared(cpu, error);
}

bool cpu_reserve_linear(struct cpu_device *cpu, int max_rows, int max_heads, ud_error *error) {
    struct linear_scratch *scratch = &cpu->linear;
    const struct matmul_kernel *bf16 = &cpu->kernels.matmul[DTYPE_BF16];
    const size_t expanded = bf16->compact.pack ? panel_bytes(&bf16->layout, scratch->max_width) : 0;
    /* Every block has a row of its own, unless heads share the rows. */
    const size_t blocks =
        MAX((size_t)scratch->max_rows, (size_t)max_heads * DIV_UP(max_rows, MIN_BLOCK_TILES));
    return reserve_for_threads(cpu, expanded, error) && reserve_prepared(cpu, error) &&
           (scratch->blocks =
                arena_alloc(&cpu->scratch, blocks, sizeof *scratch->blocks, "activations", error));
}

/* ---- Inputs ---- */

static void prepare_row(const struct linear_job *job, int group, int row, int thread) {
    for (int i = 0; i < job->matrix->part_count; i++) {
        const struct matrix_part *part = &job->matrix->parts[i];
        const struct part_rows *rows = &job->inputs[i];
        if (rows->prepared && part->inputs[group].owner == i)
            input_prepare(part, &part->inputs[group], buffer_row(job->in, row), job->in->width,
                          cpu_thread_scratch(job->cpu, thread), rows->first + row * rows->stride);
    }
}

static void prepare_any_row(void *context, int row, int thread) {
    const struct linear_job *job = context;
    int group = 0;
    for (int end = job->groups ? job->groups->count : 0; end - group > 1;) {
        const int middle = (group + end) / 2;
        *(job->groups->starts[middle] <= row ? &group : &end) = middle;
    }
    prepare_row(job, group, row, thread);
}

static bool prepares_rows(const struct linear_job *job) {
    bool any = false;
    for (int i = 0; i < job->matrix->part_count; i++) any |= job->inputs[i].prepared;
    return any;
}

/* ---- Tasks ---- */

struct band_task {
    const struct linear_job *job;
    struct row_block *block;
    int band, thread;
};

/* Tasks go slice by slice, so that each node's threads start on the bands in its memory. */
static struct band_task find_task(const struct linear_job *job, int task, int thread) {
    const int slices = job->cpu->nodes;
    int first = 0, width = job->matrix->band_count;
    if (slices > 1) {
        const int slice = slice_of_band(job->matrix, slices, task / job->block_count);
        first = slice_start(job->matrix, slices, slice);
        width = slice_start(job->matrix, slices, slice + 1) - first;
        task -= first * job->block_count;
    }
    return (struct band_task){job, &job->cpu->linear.blocks[task / width], first + task % width, thread};
}

/* The panel that the thread is likely to read after this one. */
static const struct byte_range *next_panel(const struct band_task *task, const struct byte_range *panel) {
    const struct linear_job *job = task->job;
    const struct row_block *block = task->block;
    const bool ends_block = panel + 1 == band_panels(job->matrix, block->group + 1, 0);
    const bool more_blocks = block + 1 < job->cpu->linear.blocks + job->block_count;
    return ends_block && more_blocks ? band_panels(job->matrix, block[1].group, 0) : panel + 1;
}

/* One pass over a panel prefetches just ahead of itself, and so runs on into the next if that follows it.
 * Otherwise the tiles share the prefetching of the next panel. Unpacking takes no share, since it is so
 * short that it would wait for memory. */
static void aim_prefetch(const struct matrix_part *part, const struct byte_range *panel,
                         const struct byte_range *next, int tiles, bool streams, struct tile *tile) {
    const size_t unpacked =
        part->floats ? part->panel_bytes : (size_t)padded_depth(&part->codes) * part->columns;
    if (!streams) {
        tile->ahead = (uintptr_t)next->start;
        tile->ahead_step = DIV_UP(next->size * CACHE_LINE, tiles * unpacked);
        return;
    }
    tile->ahead = (uintptr_t)panel->start + part->codes.scale_bytes + STREAM_AHEAD;
    tile->ahead_step = CACHE_LINE / 8 * (!part->floats ? part->codes.bits : is_compact(part, panel) ? 6 : 8);
    if ((uintptr_t)next->start - (uintptr_t)panel->start < panel->size + STREAM_AHEAD / 2) return;
    for (size_t at = 0; at < MIN(next->size, STREAM_AHEAD); at += CACHE_LINE)
        prefetch((uintptr_t)next->start + at);
}

/* Does what the tiles of a panel share, and returns the first one's kernel. */
static tile_function *open_panel(const struct matrix_part *part, const struct byte_range *panel, int rows,
                                 struct tile *tile, char *scratch) {
    if (!part->floats) return code_panel_open(&part->codes, tile, rows, scratch);
    if (!is_compact(part, panel)) return part->floats->multiply;
    if (rows > part->tile_rows) tile->expanded = scratch;
    return part->floats->compact.multiply;
}

static void multiply_panel(const struct band_task *task, const struct matrix_part *part, int panel,
                           float *out, size_t out_stride) {
    const struct linear_job *job = task->job;
    const struct row_block *block = task->block;
    const struct part_rows *input = &job->inputs[part->inputs[block->group].owner];
    const struct byte_range *stored = part_panel(job->matrix, part, block->group, panel);
    const struct byte_range *next = next_panel(task, stored);
    const size_t head_column_bytes = input->prepared ? sizeof(uint16_t) : sizeof(float);
    const int tiles = DIV_UP(block->rows, part->tile_rows);

    struct tile tile = {
        .input =
            input->first + block->first_row * input->stride + head_column_bytes * block->group * job->in_step,
        .input_stride = input->stride,
        .panel = stored->start,
        .depth = job->matrix->depth,
        .bias = part_bias(part, block->group, panel),
        .out = out,
        .out_stride = out_stride,
    };
    if (part->lent) {
        lent_multiply(job->cpu, part, block->group, panel, tile, block->rows, task->thread);
        return;
    }
    prefetch((uintptr_t)stored + 2 * CACHE_LINE);
    const bool unpacks = !part->floats && code_panel_unpacks(&part->codes, block->rows);
    aim_prefetch(part, stored, next, tiles, tiles == 1 && !unpacks, &tile);
    tile_function *multiply =
        open_panel(part, stored, block->rows, &tile, cpu_thread_scratch(job->cpu, task->thread));
    const size_t share = next->size / tiles;
    for (int i = 0; i < tiles; i++) {
        const int tile_rows = even_share(block->rows, tiles, tiles - 1 - i); /* the first has more to do */
        for (int row = 0; out_stride > BAND && row < tile_rows; row++)
            for (int column = 0; column < part->columns; column += CACHE_LINE / sizeof(float))
                prefetch_to_write(tile.out + row * out_stride + column);
        multiply(&tile, tile_rows);
        tile.input = (const char *)tile.input + tile_rows * tile.input_stride;
        tile.out += tile_rows * out_stride;
        tile.ahead += share;
        if (part->floats && tile.expanded) tile.panel = tile.expanded, multiply = part->floats->multiply;
    }
}

static float *block_output(const struct linear_job *job, const struct row_block *block, int column) {
    return buffer_row(job->out, block->first_row) + (size_t)block->group * job->out_step + column;
}

static void run_plain_band(void *context, int number, int thread) {
    const struct linear_job *job = context;
    const struct device_matrix *matrix = job->matrix;
    const struct band_task task = find_task(job, number, thread);
    const struct row_block *block = task.block;
    const struct matrix_part *part = &matrix->parts[matrix->part_count - 1];
    while (task.band < part->first_band) part--;
    const int panel = task.band - part->first_band, first = panel * part->columns;
    float *out = block_output(job, block, part->first_output + first);
    if (first + part->columns <= part->rows) {
        multiply_panel(&task, part, panel, out, job->out->stride);
        return;
    }
    alignas(CACHE_LINE) float sums[MAX_BLOCK_ROWS][BAND];
    multiply_panel(&task, part, panel, sums[0], BAND);
    for (int row = 0; row < block->rows; row++)
        memcpy(out + row * job->out->stride, sums[row], (part->rows - first) * sizeof *out);
}

/* The activation writes the next product's input itself if each band can be encoded alone. A scale for the
 * whole row, or another order of columns, needs all the bands: whoever finishes a block's last one prepares
 * its rows while they are still in cache, and the other threads go on to the next block. */
static void activate_band(const struct linear_job *job, struct row_block *block, float (*gates)[BAND],
                          float (*ups)[BAND], int first, int thread) {
    const struct device_matrix *matrix = job->matrix;
    const struct linear_job *next = job->next;
    const struct matrix_part *down = next && next->matrix->part_count == 1 ? next->matrix->parts : NULL;
    const int count = MIN(BAND, matrix->parts->rows - first);
    const bool alone = down && input_takes_bands(down, &down->inputs[block->group]);
    job->cpu->kernels.gate[matrix->activation.kind](&(struct gate_block){
        .activation = matrix->activation,
        .gates = gates[0],
        .ups = ups[0],
        .rows = block->rows,
        .out = alone ? gates[0] : block_output(job, block, first),
        .out_stride = alone ? BAND : job->out->stride,
        .count = count,
    });
    if (alone)
        input_prepare_bands(down, &down->inputs[block->group], gates, block->rows, first, count,
                            next->inputs->first + block->first_row * next->inputs->stride,
                            next->inputs->stride);
    else if (next && atomic_fetch_add(&block->bands_done, 1) == matrix->band_count - 1)
        for (int row = 0; row < block->rows; row++)
            prepare_row(next, block->group, block->first_row + row, thread);
}

static void run_gated_band(void *context, int number, int thread) {
    const struct linear_job *job = context;
    const struct device_matrix *matrix = job->matrix;
    const struct band_task task = find_task(job, number, thread);
    const int first = task.band * BAND;
    alignas(CACHE_LINE) float sums[2][MAX_BLOCK_ROWS][BAND];
    for (int side = 0; side < 2; side++) {
        const struct matrix_part *part = &matrix->parts[side];
        for (int column = 0; column < MIN(BAND, part->rows - first); column += part->columns)
            multiply_panel(&task, part, (first + column) / part->columns, sums[side][0] + column, BAND);
    }
    activate_band(job, task.block, sums[0], sums[1], first, thread);
}

/* ---- Jobs ---- */

static struct linear_job plan_job(struct device *device, int rows, const struct device_groups *groups,
                                  const struct device_buffer *in, const struct device_matrix *matrix,
                                  struct device_buffer *out, char *prepared) {
    struct linear_job job = {.cpu = cpu_of(device),
                             .matrix = matrix,
                             .groups = groups,
                             .rows = groups ? groups->starts[groups->count] : rows,
                             .in = in,
                             .out = out};
    if (!groups && matrix->group_count > 1) {
        job.in_step = in->width / matrix->group_count;
        job.out_step = out->width / matrix->group_count;
    }
    for (int i = 0; i < matrix->part_count; i++) {
        if (!matrix->parts[i].owns_input) continue;
        const size_t stride = input_stride(&matrix->parts[i], in->width);
        job.inputs[i] = stride ? (struct part_rows){prepared, stride, true}
                               : (struct part_rows){(char *)in->values, in->stride * sizeof(float), false};
        prepared += job.rows * stride;
    }
    return job;
}

/* Cuts a group's rows into blocks of about equal size, in whole tiles. */
static void add_blocks(struct linear_job *job, int group, int first_row, int rows) {
    if (rows == 0) return;
    const int tile_rows = job->matrix->parts->tile_rows, tiles = DIV_UP(rows, tile_rows);
    const size_t row_bytes = MAX(job->inputs->stride / (job->groups ? 1 : job->matrix->group_count), 1);
    const int fitting = (int)(job->cpu->l2_bytes / 2 / row_bytes) / tile_rows;
    const int blocks = DIV_UP(tiles, MIN(MAX(fitting, MIN_BLOCK_TILES), MAX_BLOCK_ROWS / tile_rows));
    for (int i = 0, done = 0; i < blocks; i++) {
        int count = MIN(even_share(tiles, blocks, i) * tile_rows, rows - done);
        job->cpu->linear.blocks[job->block_count++] = (struct row_block){group, first_row + done, count, 0};
        done += count;
    }
}

static void multiply_rows(struct linear_job *job) {
    const struct device_matrix *matrix = job->matrix;
    const int *starts = job->groups ? job->groups->starts : NULL;
    for (int group = 0; group < (starts ? job->groups->count : matrix->group_count); group++)
        add_blocks(job, group, starts ? starts[group] : 0,
                   starts ? starts[group + 1] - starts[group] : job->rows);
    thread_pool_run(job->cpu->pool, job->block_count * matrix->band_count,
                    matrix->activation.kind == ACTIVATION_NONE ? run_plain_band : run_gated_band, job);
}

static void run_job(struct linear_job *job) {
    if (prepares_rows(job)) cpu_for_rows(job->cpu, job->rows, job->in->width, prepare_any_row, job);
    multiply_rows(job);
}

void cpu_linear(struct device *device, int rows, const struct device_buffer *in,
                const struct device_matrix *matrix, struct device_buffer *out) {
    struct linear_job job = plan_job(device, rows, NULL, in, matrix, out, cpu_of(device)->linear.prepared[0]);
    run_job(&job);
}

void cpu_grouped_linear(struct device *device, const struct device_groups *groups,
                        const struct device_buffer *in, const struct device_matrix *matrix,
                        struct device_buffer *out) {
    struct linear_job job = plan_job(device, 0, groups, in, matrix, out, cpu_of(device)->linear.prepared[0]);
    run_job(&job);
}

void cpu_mlp(struct device *device, int rows, const struct mlp_op *op) {
    char *const *prepared = cpu_of(device)->linear.prepared;
    struct linear_job first = plan_job(device, rows, op->groups, op->in, op->gate_up, op->gated, prepared[0]);
    struct linear_job second = plan_job(device, rows, op->groups, op->gated, op->down, op->out, prepared[1]);
    if (op->gate_up->activation.kind != ACTIVATION_NONE && prepares_rows(&second)) first.next = &second;
    run_job(&first);
    (first.next ? multiply_rows : run_job)(&second);
}
