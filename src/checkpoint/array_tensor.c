#include "checkpoint/array_tensor.h"

#include "base/minifloat.h"

/* Loops of this fixed length are vectorized. */
enum { RUN = 32 };

static bool read_floats(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                        ud_error *error) {
    const struct array_tensor *array = (const struct array_tensor *)tensor;
    const size_t bytes = array_row_bytes(array->stack);
    if (!tensor_check_rows(tensor, first_row, row_count, error)) return false;
    for (size_t row = 0; row < row_count; row++)
        memcpy((char *)out + row * bytes, array_tensor_row(array, first_row + row), bytes);
    return true;
}

ALWAYS_INLINE void split_nibbles(const uint8_t *restrict in, size_t bytes, uint8_t *restrict out) {
    for (size_t i = 0; i < bytes; i++) {
        out[2 * i] = in[i] & 15;
        out[2 * i + 1] = in[i] >> 4;
    }
}

static void read_nibbles(const uint8_t *restrict in, size_t count, uint8_t *restrict out) {
    size_t done = 0;
    for (; done + RUN <= count / 2; done += RUN) split_nibbles(in + done, RUN, out + 2 * done);
    split_nibbles(in + done, count / 2 - done, out + 2 * done);
    if (count % 2) out[count - 1] = in[count / 2] & 15;
}

ALWAYS_INLINE void flip_bytes(const uint8_t *restrict in, size_t count, uint8_t flip, uint8_t *restrict out,
                              uint8_t *restrict largest) {
    for (size_t i = 0; i < count; i++) {
        const uint8_t magnitude = in[i] & INT8_MAX;
        out[i] = in[i] ^ flip;
        largest[i] = MAX(largest[i], magnitude);
    }
}

/* Returns whether any byte would be a NaN in E4M3. */
static bool read_bytes(const uint8_t *restrict in, size_t count, uint8_t flip, uint8_t *restrict out) {
    uint8_t largest[RUN] = {0};
    size_t done = 0;
    for (; done + RUN <= count; done += RUN) flip_bytes(in + done, RUN, flip, out + done, largest);
    flip_bytes(in + done, count - done, flip, out + done, largest);
    return memchr(largest, INT8_MAX, RUN) != NULL;
}

static void read_scales(const struct array_stack *stack, size_t first, size_t count, float *out) {
    static const enum dtype dtypes[] = {
        [SCALES_F32] = DTYPE_F32, [SCALES_F16] = DTYPE_F16, [SCALES_BF16] = DTYPE_BF16};
    if (stack->format.scales == SCALES_E8M0) {
        for (size_t i = 0; i < count; i++) out[i] = e8m0_to_f32(((const uint8_t *)stack->scales)[first + i]);
        return;
    }
    const enum dtype dtype = dtypes[stack->format.scales];
    dtype_convert(out, DTYPE_F32, (const char *)stack->scales + first * dtype_size(dtype), dtype, count);
}

static bool read_row(const struct array_tensor *array, size_t row, struct quant_row out, ud_error *error) {
    const struct array_stack *stack = array->stack;
    const int bits = stack->format.bits;
    const size_t blocks = DIV_UP(stack->columns, quant_block_size(&stack->format, stack->columns));
    const size_t stored_row = array->first + row * array->step, line = stored_row / stack->block_rows,
                 lines = DIV_UP(stack->rows, stack->block_rows);
    const uint8_t *codes = (const uint8_t *)array_tensor_row(array, row);
    if (bits == 4)
        read_nibbles(codes, stack->columns, out.codes);
    else if (read_bytes(codes, stack->columns, stack->twos_complement ? 0x80 : 0, out.codes) &&
             stack->format.codes == CODES_E4M3)
        return FAIL(error, UD_ERR_INVALID, "%s holds a NaN in row %zu of matrix %zu", stack->name, stored_row,
                    array->matrix);

    if (out.zero_points) {
        const uint8_t *zeros =
            stack->zero_points + (array->matrix * DIV_UP(lines * bits, 8) + line * bits / 8) * blocks;
        for (size_t i = 0; i < blocks; i++)
            out.zero_points[i] = zeros[i] >> line * bits % 8 & ((1 << bits) - 1);
    }
    read_scales(stack, (array->matrix * lines + line) * blocks, blocks, out.scales);
    return dtype_all_finite(DTYPE_F32, out.scales, blocks) ||
           FAIL(error, UD_ERR_INVALID, "%s has a scale that is a NaN or an infinity in row %zu of matrix %zu",
                stack->name, stored_row, array->matrix);
}

static bool read_codes(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                       ud_error *error) {
    const struct array_tensor *array = (const struct array_tensor *)tensor;
    if (!tensor_check_rows(tensor, first_row, row_count, error)) return false;
    for (size_t row = 0; row < row_count; row++)
        if (!read_row(array, first_row + row, quant_row_at(&array->stack->format, tensor->columns, out, row),
                      error))
            return false;
    return true;
}

void array_tensor_open(struct array_tensor *array, const struct array_stack *stack, size_t matrix,
                       size_t first, size_t step, size_t count) {
    const bool coded = stack->format.bits > 0;
    *array = (struct array_tensor){
        .tensor = {stack->name, coded ? DTYPE_F32 : stack->dtype, count, stack->columns,
                   coded ? quant_read_weights : read_floats, coded ? &array->quantization : NULL},
        .quantization = {.format = stack->format, .read_codes = read_codes},
        .stack = stack,
        .matrix = matrix,
        .first = first,
        .step = step,
    };
}
