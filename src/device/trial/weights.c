/* Made-up weights for trials, plain or in any quantized format. */
#include <math.h>

#include "base/minifloat.h"
#include "base/random.h"
#include "device/trial/run.h"

/* Inputs lie within +-1, and so stay inside int8. */
static const float STATIC_INPUT_SCALE = 1.0f / 120, STATIC_INPUT_ZERO = -5;

enum { MAX_GROUP_SCALE = 15 }; /* which every format's own packing holds */

static bool read_stored(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                        ud_error *error) {
    if (!tensor_check_rows(tensor, first_row, row_count, error)) return false;
    const size_t row_bytes = tensor->quantization
                                 ? quant_row_bytes(&tensor->quantization->format, tensor->columns)
                                 : tensor->columns * dtype_size(tensor->dtype);
    memcpy(out, (const char *)((const struct run_tensor *)tensor)->data + first_row * row_bytes,
           row_count * row_bytes);
    return true;
}

static struct run_tensor *new_tensor(struct run *run, int rows, int columns, enum dtype dtype,
                                     size_t row_bytes) {
    struct run_tensor *made = run_alloc(run, 1, sizeof *made);
    if (!made || !(made->data = run_alloc(run, rows, row_bytes))) return NULL;
    made->tensor = (struct tensor){"(trial)", dtype, rows, columns, read_stored, NULL};
    return made;
}

const struct tensor *run_row_tensor(struct run *run, int length, float centre, float reach) {
    struct run_tensor *made = new_tensor(run, 1, length, DTYPE_F32, length * sizeof(float));
    if (made) run_fill(run, made->data, length, centre, reach);
    return made ? &made->tensor : NULL;
}

static float nearest_power_of_two(float value) {
    return exp2f(roundf(log2f(value)));
}

static const struct tensor *plain_weights(struct run *run, int rows, int columns, enum dtype dtype,
                                          float size) {
    const size_t row_bytes = columns * dtype_size(dtype);
    float *values = run_alloc(run, columns, sizeof *values);
    struct run_tensor *made = new_tensor(run, rows, columns, dtype, row_bytes);
    for (int row = 0; made && row < rows; row++) {
        run_fill(run, values, columns, 0, nearest_power_of_two(size * sqrtf(3)));
        dtype_convert((char *)made->data + row * row_bytes, dtype, values, DTYPE_F32, columns);
    }
    return made ? &made->tensor : NULL;
}

/* The root mean square of evenly drawn codes' levels, with their group scales. */
static float level_size(const struct quant_format *format) {
    static const float sizes[] = {[CODES_IQ4_NL] = 68, [CODES_E2M1] = 3, [CODES_E4M3] = 100};
    const float size = format->codes == CODES_LINEAR ? (float)(1 << format->bits) / 3 : sizes[format->codes];
    return format->group ? size * MAX_GROUP_SCALE / sqrtf(3) : size;
}

/* Between a half and one and a half times `middle`, as the format would have stored it. */
static float draw_scale(struct run *run, enum quant_scales type, float middle) {
    const float scale = middle * (0.5f + (float)random_unit(run_draw(run)));
    return type == SCALES_F16    ? f16_to_f32(f32_to_f16(scale))
           : type == SCALES_BF16 ? bf16_to_f32(f32_to_bf16(scale))
           : type == SCALES_E8M0 ? nearest_power_of_two(scale)
                                 : scale;
}

