/* Lays a matrix out, and loads it group by group. */
#include "checkpoint/tensor_read.h"
#include "device/cpu/code_panel.h"
#include "device/cpu/input.h"
#include "device/cpu/lent.h"
#include "device/cpu/packing.h"
#include "device/cpu/panel.h"

static bool plan_part(struct cpu_device *cpu, struct device_matrix *matrix, int index,
                      const struct matrix_source *source, ud_error *error) {
    struct matrix_part *part = &matrix->parts[index];
    const struct tensor *tensor = source->weights[index], *bias = source->biases[index];
    if (!input_plan(matrix, index, source, &cpu->weights, error)) return false;
    if (!part->bias && (bias || part->inputs[source->group].rounding.zero != 0)) {
        part->bias = arena_alloc(&cpu->weights, matrix->group_count,
                                 ROUND_UP(part->rows, BAND) * sizeof(float), tensor->name, error);
        if (!part->bias) return false;
    }
    return !bias || tensor_read_floats(bias, part_bias(part, source->group, 0), error);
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
        part->first_output = outputs;
        part->first_band = matrix->band_count;
        part->band_panels = matrix->band_panels = 1;
        matrix->band_count += DIV_UP(part->rows, part->columns);
    }
}

static void place_gated(struct device_matrix *matrix) {
    struct matrix_part *gate = &matrix->parts[0], *up = &matrix->parts[1];
    gate->band_panels = up->earlier_panels = BAND / gate->columns;
    up->band_panels = BAND / up->columns;
    matrix->band_panels = gate->band_panels + up->band_panels;
    matrix->band_count = DIV_UP(gate->rows, BAND);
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
    const size_t panels = (size_t)matrix->group_count * matrix->band_count * matrix->band_panels;
    matrix->panels = arena_alloc(&cpu->weights, panels + 1, sizeof *matrix->panels, name, error);
    return matrix->panels && cpu_note_matrix(cpu, matrix, error) ? matrix : NULL;
}

bool cpu_load_matrix(struct device *device, const struct matrix_source *source, struct device_matrix **matrix,
                     ud_error *error) {
    struct cpu_device *cpu = cpu_of(device);
    if (source->group == 0 && !(*matrix = new_matrix(cpu, source, error))) return false;
    if (source->lent) return lent_load(cpu, *matrix, source, error);
    for (int i = 0; i < MAX_MATRIX_PARTS && source->weights[i]; i++)
        if (!plan_part(cpu, *matrix, i, source, error)) return false;
    return packing_run(cpu, *matrix, source, error);
}
