#include "device/cpu/code_panel.h"
#include "device/cpu/levels.h"
#include "kernels/formats.h"
#include "kernels/formulas.h"

enum { MAX_GROUPS = 3, MAX_OUTPUTS = 160 };

struct stack {
    struct device_matrix *packed;
    struct activation activation;
    int groups, part_count, depth, outputs;
    const struct drawn_tensor *parts[MAX_GROUPS][MAX_MATRIX_PARTS];
    float *biases[MAX_GROUPS][MAX_MATRIX_PARTS];
    enum dtype dtype;
    enum spread spread;
};

/* The cases go through the formats in order. */
static const struct quant_format *own_format(const struct trial *trial) {
    return &trial_formats[trial->number % trial_format_count];
}

/* Mostly the case's own, and sometimes another beside it. */
static const struct quant_format *draw_format(struct trial *trial) {
    return draw_between(trial, 0, 2) ? own_format(trial)
                                     : &trial_formats[draw_between(trial, 0, trial_format_count - 1)];
}

static void draw_part(struct trial *trial, struct stack *stack, const struct quant_format *format, int rows) {
    const int part = stack->part_count++;
    for (int group = 0; group < stack->groups; group++) {
        stack->parts[group][part] =
            draw_tensor(trial, format, rows, stack->depth, stack->dtype, stack->spread);
        stack->biases[group][part] = draw_between(trial, 0, 1) ? draw_values(trial, rows, 1, false) : NULL;
    }
    stack->outputs = (stack->activation.kind == ACTIVATION_NONE ? stack->outputs : 0) + rows;
}

static void load_stack(struct trial *trial, struct stack *stack) {
    for (int group = 0; group < stack->groups; group++) {
        struct matrix_source source = {.dtype = stack->dtype,
                                       .activation = stack->activation,
                                       .group = group,
                                       .group_count = stack->groups};
        for (int part = 0; part < stack->part_count; part++) {
            float *bias = stack->biases[group][part];
            source.weights[part] = stack->parts[group][part]->source;
            if (bias)
                source.biases[part] = make_tensor(trial, bias, 1, (int)source.weights[part]->rows, DTYPE_F32);
        }
        load_group(trial, &source, &stack->packed);
    }
}

static void report_row(struct trial *trial, const struct stack *stack, int group, const float *input,
                       enum spread spread, const float *got) {
    struct outcome sums[2 * MAX_OUTPUTS] = {{0}}, *next = sums;
    for (int part = 0; trial->wants_formula && part < stack->part_count; part++) {
        const struct drawn_tensor *drawn = stack->parts[group][part];
        const float *bias = stack->biases[group][part];
        for (size_t i = 0; bias && i < drawn->source->rows; i++) next[i].expected = bias[i];
        add_product(drawn, input, spread, next);
        next += drawn->source->rows;
    }
    for (int i = 0; i < stack->outputs; i++) {
        if (trial->wants_formula && stack->activation.kind != ACTIVATION_NONE)
            sums[i] = formula_of_activation(stack->activation, sums[i], sums[stack->outputs + i]);
        trial_report(trial, got[i], sums[i].expected, sums[i].bound);
    }
}

static struct stack draw_stack(struct trial *trial, bool gated, const struct quant_format *format) {
    struct stack stack = {.groups = 1};
    stack.depth = DRAW_FROM(trial, 1, 15, 16, 32, 33, 64, 100, 128, 256, 300, 512, 577);
    stack.dtype = draw_between(trial, 0, DTYPE_COUNT - 1);
    stack.spread = DRAW_FROM(trial, SPREAD_ANY, SPREAD_ANY, SPREAD_EXACT, SPREAD_EXACT, SPREAD_EXTREME);
    if (gated)
        stack.activation =
            draw_activation(trial, draw_between(trial, ACTIVATION_SWIGLU, ACTIVATION_COUNT - 1));
    for (int part = 0, parts = gated ? 2 : draw_between(trial, 1, MAX_MATRIX_PARTS); part < parts; part++) {
        const int rows = gated && part ? stack.outputs : DRAW_FROM(trial, 1, 7, 16, 17, 32, 33, 50);
        draw_part(trial, &stack, part ? draw_format(trial) : format, rows);
    }
    return stack;
}

static void check_product(struct trial *trial, const struct quant_format *format) {
    struct stack stack = draw_stack(trial, draw_between(trial, 0, 2) == 0, format);
    const int rows = draw_between(trial, 0, 19) || stack.depth > 128 ? draw_between(trial, 1, 14) : 150;
    const float *input = draw_inputs(trial, rows, stack.depth, stack.spread);
    trial_describe(trial, "%d rows, %d to %d outputs in %d parts, first %s, activation %d, spread %d", rows,
                   stack.depth, stack.outputs, stack.part_count, format->name, (int)stack.activation.kind,
                   (int)stack.spread);

    struct device_buffer *in = make_buffer(trial, rows, stack.depth),
                         *out = make_buffer(trial, rows, stack.outputs);
    float *got = trial_alloc(trial, (size_t)rows * stack.outputs, sizeof *got);
    reserve_steps(trial, rows, (struct head_shape){0});
    load_stack(trial, &stack);
    for (int first = 0, count; (count = trial_chunk(trial, rows - first)); first += count) {
        trial->device->ops->write_rows(trial->device, in, count, input + (size_t)first * stack.depth);
        trial->device->ops->linear(trial->device, count, in, stack.packed, out);
        read_back(trial, out, count, got + (size_t)first * stack.outputs);
    }
    for (size_t row = 0; row < (size_t)rows; row++)
        report_row(trial, &stack, 0, input + row * stack.depth, stack.spread, got + row * stack.outputs);
}