static void draw_row(struct run *run, const struct quant_format *format, size_t columns, float scale,
                     struct quant_row row) {
    const int half = 1 << (format->bits - 1);
    for (size_t i = 0; i < DIV_UP(columns, quant_block_size(format, columns)); i++) {
        row.scales[i] = draw_scale(run, format->scales, scale);
        if (row.minimums) row.minimums[i] = draw_scale(run, format->scales, scale * (float)half);
        if (row.zero_points) row.zero_points[i] = (uint8_t)(half / 2 + run_draw(run) % half);
    }
    for (size_t i = 0; format->group && i < DIV_UP(columns, (size_t)format->group); i++) {
        const int sign = row.group_minimums || run_draw(run) % 2 ? 1 : -1;
        row.group_scales[i] = (int8_t)(sign * (int)(1 + run_draw(run) % MAX_GROUP_SCALE));
        if (row.group_minimums) row.group_minimums[i] = (uint8_t)(1 + run_draw(run) % MAX_GROUP_SCALE);
    }
    uint64_t bits = 0;
    for (size_t i = 0; i < columns; i++, bits >>= 8) {
        if (i % 8 == 0) bits = run_draw(run);
        const uint8_t code = (uint8_t)(bits & (2u * half - 1));
        row.codes[i] = format->codes == CODES_E4M3 && e4m3_is_nan(code) ? 0 : code;
    }
}

/* With a NULL format, `dtype` holds the values. Their root mean square is about `size`. */
static const struct tensor *draw_weights(struct run *run, int rows, int columns, enum dtype dtype,
                                         const struct quant_format *format, float size) {
    if (!format) return plain_weights(run, rows, columns, dtype, size);
    struct run_tensor *made = new_tensor(run, rows, columns, DTYPE_F32, quant_row_bytes(format, columns));
    if (!made) return NULL;
    made->quantization = (struct quantization){.format = *format, .read_codes = read_stored};
    if (format->input == INPUT_INT8_STATIC) {
        made->quantization.input_scale = STATIC_INPUT_SCALE;
        made->quantization.input_zero = STATIC_INPUT_ZERO;
    }
    made->tensor.quantization = &made->quantization;
    made->tensor.read = quant_read_weights;
    for (int row = 0; row < rows; row++)
        draw_row(run, format, columns, size / level_size(format),
                 quant_row_at(format, columns, made->data, row));
    return &made->tensor;
}

/* Gives the quantized parts one column order. */
static void reorder(struct run *run, const struct tensor *const parts[MAX_MATRIX_PARTS]) {
    int32_t *order = run->failed ? NULL : run_alloc(run, parts[0]->columns, sizeof *order);
    if (!order) return;
    for (size_t i = 0; i < parts[0]->columns; i++) {
        const size_t other = run_draw(run) % (i + 1);
        order[i] = order[other];
        order[other] = (int32_t)i;
    }
    for (int i = 0; i < MAX_MATRIX_PARTS && parts[i]; i++)
        ((struct run_tensor *)parts[i])->quantization.column_order = order;
}

struct device_matrix *run_matrix(struct run *run, const struct matrix_case *matrix, float gain) {
    struct device_matrix *loaded = NULL;
    const float size = gain * sqrtf(3.0f / (float)matrix->columns);
    for (int group = 0; group < matrix->group_count && !run->failed; group++) {
        struct matrix_source source = {.dtype = matrix->dtype,
                                       .activation = matrix->activation,
                                       .group = group,
                                       .group_count = matrix->group_count,
                                       .use = matrix->use,
                                       .precise = matrix->precise};
        for (int i = 0; i < MAX_MATRIX_PARTS && matrix->part_rows[i]; i++) {
            const struct quant_format *format = matrix->formats[i].name ? &matrix->formats[i] : NULL;
            source.weights[i] =
                draw_weights(run, matrix->part_rows[i], matrix->columns, matrix->dtype, format, size);
            if (matrix->biased) source.biases[i] = run_row_tensor(run, matrix->part_rows[i], 0, 1);
        }
        if (matrix->reordered) reorder(run, source.weights);
        if (!run->failed) run_check(run, run->ops->load_matrix(run->device, &source, &loaded, &run->error));
    }
    return loaded;
}

struct device_matrix *run_small_table(struct run *run) {
    const struct matrix_case table = {.use = MATRIX_TABLE,
                                      .part_rows = {SMALL_TABLE},
                                      .columns = SMALL_TABLE,
                                      .group_count = 1,
                                      .dtype = run->bench->device->kv_dtype};
    return run_matrix(run, &table, 1);
}
