#include "kernels/formulas.h"
#include "kernels/trial.h"

enum { MAX_GROUPS = 5 };

/* A stack of matrices on the device, and as floats with each one's parts joined. */
struct stack {
    struct device_matrix *packed;
    struct activation activation;
    enum dtype dtype;
    int groups, rows, depth, outputs;
    float *weights, *bias;
};

static struct stack draw_stack(struct trial *trial, bool gated, int groups) {
    struct stack stack = {.groups = groups,
                          .depth = DRAW_FROM(trial, 1, 2, 3, 4, 5, 7, 16, 31, 33, 64, 127, 130, 259, 577)};
    const int parts = gated ? 2 : draw_between(trial, 1, MAX_MATRIX_PARTS);
    int part_rows[MAX_MATRIX_PARTS];
    for (int part = 0; part < parts; part++) {
        part_rows[part] =
            gated && part ? part_rows[0] : DRAW_FROM(trial, 1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 50);
        stack.rows += part_rows[part];
    }
    stack.outputs = stack.rows / (gated ? 2 : 1);
    stack.dtype = draw_between(trial, 0, DTYPE_COUNT - 1);
    if (gated)
        stack.activation =
            draw_activation(trial, draw_between(trial, ACTIVATION_SWIGLU, ACTIVATION_COUNT - 1));
    /* Short values are the same in every type, so they also check conversion at load. */
    const bool convert = draw_between(trial, 0, 3) == 0, biased = draw_between(trial, 0, 1);
    stack.weights = draw_values(trial, (size_t)groups * stack.rows * stack.depth, 1, convert);
    stack.bias = draw_values(trial, (size_t)groups * stack.rows, 1, false);

    for (int group = 0, first = 0; group < groups; group++) {
        struct matrix_source source = {
            .dtype = stack.dtype, .activation = stack.activation, .group = group, .group_count = groups};
        for (int part = 0; part < parts; first += part_rows[part++]) {
            enum dtype stored = convert ? (enum dtype)draw_between(trial, 0, DTYPE_COUNT - 1) : stack.dtype;
            source.weights[part] = make_tensor(trial, stack.weights + (size_t)first * stack.depth,
                                               part_rows[part], stack.depth, stored);
            if (biased && draw_between(trial, 0, 3))
                source.biases[part] = make_tensor(trial, stack.bias + first, 1, part_rows[part], stored);
            else
                memset(stack.bias + first, 0, part_rows[part] * sizeof(float));
        }
        load_group(trial, &source, &stack.packed);
    }
    return stack;
}

/* `input_rounding` is the relative error with which a level may take the inputs. */
static struct outcome dot(const struct stack *stack, int row, const float *input, double input_rounding) {
    double sum = stack->bias[row], size = fabs(sum);
    for (int k = 0; k < stack->depth; k++) {
        double term = (double)stack->weights[(size_t)row * stack->depth + k] * input[k];
        sum += term;
        size += fabs(term);
    }
    return (struct outcome){.expected = sum,
                            .bound = ((stack->depth + 2) * ROUNDING + input_rounding) * size};
}

static void report_row(struct trial *trial, const struct stack *stack, int group, const float *input,
                       bool short_inputs, const float *got) {
    const double rounding = stack->dtype == DTYPE_BF16 && !short_inputs ? 0x1p-8 : 0;
    for (int i = 0, row = group * stack->rows; i < stack->outputs; i++, row++) {
        struct outcome formula = {0};
        if (trial->wants_formula) formula = dot(stack, row, input, rounding);
        if (trial->wants_formula && stack->activation.kind != ACTIVATION_NONE)
            formula = formula_of_activation(stack->activation, formula,
                                            dot(stack, row + stack->outputs, input, rounding));
        trial_report(trial, got[i], formula.expected, formula.bound);
    }
}

static int draw_row_count(struct trial *trial) {
    return draw_between(trial, 0, 9) ? draw_between(trial, 1, 26) : draw_between(trial, 140, 160);
}

static void describe(struct trial *trial, const struct stack *stack, int rows) {
    trial_describe(trial, "%d rows, %d groups of %d to %d outputs, %s, activation %d (%g, %g)", rows,
                   stack->groups, stack->depth, stack->outputs, dtype_name(stack->dtype),
                   (int)stack->activation.kind, stack->activation.alpha, stack->activation.limit);
}