void check_quantized_linear(struct trial *trial) {
    check_product(trial, own_format(trial));
}

void check_any_format(struct trial *trial) {
    check_product(trial, &trial_formats[trial_format_count - 1]);
}

/* Every row of a packed table comes back exactly. */
void check_quantized_embedding(struct trial *trial) {
    struct stack table = draw_stack(trial, false, own_format(trial));
    trial_describe(trial, "%d rows of %d, first %s", table.outputs, table.depth, own_format(trial)->name);
    load_stack(trial, &table);
    struct device_buffer *out = make_buffer(trial, 1, table.depth);
    float *got = trial_alloc(trial, table.depth, sizeof *got);
    reserve_steps(trial, 1, (struct head_shape){0});
    for (int32_t part = 0, token = 0; part < table.part_count; part++) {
        const struct drawn_tensor *drawn = table.parts[0][part];
        for (size_t row = 0; row < drawn->source->rows; row++, token++) {
            trial->device->ops->embed(trial->device, &(struct batch){.row_count = 1, .tokens = &token},
                                      table.packed, 1, out);
            read_back(trial, out, 1, got);
            for (int k = 0; k < table.depth; k++)
                trial_report(trial, got[k], drawn->weights[row * table.depth + k], 0);
        }
    }
}

/* Where blocks are whole chunks, a panel is larger than its rows only by two roundings to a cache line. */
void check_packed_size(struct trial *trial) {
    const struct quant_format *format = own_format(trial);
    if (format->bits <= 0 || format->block % CHUNK) format = &trial_formats[1];
    const int depth = 256 * draw_between(trial, 1, 60);
    trial_describe(trial, "%d columns of %s", depth, format->name);
    ud_error error;
    struct cpu_kernels kernels;
    must(cpu_level_choose(trial->level, &kernels, &error), &error);
    const struct code_layout layout = code_layout_choose(&kernels, format, depth);
    trial_report(trial, (float)layout.bytes / (float)layout.kernel->columns,
                 quant_packed_bytes(format, depth), 2.0 * CACHE_LINE / layout.kernel->columns);
}

/* Rounding to integers must not make a finite answer of a row that is not finite, nor spoil the next row. */
void check_spoiled_rows(struct trial *trial) {
    struct stack stack = {.groups = 1, .depth = DRAW_FROM(trial, 5, 64, 100)};
    draw_part(trial, &stack, own_format(trial), 1);
    trial_describe(trial, "%d to 1 output, %s", stack.depth, own_format(trial)->name);
    load_stack(trial, &stack);
    float *input = draw_values(trial, (size_t)3 * stack.depth, 1, false), got[3];
    input[draw_between(trial, 0, stack.depth - 1)] = NAN;
    input[stack.depth + draw_between(trial, 0, stack.depth - 1)] = -INFINITY;
    struct device_buffer *in = make_buffer(trial, 3, stack.depth), *out = make_buffer(trial, 3, 1);
    reserve_steps(trial, 3, (struct head_shape){0});
    trial->device->ops->write_rows(trial->device, in, 3, input);
    trial->device->ops->linear(trial->device, 3, in, stack.packed, out);
    read_back(trial, out, 3, got);
    for (int row = 0; row < 3; row++) trial_report(trial, isfinite(got[row]) ? 1 : 0, row == 2, 0);
}

/* ---- The fused MLP ---- */

enum grouping { BY_CUMULATIVE_LIST = GROUP_LIST_CUMULATIVE, BY_COUNTS = GROUP_LIST_COUNTS, DENSE, GROUPINGS };

struct mlp {
    struct stack gate_up, down;
    int ends[MAX_GROUPS], rows;
    const float *input;
    float *gated, *got;
    struct device_groups *groups;
    struct device_buffer *in_out, *gated_buffer;
};

static void multiply(struct device *device, int rows, const struct device_groups *groups,
                     const struct device_buffer *in, const struct stack *stack, struct device_buffer *out) {
    if (groups)
        device->ops->grouped_linear(device, groups, in, stack->packed, out);
    else
        device->ops->linear(device, rows, in, stack->packed, out);
}

