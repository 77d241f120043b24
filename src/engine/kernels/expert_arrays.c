/* Checks a caller's description of a layer of experts, and gives its arrays to a device. */
#include <stdlib.h>

#include "engine/kernels/arguments.h"
#include "engine/kernels/experts.h"
#include "engine/sized_struct.h"

static float silu(float x) {
    return x / (1 + expf(-x));
}

static float gelu(float x) {
    return x * erfcf(-x * (float)M_SQRT1_2) / 2;
}

static float relu_squared(float x) {
    return x < 0 ? 0 : x * x;
}

static const struct activation_rule activations[] = {
    [UD_SWIGLU] = {.kind = ACTIVATION_SWIGLU},
    [UD_GEGLU] = {.kind = ACTIVATION_GEGLU},
    [UD_SWIGLU_OAI] = {ACTIVATION_SWIGLU_OAI, .has_alpha = true, .has_limit = true},
    [UD_SWIGLU_CLAMP_AFTER] = {ACTIVATION_CLAMP_AFTER, .has_limit = true},
    [UD_SWIGLU_CLAMP_BEFORE] = {ACTIVATION_CLAMP_BEFORE, .has_limit = true},
    [UD_SITU] = {ACTIVATION_SITU, .has_alpha = true, .has_limit = true},
    [UD_GEGLU_ERF] = {.of_gate = gelu},
    [UD_SILU] = {.of_gate = silu, .no_up = true},
    [UD_GELU] = {.of_gate = gelu, .no_up = true},
    [UD_RELU_SQUARED] = {.of_gate = relu_squared, .no_up = true},
};

static const struct quant_format formats[] = {
    [UD_CODES_NONE] = {0},
    [UD_CODES_INT8] = {"INT8", CODES_LINEAR, .bits = 8, .zero = 128},
    [UD_CODES_UINT8] = {"INT8", CODES_LINEAR, .bits = 8, .zero = 128},
    [UD_CODES_UINT4] = {"INT4", CODES_LINEAR, .bits = 4, .zero = 8},
    [UD_CODES_E4M3] = {"FP8", CODES_E4M3, .bits = 8},
    [UD_CODES_E2M1] = {"FP4", CODES_E2M1, .bits = 4},
};

static const enum quant_input inputs[] = {
    [UD_INPUTS_FREE] = INPUT_ANY, [UD_INPUTS_INT8] = INPUT_INT8, [UD_INPUTS_MXFP8] = INPUT_MXFP8};

const struct activation_rule *expert_activation(const ud_experts_weights *weights) {
    return &activations[weights->activation];
}

/* ---- Checks ---- */

static bool check_activation(const ud_experts_weights *given, ud_error *error) {
    if (!check_choice("activation", (int)given->activation, "ud_activation", COUNT_OF(activations), error))
        return false;
    const struct activation_rule *rule = expert_activation(given);
    if (rule->has_alpha ? !(given->alpha > 0 && isnormal(given->alpha)) : given->alpha != 0)
        return FAIL(error, UD_ERR_INVALID, "alpha is %g, but this activation %s", given->alpha,
                    rule->has_alpha ? "needs a finite one above 0" : "has none; leave it 0");
    if (given->limit != 0 && !(rule->has_limit && given->limit > 0 && isnormal(given->limit)))
        return FAIL(error, UD_ERR_INVALID, "limit is %g, but this activation %s", given->limit,
                    rule->has_limit ? "needs a finite one above 0, or 0 for none" : "has none; leave it 0");
    return !(given->interleaved && rule->no_up) ||
           FAIL(error, UD_ERR_INVALID, "interleaved is set, but this activation has no up");
}

static bool check_codes(const ud_experts_weights *given, ud_error *error) {
    if (!check_choice("codes", (int)given->codes, "ud_codes", COUNT_OF(formats), error) ||
        !check_choice("inputs", (int)given->inputs, "ud_inputs", COUNT_OF(inputs), error) ||
        !check_dtype("scale_dtype", given->scale_dtype, error))
        return false;
    const bool coded = given->codes != UD_CODES_NONE, floats = formats[given->codes].codes != CODES_LINEAR;
    const bool is_unsigned = given->codes == UD_CODES_UINT8 || given->codes == UD_CODES_UINT4;
    const struct {
        const char *name;
        bool set, allowed;
    } fields[] = {
        {"inputs", given->inputs == UD_INPUTS_INT8, coded && !floats},
        {"inputs", given->inputs == UD_INPUTS_MXFP8, floats},
        {"block_rows", given->block_rows != 0, coded},
        {"block_columns", given->block_columns != 0, coded},
        {"w13_scales", given->w13_scales != NULL, coded},
        {"w2_scales", given->w2_scales != NULL, coded},
        {"w13_zero_points", given->w13_zero_points != NULL, is_unsigned},
        {"w2_zero_points", given->w2_zero_points != NULL, is_unsigned},
        {"e8m0_scales", given->e8m0_scales, floats},
    };
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (fields[i].set && !fields[i].allowed)
            return FAIL(error, UD_ERR_INVALID, "%s is set to something that does not go with these codes",
                        fields[i].name);
    if (coded && !(given->w13_scales && given->w2_scales))
        return FAIL(error, UD_ERR_INVALID, "%s is NULL", given->w13_scales ? "w2_scales" : "w13_scales");
    return check_count("block_rows", given->block_rows, 0, MAX_KERNEL_WIDTH, error) &&
           check_count("block_columns", given->block_columns, 0, MAX_KERNEL_WIDTH, error);
}

