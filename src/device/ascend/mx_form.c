/* The 950's own MX products: E4M3 or E2M1 weights, [output][depth], times MXFP8 rows. Scales come in pairs.
 */
#include "base/minifloat.h"
#include "device/ascend/matrix.h"

static struct shape scale_shape(int64_t rows, int depth) {
    return SHAPE(rows, DIV_UP(depth, 2 * MX_BLOCK), 2);
}

static bool takes(struct npu *npu, const struct device_matrix *matrix, const struct matrix_source *source) {
    const enum quant_codes codes = source->weights[0]->quantization->format.codes;
    for (int part = 0; part < MAX_MATRIX_PARTS && source->weights[part]; part++) {
        const struct quant_format *format = &source->weights[part]->quantization->format;
        if (format->codes != codes || format->scales != SCALES_E8M0 || format->block != MX_BLOCK)
            return false;
    }
    const bool fits = matrix->depth % MX_BLOCK == 0 && matrix_sides_fit(matrix);
    return codes >= CODES_E2M1 && fits && npu_has(npu, OPERATOR_DynamicMxQuant) &&
           npu_has(npu, matrix->use == MATRIX_EXPERTS ? OPERATOR_GroupedMatmulV5 : OPERATOR_QuantMatmulV5);
}

/* The grouped product takes FP4 weights beside FP8 rows only in the NZ layout, and before CANN 9.1 the dense
 * one only in whole pairs of blocks and for bfloat16. E4M3 holds every E2M1 value.
 */
static void allocate(struct npu *npu, struct device_matrix *matrix, const struct matrix_source *source) {
    const struct quant_format *format = &source->weights[0]->quantization->format;
    const bool dense_fits = matrix->depth % (2 * MX_BLOCK) == 0 && matrix->dtype == DTYPE_BF16;
    const bool widened = format->codes == CODES_E2M1 && (matrix->use == MATRIX_EXPERTS || !dense_fits);
    const aclDataType type = format->codes == CODES_E2M1 && !widened ? ACL_FLOAT4_E2M1 : ACL_FLOAT8_E4M3FN;
    if (widened)
        work_detour(&npu->notes, "FP4 %s are widened to FP8, for the product with FP8 rows",
                    matrix->use == MATRIX_EXPERTS ? "experts" : "weights");
    if (format->input != INPUT_MXFP8)
        work_detour(&npu->notes, "rows are rounded to MXFP8, which the MX product takes");
    matrix->arrays[ARRAY_WEIGHTS] =
        npu_allocate(npu, type, SHAPE(matrix->groups, matrix->outputs, matrix->depth));
    matrix->arrays[ARRAY_SCALES] =
        view_split(npu_allocate(npu, ACL_FLOAT8_E8M0,
                                scale_shape((int64_t)matrix->groups * matrix->outputs, matrix->depth)),
                   0, matrix->outputs);
}

static void widen(const uint8_t *codes, size_t count, uint8_t *out) {
    uint8_t wide[16];
    for (size_t code = 0; code < sizeof wide; code++) wide[code] = f32_to_e4m3(e2m1_to_f32((uint8_t)code));
    for (size_t i = 0; i < count; i++) out[i] = wide[codes[i]];
}

static void pack(const struct row_to_pack *job) {
    const size_t depth = job->matrix->depth, output = job->output;
    uint8_t *weights = job->arrays[ARRAY_WEIGHTS], *scales = job->arrays[ARRAY_SCALES];
    if (job->quantization->format.codes == CODES_E4M3)
        memcpy(weights + output * depth, job->row.codes, depth);
    else if (job->matrix->arrays[ARRAY_WEIGHTS].type == ACL_FLOAT8_E4M3FN)
        widen(job->row.codes, depth, weights + output * depth);
    else
        for (size_t i = 0; i < depth; i += 2)
            weights[(output * depth + i) / 2] = (uint8_t)(job->row.codes[i] | job->row.codes[i + 1] << 4);
    for (size_t block = 0, blocks = depth / MX_BLOCK; block < blocks; block++)
        scales[output * ROUND_UP(blocks, 2) + block] = (uint8_t)(f32_to_bits(job->row.scales[block]) >> 23);
}

static struct product_input quantize(struct npu *npu, const struct device_matrix *matrix, struct view rows) {
    enum { SCALE_ROUNDS_UP = 1 }; /* so that no value saturates, as on the CPU */
    struct product_input in = {.rows = npu_temporary(npu, ACL_FLOAT8_E4M3FN, rows.shape)};
    in.scales = npu_temporary(npu, ACL_FLOAT8_E8M0, scale_shape(rows.shape.sizes[0], matrix->depth));
    LAUNCH(npu, DynamicMxQuant, T(rows), -1, "rint", ACL_FLOAT8_E4M3FN, MX_BLOCK, SCALE_ROUNDS_UP, T(in.rows),
           T(in.scales));
    return in;
}

static void multiply(struct npu *npu, const struct device_matrix *matrix, struct product_input in,
                     const struct device_groups *groups, struct view out) {
    const int64_t block_sizes =
        MX_BLOCK | 1 << 16 | (int64_t)1 << 32; /* along the depth, the outputs and the rows */
    const struct view weights = matrix->arrays[ARRAY_WEIGHTS], scales = matrix->arrays[ARRAY_SCALES];
    if (groups)
        npu_grouped_product(npu,
                            &(struct grouped_product){.in = in,
                                                      .weights = view_swap(weights, 1, 2),
                                                      .scales = view_swap(scales, 1, 2)},
                            groups, out);
    else
        LAUNCH(npu, QuantMatmulV5, T(in.rows), T(view_at(weights, 0, 0)), T(in.scales),
               T(view_at(scales, 0, 0)), NULL, NULL, NULL, NULL, NULL, false, true, block_sizes, T(out));
}

const struct weight_form mx_form = {takes, allocate, pack, quantize, multiply};
