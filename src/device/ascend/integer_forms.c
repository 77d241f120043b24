/* The forms of integer weights: W8A8, W4A8, and weights alone, which the operator expands as it reads them.
 */
#include "device/ascend/matrix.h"

#define NOT_ON_INTEGERS "rows are not quantized"

enum {
    NIBBLES_PER_WORD = 8,
    INT4_BLOCK = 256, /* the only one that W4A8 has */
    MAX_INT4_DEPTH = 18432,
    BLOCK_MULTIPLE = 32,
    MAX_950_EXPERT_BLOCK = 256, /* or a half, a quarter or an eighth of it */
};

static const struct quantization *first_part(const struct matrix_source *source) {
    return source->weights[0]->quantization;
}

static bool every_part(const struct matrix_source *source,
                       bool (*holds)(const struct quantization *part, const struct quantization *first)) {
    for (int part = 0; part < MAX_MATRIX_PARTS && source->weights[part]; part++)
        if (!holds(source->weights[part]->quantization, first_part(source))) return false;
    return true;
}

static bool is_symmetric_with_int8_rows(const struct quant_format *format) {
    return format->codes == CODES_LINEAR && format->offset == OFFSET_NONE && !format->group &&
           format->zero == 1 << (format->bits - 1) &&
           (format->input == INPUT_INT8 || format->input == INPUT_INT8_STATIC);
}

static struct view scalar_on_card(struct npu *npu, float value) {
    const struct view view = npu_allocate(npu, ACL_FLOAT, SHAPE(1));
    npu_store(npu, view, &value);
    return view;
}

struct product_input npu_quantize_int8(struct npu *npu, const struct device_matrix *matrix,
                                       struct view rows) {
    struct product_input in = {.rows = npu_temporary(npu, ACL_INT8, rows.shape)};
    if (view_exists(matrix->input_factor)) {
        /* In 16 bits the factor would be a percent off, and the operator wants it in the rows' type. */
        const struct view wide = npu_as(npu, ACL_FLOAT, rows);
        LAUNCH(npu, AscendQuantV3, T(wide), T(matrix->input_factor), T(matrix->input_zero), false, "round",
               ACL_INT8, -1, T(in.rows));
    } else {
        in.scales = npu_temporary(npu, ACL_FLOAT, SHAPE(rows.shape.sizes[0]));
        LAUNCH(npu, DynamicQuant, T(rows), NULL, T(in.rows), T(in.scales));
    }
    return in;
}

/* Of weights laid out [depth][outputs], two to a byte. */
static void set_nibble(const struct row_to_pack *job, int column, int level) {
    uint8_t *bytes = job->arrays[ARRAY_WEIGHTS];
    bytes[((size_t)column * job->matrix->outputs + job->output) / 2] |=
        (uint8_t)((level & 0xF) << job->output % 2 * 4);
}

/* ---- W8A8: weights [output][depth], a scale for each output, and for a static scheme what its zero point
 * adds ---- */

static bool is_w8a8(const struct quantization *part, const struct quantization *first) {
    (void)first;
    return is_symmetric_with_int8_rows(&part->format) && part->format.bits > 4 && part->format.block == 0;
}

static bool shares_static_input(const struct quantization *part, const struct quantization *first) {
    return part->format.input == INPUT_INT8_STATIC && part->input_scale == first->input_scale &&
           part->input_zero == first->input_zero;
}

static bool takes_int8(struct npu *npu, const struct device_matrix *matrix,
                       const struct matrix_source *source) {
    const bool dense = matrix->use != MATRIX_EXPERTS;
    return every_part(source, is_w8a8) &&
           (dense ? matrix->depth <= MAX_PRODUCT_SIDE : matrix_sides_fit(matrix)) &&
           npu_prefers(npu, OPERATOR_DynamicQuant, NOT_ON_INTEGERS) &&
           (!dense || npu_has(npu, OPERATOR_QuantMatmulV4) ||
            npu_prefers(npu, OPERATOR_QuantMatmulV5, NOT_ON_INTEGERS));
}

/* The grouped product tells the output's type by that of the scales. */
static enum dtype int8_scale_dtype(const struct device_matrix *matrix) {
    return matrix->use == MATRIX_EXPERTS && matrix->dtype == DTYPE_BF16 ? DTYPE_BF16 : DTYPE_F32;
}

