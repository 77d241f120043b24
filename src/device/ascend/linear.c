/* Products with a matrix of any form, and the form of floats: [group][output][depth], as they are stored. */
#include "device/ascend/matrix.h"

enum { MAX_FUSED_QUANTIZED_WIDTH = 4096 };

void npu_grouped_product(struct npu *npu, const struct grouped_product *product,
                         const struct device_groups *groups, struct view out) {
    enum { ONE_OUTPUT = 3, BY_ROWS = 0, COUNTS = 1 };
#define INPUTS                                                                                               \
    LIST(product->in.rows), LIST(product->weights), LIST(product->bias), LIST(product->scales), NULL,        \
        LIST(product->expansion_scales), LIST(product->expansion_offsets), LIST(product->in.scales),         \
        T(groups->list), NULL, NULL, NULL, ONE_OUTPUT, BY_ROWS, COUNTS, 0
    if (npu_prefers(npu, OPERATOR_GroupedMatmulV5, "aclnnGroupedMatmulV4 is used"))
        LAUNCH(npu, GroupedMatmulV5, INPUTS, NULL, LIST(out), NULL, NULL);
    else
        LAUNCH(npu, GroupedMatmulV4, INPUTS, LIST(out), NULL, NULL);
}

static void allocate_floats(struct npu *npu, struct device_matrix *matrix,
                            const struct matrix_source *source) {
    (void)source;
    if (matrix->use == MATRIX_EXPERTS && !matrix_sides_fit(matrix))
        work_refuse(&npu->notes, "CANN's grouped product takes %d experts and sides of %d at most",
                    MAX_PRODUCT_GROUPS, MAX_PRODUCT_SIDE);
    matrix->arrays[ARRAY_WEIGHTS] = npu_allocate(npu, type_of_dtype(matrix->dtype),
                                                 SHAPE(matrix->groups, matrix->outputs, matrix->depth));
}

static void multiply_floats(struct npu *npu, const struct device_matrix *matrix, struct product_input in,
                            const struct device_groups *groups, struct view out) {
    const struct view weights = view_swap(matrix->arrays[ARRAY_WEIGHTS], 1, 2);
    if (groups) {
        npu_grouped_product(
            npu, &(struct grouped_product){.in = in, .weights = weights, .bias = matrix->bias}, groups, out);
    } else if (view_exists(matrix->bias) && npu_prefers(npu, OPERATOR_Addmm, "the bias is added apart")) {
        LAUNCH(npu, Addmm, T(view_at(matrix->bias, 0, 0)), T(in.rows), T(view_at(weights, 0, 0)), REAL(1),
               REAL(1), T(out), 0);
    } else {
        if (npu_prefers(npu, OPERATOR_Matmul, "the batched product is used"))
            LAUNCH(npu, Matmul, T(in.rows), T(view_at(weights, 0, 0)), T(out), 0);
        else
            LAUNCH(npu, BatchMatMul, T(view_lift(in.rows, 0)), T(weights), T(view_lift(out, 0)), 0);
        if (view_exists(matrix->bias)) LAUNCH(npu, Add, T(out), T(matrix->bias), REAL(1), T(out));
    }
}

const struct weight_form float_form = {.allocate = allocate_floats, .multiply = multiply_floats};

/* Each row's own expert's bias is a grouped product with a column of ones. */
static struct view bias_rows(struct npu *npu, const struct device_matrix *matrix,
                             const struct device_groups *groups) {
    if (!groups) return matrix->bias;
    const struct view zeros = npu_temporary(npu, npu->type, SHAPE(groups->rows, 1));
    const struct view rows = npu_temporary(npu, npu->type, SHAPE(groups->rows, matrix->outputs));
    npu_zero(npu, zeros);
    npu_grouped_product(
        npu,
        &(struct grouped_product){.in.rows = npu_plus(npu, zeros, 1), .weights = view_lift(matrix->bias, 1)},
        groups, rows);
    return rows;
}

static struct product_input input_for(struct npu *npu, const struct device_matrix *matrix, struct view rows) {
    rows = npu_as(npu, type_of_dtype(matrix->dtype), rows);
    return matrix->form->quantize ? matrix->form->quantize(npu, matrix, rows)
                                  : (struct product_input){.rows = rows};
}