/* One matrix, or one for each head, with spare columns between the heads. */
void check_linear(struct trial *trial) {
    const bool gated = draw_between(trial, 0, 1), short_inputs = draw_between(trial, 0, 3) > 0;
    const struct stack stack = draw_stack(trial, gated, DRAW_FROM(trial, 1, 1, 1, 1, 3));
    const int rows = draw_row_count(trial), spare = stack.groups > 1 ? draw_between(trial, 0, 3) : 0;
    const size_t in_step = stack.depth + spare, out_step = stack.outputs + spare;
    const size_t in_width = stack.groups * in_step, out_width = stack.groups * out_step;
    const float *input = draw_values(trial, rows * in_width, (float)DRAW_FROM(trial, 1, 1, 64), short_inputs);
    describe(trial, &stack, rows);

    struct device_buffer *in = make_buffer(trial, rows, (int)in_width),
                         *out = make_buffer(trial, rows, (int)out_width);
    float *got = trial_alloc(trial, rows * out_width, sizeof *got);
    reserve_steps(trial, rows, (struct head_shape){stack.groups, 1, 2, 2, false});
    for (int first = 0, count; (count = trial_chunk(trial, rows - first)); first += count) {
        trial->device->ops->write_rows(trial->device, in, count, input + first * in_width);
        trial->device->ops->linear(trial->device, count, in, stack.packed, out);
        read_back(trial, out, count, got + first * out_width);
    }
    for (int i = 0; i < rows * stack.groups; i++) {
        report_row(trial, &stack, i % stack.groups, input + i * in_step, short_inputs, got + i * out_step);
        for (int untouched = 0; untouched < spare; untouched++)
            trial_report(trial, got[i * out_step + stack.outputs + untouched], 0, 0);
    }
}

/* Rows sorted by expert, some experts with none and some with many. */
void check_grouped_linear(struct trial *trial) {
    const struct stack stack =
        draw_stack(trial, draw_between(trial, 0, 2) > 0, draw_between(trial, 1, MAX_GROUPS));
    const enum group_list_kind kind = draw_between(trial, 0, 1) ? GROUP_LIST_COUNTS : GROUP_LIST_CUMULATIVE;
    int ends[MAX_GROUPS] = {0}, rows = 0;
    for (int group = 0; group < stack.groups; group++)
        ends[group] = rows +=
            group == stack.groups / 2 || draw_between(trial, 0, 1) ? draw_row_count(trial) : 0;
    const float *input = draw_values(trial, (size_t)rows * stack.depth, 1, true);
    describe(trial, &stack, rows);

    ud_error error;
    struct device_groups *groups =
        must(trial->device->ops->new_groups(trial->device, stack.groups, &error), &error);
    struct device_buffer *in = make_buffer(trial, rows, stack.depth),
                         *out = make_buffer(trial, rows, stack.outputs);
    float *got = trial_alloc(trial, (size_t)rows * stack.outputs, sizeof *got);
    reserve_steps(trial, rows, (struct head_shape){0});
    for (int first = 0, count; (count = trial_chunk(trial, rows - first)); first += count) {
        trial->device->ops->write_rows(trial->device, in, count, input + (size_t)first * stack.depth);
        write_group_list(trial, groups, ends, stack.groups, first, count, kind);
        trial->device->ops->grouped_linear(trial->device, groups, in, stack.packed, out);
        read_back(trial, out, count, got + (size_t)first * stack.outputs);
    }
    for (int group = 0, row = 0; group < stack.groups; group++)
        for (; row < ends[group]; row++)
            report_row(trial, &stack, group, input + (size_t)row * stack.depth, true,
                       got + (size_t)row * stack.outputs);
}

/* Every row of a packed matrix comes back exactly. */
void check_embedding(struct trial *trial) {
    const struct stack table = draw_stack(trial, false, 1);
    const float scale = (float)DRAW_FROM(trial, 1, 12);
    describe(trial, &table, table.rows);
    int32_t *tokens = trial_alloc(trial, table.rows, sizeof *tokens);
    for (int i = 0; i < table.rows; i++) tokens[i] = table.rows - 1 - i;

    struct device_buffer *reversed = make_buffer(trial, table.rows, table.depth),
                         *out = make_buffer(trial, table.rows, table.depth);
    float *got = trial_alloc(trial, (size_t)table.rows * table.depth, sizeof *got);
    reserve_steps(trial, table.rows, (struct head_shape){0});
    trial->device->ops->embed(trial->device, &(struct batch){.row_count = table.rows, .tokens = tokens},
                              table.packed, scale, reversed);
    trial->device->ops->gather_rows(trial->device, reversed, tokens, table.rows, out);
    read_back(trial, out, table.rows, got);
    for (int i = 0; i < table.rows * table.depth; i++)
        trial_report(trial, got[i], table.weights[i] * scale, 0);
}