static void allocate_int8(struct npu *npu, struct device_matrix *matrix, const struct matrix_source *source) {
    const struct shape per_output = SHAPE(matrix->groups, matrix->outputs);
    matrix->arrays[ARRAY_WEIGHTS] =
        npu_allocate(npu, ACL_INT8, SHAPE(matrix->groups, matrix->outputs, matrix->depth));
    matrix->arrays[ARRAY_SCALES] = npu_allocate(npu, type_of_dtype(int8_scale_dtype(matrix)), per_output);
    if (first_part(source)->format.input != INPUT_INT8_STATIC) return;
    if (matrix->use == MATRIX_EXPERTS || matrix->dtype != DTYPE_BF16 ||
        !every_part(source, shares_static_input)) {
        work_detour(&npu->notes,
                    "each row is scaled by itself, as static scales are only for dense bfloat16 layers "
                    "that share one");
    } else if (npu_prefers(npu, OPERATOR_AscendQuantV3, "each row is scaled by itself")) {
        matrix->arrays[ARRAY_OFFSETS] = npu_allocate(npu, ACL_FLOAT, per_output);
        matrix->input_factor = scalar_on_card(npu, 1 / first_part(source)->input_scale);
        matrix->input_zero = scalar_on_card(npu, first_part(source)->input_zero);
    }
}

static void pack_int8(const struct row_to_pack *job) {
    const struct device_matrix *matrix = job->matrix;
    const bool fixed_input = view_exists(matrix->input_factor);
    const float scale = job->row.scales[0] * (fixed_input ? job->quantization->input_scale : 1);
    int8_t *levels = (int8_t *)job->arrays[ARRAY_WEIGHTS] + (size_t)job->output * matrix->depth;
    int sum = 0;
    for (int i = 0; i < matrix->depth; i++)
        sum += levels[i] = (int8_t)(job->row.codes[i] - job->quantization->format.zero);
    dtype_set(int8_scale_dtype(matrix), job->arrays[ARRAY_SCALES], job->output, scale);
    if (fixed_input)
        ((float *)job->arrays[ARRAY_OFFSETS])[job->output] =
            -job->quantization->input_zero * (float)sum * scale;
}

static void multiply_int8(struct npu *npu, const struct device_matrix *matrix, struct product_input in,
                          const struct device_groups *groups, struct view out) {
    const struct view *arrays = matrix->arrays;
    if (groups) {
        npu_grouped_product(npu,
                            &(struct grouped_product){.in = in,
                                                      .weights = view_swap(arrays[ARRAY_WEIGHTS], 1, 2),
                                                      .scales = arrays[ARRAY_SCALES]},
                            groups, out);
        return;
    }
    const struct view weights = view_at(arrays[ARRAY_WEIGHTS], 0, 0),
                      scales = view_at(arrays[ARRAY_SCALES], 0, 0);
    const struct view bias =
        view_exists(arrays[ARRAY_OFFSETS]) ? view_at(arrays[ARRAY_OFFSETS], 0, 0) : arrays[ARRAY_OFFSETS];
    if (npu_prefers(npu, OPERATOR_QuantMatmulV5, "aclnnQuantMatmulV4 is used"))
        LAUNCH(npu, QuantMatmulV5, T(in.rows), T(weights), T(in.scales), T(scales), NULL, NULL, NULL, NULL,
               T(bias), false, true, 0, T(out));
    else
        LAUNCH(npu, QuantMatmulV4, T(in.rows), T(weights), T(scales), NULL, T(in.scales), T(bias), false,
               true, T(out));
}

const struct weight_form int8_form = {takes_int8, allocate_int8, pack_int8, npu_quantize_int8, multiply_int8};

/* ---- W4A8: weights [depth][output], scales [block][output], and a correction for each output. The card
 * splits a row into two int4 halves, the lower less 8, and the correction puts that 8 back. ---- */

static bool is_w4a8(const struct quantization *part, const struct quantization *first) {
    (void)first;
    return is_symmetric_with_int8_rows(&part->format) && part->format.bits <= 4 &&
           part->format.block % INT4_BLOCK == 0;
}