/* Before any activation. The result is `room` if that has the right type and width. */
static struct view multiply(struct npu *npu, const struct device_matrix *matrix, struct product_input in,
                            const struct device_groups *groups, struct view room) {
    const bool fits =
        view_exists(room) && room.type == type_of_dtype(matrix->dtype) && view_width(room) == matrix->outputs;
    const struct view out = fits ? room
                                 : npu_temporary(npu, type_of_dtype(matrix->dtype),
                                                 SHAPE(in.rows.shape.sizes[0], matrix->outputs));
    matrix->form->multiply(npu, matrix, in, groups, out);
    if (matrix->form != &float_form && view_exists(matrix->bias)) {
        const struct view bias = bias_rows(npu, matrix, groups);
        LAUNCH(npu, Add, T(out), T(bias), REAL(1), T(out));
    }
    return out;
}

static void apply(struct npu *npu, const struct device_matrix *matrix, struct product_input in,
                  const struct device_groups *groups, struct view out) {
    const struct view sums = multiply(npu, matrix, in, groups, out);
    if (matrix->activation.kind != ACTIVATION_NONE)
        npu_activate(npu, matrix->activation, sums, out);
    else if (sums.memory != out.memory)
        npu_copy(npu, out, sums);
}

/* The start of each head's part of some rows, as [heads][rows][size]. */
static struct view head_parts(struct view rows, int heads, int size) {
    return view_swap(view_narrow(view_split(rows, 1, view_width(rows) / heads), 2, 0, size), 0, 1);
}

void npu_linear(struct device *device, int rows, const struct device_buffer *in,
                const struct device_matrix *matrix, struct device_buffer *out) {
    struct npu *npu = npu_begin_operation(device);
    if (rows == 0) return;
    if (matrix->use != MATRIX_HEADS) {
        apply(npu, matrix, input_for(npu, matrix, buffer_rows(in, rows)), NULL, buffer_rows(out, rows));
        return;
    }
    const struct view parts =
        npu_as(npu, npu->type, head_parts(buffer_rows(in, rows), matrix->groups, matrix->depth));
    struct view sums = npu_batch_product(npu, parts, view_swap(matrix->arrays[ARRAY_WEIGHTS], 1, 2));
    if (view_exists(matrix->bias)) sums = npu_add(npu, sums, view_lift(matrix->bias, 1), 1);
    npu_copy(npu, head_parts(buffer_rows(out, rows), matrix->groups, matrix->outputs), sums);
}

void npu_grouped_linear(struct device *device, const struct device_groups *groups,
                        const struct device_buffer *in, const struct device_matrix *matrix,
                        struct device_buffer *out) {
    struct npu *npu = npu_begin_operation(device);
    if (groups->rows > 0)
        apply(npu, matrix, input_for(npu, matrix, buffer_rows(in, groups->rows)), groups,
              buffer_rows(out, groups->rows));
}

static bool activation_can_quantize(const struct npu *npu, const struct mlp_op *op) {
    return op->gate_up->activation.kind == ACTIVATION_SWIGLU &&
           op->down->form->quantize == npu_quantize_int8 && !view_exists(op->down->input_factor) &&
           op->down->depth <= MAX_FUSED_QUANTIZED_WIDTH && npu_has(npu, OPERATOR_DequantSwigluQuant);
}

void npu_mlp(struct device *device, int rows, const struct mlp_op *op) {
    struct npu *npu = npu_begin_operation(device);
    if (op->groups) rows = op->groups->rows;
    if (rows == 0) return;
    struct product_input in = input_for(npu, op->gate_up, buffer_rows(op->in, rows));
    if (activation_can_quantize(npu, op)) {
        const struct view both = multiply(npu, op->gate_up, in, op->groups, (struct view){0});
        in.rows = npu_temporary(npu, ACL_INT8, SHAPE(rows, op->down->depth));
        in.scales = npu_temporary(npu, ACL_FLOAT, SHAPE(rows));
        LAUNCH(npu, DequantSwigluQuant, T(both), NULL, NULL, NULL, NULL, NULL, NULL, true, "dynamic",
               T(in.rows), T(in.scales));
    } else {
        apply(npu, op->gate_up, in, op->groups, buffer_rows(op->gated, rows));
        in = input_for(npu, op->down, buffer_rows(op->gated, rows));
    }
    apply(npu, op->down, in, op->groups, buffer_rows(op->out, rows));
}

void npu_embed(struct device *device, const struct batch *batch, const struct device_matrix *table,
               float scale, struct device_buffer *out) {
    struct npu *npu = npu_begin_operation(device);
    if (batch->row_count == 0) return;
    const struct view rows = buffer_rows(out, batch->row_count);
    npu_select_rows(npu, view_at(table->arrays[ARRAY_WEIGHTS], 0, 0),
                    view_narrow(npu->tokens, 0, 0, batch->row_count), rows);
    if (scale != 1) LAUNCH(npu, Muls, T(rows), REAL(scale), T(rows));
}