/* The first way takes two separate products, whose bits the fused operation must then give. */
static void run_mlp(struct trial *trial, const struct mlp *mlp, enum grouping grouping, int first,
                    int count) {
    struct device *device = trial->device;
    const struct device_groups *groups = grouping == DENSE ? NULL : mlp->groups;
    if (groups)
        write_group_list(trial, mlp->groups, mlp->ends, MAX_GROUPS, first, count,
                         (enum group_list_kind)grouping);
    device->ops->write_rows(device, mlp->in_out, count, mlp->input + (size_t)first * mlp->gate_up.depth);
    multiply(device, count, groups, mlp->in_out, &mlp->gate_up, mlp->gated_buffer);
    read_back(trial, mlp->gated_buffer, count, mlp->gated + (size_t)first * mlp->down.depth);
    if (trial->feeding == ALL_AT_ONCE) {
        multiply(device, count, groups, mlp->gated_buffer, &mlp->down, mlp->in_out);
    } else {
        device->ops->write_rows(device, mlp->gated_buffer, count,
                                trial_alloc(trial, count, mlp->down.depth * sizeof(float)));
        device->ops->mlp(device, groups ? 0 : count,
                         &(struct mlp_op){groups, mlp->in_out, mlp->gate_up.packed, mlp->down.packed,
                                          mlp->gated_buffer, mlp->in_out});
    }
    read_back(trial, mlp->in_out, count, mlp->got + (size_t)first * mlp->down.outputs);
}

/* A value near a tie may round either way, so the second product's formula starts from the level's own
 * activations, which are themselves held to the first's. */
static void check_cell(struct trial *trial, struct mlp *mlp, enum grouping grouping) {
    const int hidden = mlp->gate_up.depth, inner = mlp->down.depth;
    for (int first = 0, count; first < mlp->rows; first += count) {
        count = trial->feeding == ONE_BY_ONE ? 1 : mlp->rows;
        run_mlp(trial, mlp, grouping, first, count);
    }
    for (size_t row = 0, group = 0; row < (size_t)mlp->rows; row++) {
        while (grouping != DENSE && (int)row >= mlp->ends[group]) group++;
        report_row(trial, &mlp->gate_up, (int)group, mlp->input + row * hidden, SPREAD_EXACT,
                   mlp->gated + row * inner);
        report_row(trial, &mlp->down, (int)group, mlp->gated + row * inner, SPREAD_ANY,
                   mlp->got + row * hidden);
    }
}

static struct mlp draw_mlp(struct trial *trial, int most_rows) {
    const int hidden = DRAW_FROM(trial, 5, 16, 33), inner = DRAW_FROM(trial, 20, 33, 64, 72, 130);
    const enum dtype dtype = draw_between(trial, 0, DTYPE_COUNT - 1);
    struct mlp mlp = {.gate_up = {.groups = MAX_GROUPS,
                                  .depth = hidden,
                                  .dtype = dtype,
                                  .activation.kind = ACTIVATION_SWIGLU},
                      .down = {.groups = MAX_GROUPS, .depth = inner, .dtype = dtype}};
    draw_part(trial, &mlp.gate_up, draw_format(trial), inner);
    draw_part(trial, &mlp.gate_up, draw_format(trial), inner);
    draw_part(trial, &mlp.down, own_format(trial), hidden);
    for (int group = 0, empty = draw_between(trial, 0, MAX_GROUPS - 1); group < MAX_GROUPS; group++)
        mlp.ends[group] = mlp.rows += group == empty ? 0 : draw_between(trial, 1, most_rows);
    trial_describe(trial, "%d rows of %d through %d, down in %s", mlp.rows, hidden, inner,
                   own_format(trial)->name);

    ud_error error;
    mlp.input = draw_inputs(trial, mlp.rows, hidden, SPREAD_EXACT);
    mlp.gated = trial_alloc(trial, mlp.rows, inner * sizeof(float));
    mlp.got = trial_alloc(trial, mlp.rows, hidden * sizeof(float));
    mlp.groups = must(trial->device->ops->new_groups(trial->device, MAX_GROUPS, &error), &error);
    mlp.in_out = make_buffer(trial, mlp.rows, hidden);
    mlp.gated_buffer = make_buffer(trial, mlp.rows, inner);
    reserve_steps(trial, mlp.rows, (struct head_shape){0});
    return mlp;
}

/* One format, with every activation and every kind of group list. */
void check_mlp_grid(struct trial *trial) {
    struct mlp mlp = draw_mlp(trial, 3);
    for (int kind = ACTIVATION_SWIGLU; kind < ACTIVATION_COUNT; kind++) {
        mlp.gate_up.activation = draw_activation(trial, kind);
        for (enum grouping grouping = 0; grouping < GROUPINGS; grouping++) {
            mlp.gate_up.groups = mlp.down.groups = grouping == DENSE ? 1 : MAX_GROUPS;
            if (grouping != BY_COUNTS) {
                load_stack(trial, &mlp.gate_up);
                load_stack(trial, &mlp.down);
            }
            check_cell(trial, &mlp, grouping);
        }
    }
}

/* Enough rows for several blocks, which threads finish in any order. */
void check_large_mlp(struct trial *trial) {
    trial->number = draw_between(trial, 0, trial_format_count - 1);
    struct mlp mlp = draw_mlp(trial, 200);
    load_stack(trial, &mlp.gate_up);
    load_stack(trial, &mlp.down);
    check_cell(trial, &mlp, BY_COUNTS);
}