static bool takes_int4(struct npu *npu, const struct device_matrix *matrix,
                       const struct matrix_source *source) {
    if (!every_part(source, is_w4a8)) return false;
    const bool fits = matrix_sides_fit(matrix) && matrix->depth % INT4_BLOCK == 0 &&
                      matrix->depth <= MAX_INT4_DEPTH && matrix->outputs % NIBBLES_PER_WORD == 0;
    return npu->chip != CHIP_950 && fits && npu_prefers(npu, OPERATOR_DynamicQuant, NOT_ON_INTEGERS) &&
           npu_prefers(npu, matrix->use == MATRIX_EXPERTS ? OPERATOR_GroupedMatmulV5 : OPERATOR_QuantMatmulV5,
                       NOT_ON_INTEGERS);
}

static void allocate_int4(struct npu *npu, struct device_matrix *matrix, const struct matrix_source *source) {
    (void)source;
    matrix->arrays[ARRAY_WEIGHTS] = npu_allocate(
        npu, ACL_INT32, SHAPE(matrix->groups, matrix->depth, matrix->outputs / NIBBLES_PER_WORD));
    matrix->arrays[ARRAY_SCALES] =
        npu_allocate(npu, ACL_UINT64, SHAPE(matrix->groups, matrix->depth / INT4_BLOCK, matrix->outputs));
    matrix->arrays[ARRAY_OFFSETS] = npu_allocate(npu, ACL_FLOAT, SHAPE(matrix->groups, matrix->outputs));
}

static void pack_int4(const struct row_to_pack *job) {
    enum { UNREAD_BITS = (1 << 13) - 1 }; /* of a scale, which the correction must do without as well */
    const struct quant_format *format = &job->quantization->format;
    const int depth = job->matrix->depth;
    double correction = 0;
    for (int first = 0; first < depth; first += INT4_BLOCK) {
        const uint32_t scale =
            (f32_to_bits(job->row.scales[first / quant_block_size(format, depth)]) + UNREAD_BITS / 2) &
            ~(uint32_t)UNREAD_BITS;
        int sum = 0;
        for (int i = first; i < first + INT4_BLOCK; i++) {
            sum += job->row.codes[i] - format->zero;
            set_nibble(job, i, job->row.codes[i] - format->zero);
        }
        ((uint64_t *)
             job->arrays[ARRAY_SCALES])[(size_t)first / INT4_BLOCK * job->matrix->outputs + job->output] =
            scale;
        correction += 8.0 * sum * f32_from_bits(scale);
    }
    ((float *)job->arrays[ARRAY_OFFSETS])[job->output] = (float)correction;
}

static void multiply_int4(struct npu *npu, const struct device_matrix *matrix, struct product_input in,
                          const struct device_groups *groups, struct view out) {
    const struct view *arrays = matrix->arrays;
    if (groups)
        npu_grouped_product(npu,
                            &(struct grouped_product){.in = in,
                                                      .weights = arrays[ARRAY_WEIGHTS],
                                                      .bias = arrays[ARRAY_OFFSETS],
                                                      .scales = arrays[ARRAY_SCALES]},
                            groups, out);
    else
        LAUNCH(npu, QuantMatmulV5, T(in.rows), T(view_at(arrays[ARRAY_WEIGHTS], 0, 0)),
               T(view_lift(in.scales, 1)), T(view_at(arrays[ARRAY_SCALES], 0, 0)), NULL, NULL, NULL,
               T(view_at(arrays[ARRAY_OFFSETS], 0, 0)), NULL, false, false, INT4_BLOCK, T(out));
}

const struct weight_form int4_form = {takes_int4, allocate_int4, pack_int4, npu_quantize_int8, multiply_int4};

/* ---- Weights alone: (level + offset) * scale, with levels [depth][output] in 4 or 8 bits, and the others
 * [block][output] ---- */

static int columns_per_scale(const struct quant_format *format) {
    return format->group ? format->group : format->block;
}

static bool is_linear_like(const struct quantization *part, const struct quantization *first) {
    return part->format.codes == CODES_LINEAR && (part->format.bits <= 4) == (first->format.bits <= 4) &&
           columns_per_scale(&part->format) == columns_per_scale(&first->format);
}

/* 0 for a whole row. */
static int block_of(const struct device_matrix *matrix, const struct matrix_source *source) {
    const int columns = columns_per_scale(&first_part(source)->format);
    return columns < matrix->depth ? columns : 0;
}

