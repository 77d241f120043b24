#include "device/cpu/lent.h"

#include "checkpoint/array_tensor.h"
#include "device/cpu/code_panel.h"
#include "device/cpu/input.h"
#include "device/cpu/panel.h"

struct lent_part {
    char *scratch; /* per thread: biases, a panel, and its rows of codes */
    size_t scratch_bytes;
    struct lent_group {
        const struct array_tensor *weights, *bias;
    } groups[];
};

enum { BIAS_BYTES = MAX_PANEL_COLUMNS * sizeof(float) };

static bool start_part(struct cpu_device *cpu, const struct device_matrix *matrix, struct matrix_part *part,
                       const char *name, ud_error *error) {
    const size_t row_bytes = part->floats ? 0 : quant_row_bytes(&part->codes.format, matrix->depth);
    struct lent_part *lent = part->lent =
        arena_alloc(&cpu->scratch, 1, sizeof *lent + matrix->group_count * sizeof *lent->groups, name, error);
    if (!lent) return false;
    lent->scratch_bytes = padded_row_bytes(BIAS_BYTES + part->panel_bytes + part->columns * row_bytes);
    lent->scratch = arena_alloc(&cpu->scratch, thread_pool_size(cpu->pool), lent->scratch_bytes, name, error);
    return lent->scratch != NULL;
}

bool lent_load(struct cpu_device *cpu, struct device_matrix *matrix, const struct matrix_source *source,
               ud_error *error) {
    for (int i = 0; i < matrix->part_count; i++) {
        struct matrix_part *part = &matrix->parts[i];
        if (!input_plan(matrix, i, source, &cpu->weights, error) ||
            (source->group == 0 && !start_part(cpu, matrix, part, source->weights[i]->name, error)))
            return false;
        part->lent->groups[source->group] = (struct lent_group){
            (const struct array_tensor *)source->weights[i], (const struct array_tensor *)source->biases[i]};
    }
    return true;
}

static void pack_codes(const struct matrix_part *part, const struct array_tensor *weights, int first,
                       int count, char *panel) {
    char *rows = panel + part->panel_bytes;
    struct array_fault *fault = weights->stack->fault;
    ud_error error;
    if (!weights->quantization.read_codes(&weights->tensor, first, count, rows, &error) &&
        !atomic_exchange(&fault->failed, true))
        fault->error = error;
    code_panel_pack(&part->codes, panel, rows);
}

/* The tiles share the prefetching of `bytes` from the tile's `ahead`. Each pass steps it `lines` times. */
static void run_tiles(tile_function *multiply, struct tile tile, int rows, int most_rows, size_t bytes,
                      size_t lines) {
    const int tiles = DIV_UP(rows, most_rows);
    tile.ahead_step = DIV_UP(bytes, tiles * lines);
    for (int i = 0; i < tiles; i++) {
        const int tile_rows = even_share(rows, tiles, i);
        multiply(&tile, tile_rows);
        tile.input = (const char *)tile.input + tile_rows * tile.input_stride;
        tile.out += tile_rows * tile.out_stride;
        tile.ahead += bytes / tiles;
    }
}

static void multiply_unpacked(tile_function *multiply, struct panel_rows weights, size_t row_bytes,
                              struct tile tile, int rows) {
    tile.ahead_step = CACHE_LINE * weights.stride / row_bytes;
    for (int first = 0; first < weights.count; first += UNPACKED_COLUMNS) {
        const char *lanes[UNPACKED_COLUMNS];
        for (int i = 0; i < UNPACKED_COLUMNS; i++)
            lanes[i] = weights.first + MIN(first + i, weights.count - 1) * weights.stride;
        tile.panel = lanes;
        tile.ahead = (uintptr_t)lanes[0] + UNPACKED_COLUMNS * weights.stride;
        multiply(&tile, rows);
        tile.out += UNPACKED_COLUMNS;
        if (tile.bias) tile.bias += UNPACKED_COLUMNS;
    }
}

void lent_multiply(const struct cpu_device *cpu, const struct matrix_part *part, int group, int panel,
                   struct tile tile, int rows, int thread) {
    const struct lent_group *arrays = &part->lent->groups[group];
    const int first = panel * part->columns, count = MIN(part->columns, part->rows - first);
    const size_t row_bytes = array_row_bytes(arrays->weights->stack),
                 stride = arrays->weights->step * row_bytes;
    const struct panel_rows weights = {array_tensor_row(arrays->weights, first), stride, count};
    char *scratch = part->lent->scratch + thread * part->lent->scratch_bytes, *packed = scratch + BIAS_BYTES;

    float *bias = (float *)scratch;
    for (int i = 0; arrays->bias && i < count; i++)
        bias[i] = dtype_get(arrays->bias->tensor.dtype, array_tensor_row(arrays->bias, first + i), 0);
    tile.bias = arrays->bias ? bias : NULL;

    const struct unpacked_kernel *unpacked = &cpu->kernels.unpacked;
    if (part->floats && rows <= (part->floats->prepare ? part->tile_rows : unpacked->tile_rows)) {
        multiply_unpacked(unpacked->multiply[part->floats->layout.dtype], weights, row_bytes, tile, rows);
        return;
    }
    const size_t span = part->columns * stride;
    tile.panel = packed;
    tile.ahead = (uintptr_t)weights.first + span;
    if (part->floats) {
        panel_pack_rows(&part->floats->layout, packed, weights, tile.depth);
        run_tiles(part->floats->multiply, tile, rows, part->tile_rows, span,
                  DIV_UP(part->panel_bytes, CACHE_LINE));
        return;
    }
    pack_codes(part, arrays->weights, first, count, packed);
    tile_function *multiply = code_panel_open(&part->codes, &tile, rows, cpu_thread_scratch(cpu, thread));
    run_tiles(multiply, tile, rows, part->tile_rows, span,
              DIV_UP((size_t)padded_depth(&part->codes) * part->columns, CACHE_LINE));
}