bool expert_weights_read(ud_experts_weights *weights, const ud_experts_weights *given, ud_error *error) {
    static const struct sized_struct kind = {"ud_experts_weights", "UD_EXPERTS_WEIGHTS_INIT",
                                             offsetof(ud_experts_weights, limit) + sizeof(float),
                                             sizeof(ud_experts_weights)};
    *weights = (ud_experts_weights)UD_EXPERTS_WEIGHTS_INIT;
    if (!given) return FAIL(error, UD_ERR_INVALID, "weights is NULL");
    if (!sized_struct_read(&kind, weights, given, error) ||
        !check_count("experts", weights->experts, 1, MAX_EXPERTS, error) ||
        !check_count("hidden_size", weights->hidden_size, 1, MAX_KERNEL_WIDTH, error) ||
        !check_count("intermediate_size", weights->intermediate_size, 1, MAX_KERNEL_WIDTH, error))
        return false;
    if (!weights->w13 || !weights->w2)
        return FAIL(error, UD_ERR_INVALID, "%s is NULL", weights->w13 ? "w2" : "w13");
    return check_dtype("dtype", weights->dtype, error) && check_activation(weights, error) &&
           check_codes(weights, error);
}

/* Everything but where the arrays are. */
bool expert_forms_equal(const ud_experts_weights *a, const ud_experts_weights *b) {
    return a->experts == b->experts && a->hidden_size == b->hidden_size &&
           a->intermediate_size == b->intermediate_size && a->dtype == b->dtype &&
           !a->w13_bias == !b->w13_bias && !a->w2_bias == !b->w2_bias && a->interleaved == b->interleaved &&
           a->activation == b->activation && a->alpha == b->alpha && a->limit == b->limit &&
           a->codes == b->codes && a->inputs == b->inputs && a->block_rows == b->block_rows &&
           a->block_columns == b->block_columns && !a->w13_zero_points == !b->w13_zero_points &&
           !a->w2_zero_points == !b->w2_zero_points && a->scale_dtype == b->scale_dtype &&
           a->e8m0_scales == b->e8m0_scales && a->float32_biases == b->float32_biases;
}

/* ---- Tensors ---- */

enum { GATE, UP, DOWN, PARTS };

struct expert_tensors {
    struct array_tensor weights[PARTS], biases[PARTS];
};

static struct array_stack weight_stack(const ud_experts_weights *weights, const char *name, size_t rows,
                                       size_t columns, bool zero_points, struct array_fault *fault) {
    static const enum quant_scales scales[] = {
        [UD_FLOAT32] = SCALES_F32, [UD_FLOAT16] = SCALES_F16, [UD_BFLOAT16] = SCALES_BF16};
    struct array_stack stack = {.name = name,
                                .rows = rows,
                                .columns = columns,
                                .dtype = (enum dtype)weights->dtype,
                                .format = formats[weights->codes],
                                .twos_complement = weights->codes == UD_CODES_INT8,
                                .block_rows = weights->block_rows ? (size_t)weights->block_rows : rows,
                                .fault = fault};
    stack.format.block = weights->block_columns;
    stack.format.scales = weights->e8m0_scales ? SCALES_E8M0 : scales[weights->scale_dtype];
    stack.format.input = inputs[weights->inputs];
    if (zero_points) {
        stack.format.offset = OFFSET_ZERO_POINT;
        stack.format.zero = 0;
    }
    return stack;
}

/* Like the weights, it has a row for each output. */
static struct array_stack bias_stack(const ud_experts_weights *weights, const char *name, size_t rows) {
    return (struct array_stack){.name = name,
                                .rows = rows,
                                .columns = 1,
                                .dtype = weights->float32_biases ? DTYPE_F32 : (enum dtype)weights->dtype};
}