static bool takes_weights(struct npu *npu, const struct device_matrix *matrix,
                          const struct matrix_source *source) {
    const int block = block_of(matrix, source);
    const bool nibbles = first_part(source)->format.bits <= 4;
    const bool fits = matrix_sides_fit(matrix) && (!nibbles || matrix->outputs % NIBBLES_PER_WORD == 0) &&
                      (block == 0 || (block % BLOCK_MULTIPLE == 0 && matrix->depth % block == 0));
    if (!fits || !every_part(source, is_linear_like)) return false;
    if (matrix->use == MATRIX_EXPERTS)
        return block == 0 || (nibbles && npu_has(npu, OPERATOR_GroupedMatmulV5) &&
                              (npu->chip != CHIP_950 || MAX_950_EXPERT_BLOCK % block == 0));
    return npu_has(npu, OPERATOR_WeightQuantBatchMatmulV2);
}

static void allocate_weights(struct npu *npu, struct device_matrix *matrix,
                             const struct matrix_source *source) {
    const struct quant_format *format = &first_part(source)->format;
    const int block = matrix->block = block_of(matrix, source);
    const struct shape per_block = block ? SHAPE(matrix->groups, matrix->depth / block, matrix->outputs)
                                         : SHAPE(matrix->groups, matrix->outputs);
    matrix->arrays[ARRAY_WEIGHTS] =
        format->bits <= 4
            ? npu_allocate(npu, ACL_INT32,
                           SHAPE(matrix->groups, matrix->depth, matrix->outputs / NIBBLES_PER_WORD))
            : npu_allocate(npu, ACL_INT8, SHAPE(matrix->groups, matrix->depth, matrix->outputs));
    matrix->arrays[ARRAY_SCALES] = npu_allocate(npu, npu->type, per_block);
    matrix->arrays[ARRAY_OFFSETS] = npu_allocate(npu, npu->type, per_block);
    if (format->input != INPUT_ANY && !npu->notes.detour[0])
        work_detour(&npu->notes, NOT_ON_INTEGERS ", as this chip has no integer product of this shape");
}

static void pack_weights(const struct row_to_pack *job) {
    enum { MAX_OFFSET = 1 << 14 };
    const struct device_matrix *matrix = job->matrix;
    const struct quant_format *format = &job->quantization->format;
    const struct quant_row *row = &job->row;
    const int run = matrix->block ? matrix->block : matrix->depth, middle = 1 << (format->bits - 1);
    for (int first = 0, group = 0; first < matrix->depth; first += run, group++) {
        const size_t at = (size_t)group * matrix->outputs + job->output;
        const struct quant_factors factors = quant_factors_at(format, matrix->depth, *row, first);
        const float scale = factors.scale, minimum = factors.minimum,
                    shift = (float)(middle - format->zero) - factors.zero_point;

        /* Where the minimum is all that counts, it becomes the scale of levels that are all 0. */
        const bool flat = fabsf(minimum) >= MAX_OFFSET * fabsf(scale);
        dtype_set(matrix->dtype, job->arrays[ARRAY_SCALES], at, flat ? minimum : scale);
        dtype_set(matrix->dtype, job->arrays[ARRAY_OFFSETS], at, flat ? -1 : shift - minimum / scale);
        for (int i = first; !flat && i < first + run; i++)
            if (format->bits <= 4)
                set_nibble(job, i, row->codes[i] - middle);
            else
                ((int8_t *)job->arrays[ARRAY_WEIGHTS])[(size_t)i * matrix->outputs + job->output] =
                    (int8_t)(row->codes[i] - middle);
    }
}

static void multiply_weights(struct npu *npu, const struct device_matrix *matrix, struct product_input in,
                             const struct device_groups *groups, struct view out) {
    const struct view *arrays = matrix->arrays;
    if (groups)
        npu_grouped_product(npu,
                            &(struct grouped_product){.in = in,
                                                      .weights = arrays[ARRAY_WEIGHTS],
                                                      .expansion_scales = arrays[ARRAY_SCALES],
                                                      .expansion_offsets = arrays[ARRAY_OFFSETS]},
                            groups, out);
    else
        LAUNCH(npu, WeightQuantBatchMatmulV2, T(in.rows), T(view_at(arrays[ARRAY_WEIGHTS], 0, 0)),
               T(view_at(arrays[ARRAY_SCALES], 0, 0)), T(view_at(arrays[ARRAY_OFFSETS], 0, 0)), NULL, NULL,
               NULL, matrix->block, T(out));
}

const struct weight_form weight_only_form = {takes_weights, allocate_weights, pack_weights, NULL,
                                             multiply_weights};