void expert_arrays_aim(struct expert_arrays *arrays, const ud_experts_weights *weights) {
    arrays->w13.elements = weights->w13;
    arrays->w13.scales = weights->w13_scales;
    arrays->w13.zero_points = weights->w13_zero_points;
    arrays->w13_bias.elements = weights->w13_bias;
    arrays->w2.elements = weights->w2;
    arrays->w2.scales = weights->w2_scales;
    arrays->w2.zero_points = weights->w2_zero_points;
    arrays->w2_bias.elements = weights->w2_bias;
    atomic_store(&arrays->fault.failed, false);
}

bool expert_arrays_open(struct expert_arrays *arrays, const ud_experts_weights *weights, ud_error *error) {
    const size_t hidden = weights->hidden_size, inner = weights->intermediate_size;
    const size_t sides = expert_activation(weights)->no_up ? 1 : 2, step = weights->interleaved ? 2 : 1;
    arrays->w13 =
        weight_stack(weights, "w13", sides * inner, hidden, weights->w13_zero_points, &arrays->fault);
    arrays->w2 = weight_stack(weights, "w2", hidden, inner, weights->w2_zero_points, &arrays->fault);
    arrays->w13_bias = bias_stack(weights, "w13_bias", sides * inner);
    arrays->w2_bias = bias_stack(weights, "w2_bias", hidden);
    expert_arrays_aim(arrays, weights);
    arrays->experts = allocate_zeroed(weights->experts, sizeof *arrays->experts, "the experts", error);
    for (int i = 0; arrays->experts && i < weights->experts; i++) {
        struct expert_tensors *expert = &arrays->experts[i];
        for (size_t side = 0; side < sides; side++) {
            const size_t first = weights->interleaved ? side : side * inner;
            array_tensor_open(&expert->weights[side], &arrays->w13, i, first, step, inner);
            if (weights->w13_bias)
                array_tensor_open(&expert->biases[side], &arrays->w13_bias, i, first, step, inner);
        }
        array_tensor_open(&expert->weights[DOWN], &arrays->w2, i, 0, 1, hidden);
        if (weights->w2_bias) array_tensor_open(&expert->biases[DOWN], &arrays->w2_bias, i, 0, 1, hidden);
    }
    return arrays->experts != NULL;
}

void expert_arrays_close(struct expert_arrays *arrays) {
    free(arrays->experts);
}

static const struct tensor *if_open(const struct array_tensor *array) {
    return array->stack ? &array->tensor : NULL;
}

/* A device takes floats that are not finite for a damaged file. These are the caller's arguments. */
static bool blame_floats(const struct expert_arrays *arrays, size_t experts, ud_error *error) {
    const struct array_stack *const stacks[] = {&arrays->w13, &arrays->w2, &arrays->w13_bias,
                                                &arrays->w2_bias};
    for (size_t i = 0; error->status == UD_ERR_CORRUPT && i < COUNT_OF(stacks); i++) {
        const struct array_stack *stack = stacks[i];
        const char *floats = stack->format.bits ? NULL : stack->elements;
        for (size_t row = 0; floats && row < experts * stack->rows; row++)
            if (!dtype_all_finite(stack->dtype, floats + row * array_row_bytes(stack), stack->columns))
                return FAIL(
                    error, UD_ERR_INVALID,
                    "%s holds a NaN or an infinity in row %zu of matrix %zu, but must be finite to be packed",
                    stack->name, row % stack->rows, row / stack->rows);
    }
    return false;
}

bool expert_arrays_load(const struct expert_arrays *arrays, const ud_experts_weights *form, bool lent,
                        struct device *device, struct expert_weights *matrices, ud_error *error) {
    for (int i = 0; i < form->experts; i++) {
        const struct expert_tensors *expert = &arrays->experts[i];
        const struct matrix_source down = {.weights = {&expert->weights[DOWN].tensor},
                                           .biases = {if_open(&expert->biases[DOWN])},
                                           .dtype = (enum dtype)form->dtype,
                                           .group = i,
                                           .group_count = form->experts,
                                           .use = MATRIX_EXPERTS,
                                           .lent = lent};
        struct matrix_source gate_up = down;
        gate_up.activation = (struct activation){expert_activation(form)->kind, form->alpha, form->limit};
        for (int side = GATE; side <= UP; side++) {
            gate_up.weights[side] = if_open(&expert->weights[side]);
            gate_up.biases[side] = if_open(&expert->biases[side]);
        }
        if (!device->ops->load_matrix(device, &gate_up, &matrices->gate_up, error) ||
            !device->ops->load_matrix(device, &down, &matrices->down, error))
            return blame_floats(arrays, form->experts, error);
    }
    return true;
}
