#include "checkpoint/quant/format.h"

#include <stdlib.h>

#include "base/minifloat.h"

const int8_t quant_iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                     1,    13,   25,  38,  53,  69,  89,  113};

/* How many of each a row has. */
struct row_counts {
    size_t scales, minimums, zero_points, group_scales, group_minimums;
};

static struct row_counts count_row(const struct quant_format *format, size_t columns) {
    const size_t blocks = DIV_UP(columns, quant_block_size(format, columns));
    const size_t groups = format->group ? DIV_UP(columns, (size_t)format->group) : 0;
    const bool minimum = format->offset == OFFSET_MINIMUM;
    return (struct row_counts){blocks, minimum ? blocks : 0, format->offset == OFFSET_ZERO_POINT ? blocks : 0,
                               groups, minimum ? groups : 0};
}

size_t quant_row_bytes(const struct quant_format *format, size_t columns) {
    const struct row_counts counts = count_row(format, columns);
    const size_t bytes = counts.zero_points + counts.group_scales + counts.group_minimums + columns;
    return (counts.scales + counts.minimums + DIV_UP(bytes, sizeof(float))) * sizeof(float);
}

static void *take(char **cursor, size_t bytes) {
    *cursor += bytes;
    return bytes ? *cursor - bytes : NULL;
}

struct quant_row quant_row_at(const struct quant_format *format, size_t columns, void *rows, size_t row) {
    const struct row_counts counts = count_row(format, columns);
    char *start = (char *)rows + row * quant_row_bytes(format, columns),
         *cursor = start + counts.scales * sizeof(float);
    struct quant_row arrays = {.scales = (float *)start};
    arrays.minimums = take(&cursor, counts.minimums * sizeof(float));
    arrays.zero_points = take(&cursor, counts.zero_points);
    arrays.group_scales = take(&cursor, counts.group_scales);
    arrays.group_minimums = take(&cursor, counts.group_minimums);
    arrays.codes = (uint8_t *)cursor;
    return arrays;
}

double quant_packed_bytes(const struct quant_format *format, size_t columns) {
    static const size_t scale_bytes[] = {
        [SCALES_F32] = 4, [SCALES_F16] = 2, [SCALES_BF16] = 2, [SCALES_E8M0] = 1};
    const struct row_counts counts = count_row(format, columns);
    return (double)columns * format->bits / 8 +
           (double)((counts.scales + counts.minimums) * scale_bytes[format->scales] + counts.zero_points +
                    counts.group_scales + counts.group_minimums);
}

bool quant_formats_equal(const struct quant_format *a, const struct quant_format *b) {
    return a->codes == b->codes && a->bits == b->bits && a->zero == b->zero && a->block == b->block &&
           a->group == b->group && a->scales == b->scales && a->offset == b->offset && a->input == b->input;
}

static float level(const struct quant_format *format, uint8_t code) {
    switch (format->codes) {
    case CODES_IQ4_NL: return quant_iq4_levels[code];
    case CODES_E2M1: return e2m1_to_f32(code);
    case CODES_E4M3: return e4m3_to_f32(code);
    default: return (float)(code - format->zero);
    }
}

struct quant_factors quant_factors_at(const struct quant_format *format, size_t columns, struct quant_row row,
                                      size_t column) {
    const size_t block = column / quant_block_size(format, columns),
                 group = format->group ? column / format->group : 0;
    return (struct quant_factors){
        .scale = row.scales[block] * (row.group_scales ? (float)row.group_scales[group] : 1),
        .zero_point = row.zero_points ? (float)row.zero_points[block] : 0,
        .minimum = row.minimums
                       ? row.minimums[block] * (row.group_minimums ? (float)row.group_minimums[group] : 1)
                       : 0,
    };
}

void quant_expand(const struct quantization *quantization, size_t columns, struct quant_row row, float *out) {
    const struct quant_format *format = &quantization->format;
    const size_t run = format->group ? (size_t)format->group : quant_block_size(format, columns);
    for (size_t first = 0; first < columns; first += run) {
        const struct quant_factors factors = quant_factors_at(format, columns, row, first);
        for (size_t i = first; i < MIN(first + run, columns); i++)
            out[quantization->column_order ? (size_t)quantization->column_order[i] : i] =
                factors.scale * (level(format, row.codes[i]) - factors.zero_point) - factors.minimum;
    }
}

bool quant_read_weights(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                        ud_error *error) {
    enum { ROWS_AT_ONCE = 64 };
    const struct quantization *quantization = tensor->quantization;
    const struct quant_format *format = &quantization->format;
    void *codes = allocate_zeroed(MIN(MAX(row_count, 1), (size_t)ROWS_AT_ONCE),
                                  quant_row_bytes(format, tensor->columns), tensor->name, error);
    bool read = codes != NULL;
    for (size_t done = 0, count; read && done < row_count; done += count) {
        count = MIN(row_count - done, (size_t)ROWS_AT_ONCE);
        read = quantization->read_codes(tensor, first_row + done, count, codes, error);
        for (size_t row = 0; read && row < count; row++)
            quant_expand(quantization, tensor->columns, quant_row_at(format, tensor->columns, codes, row),
                         (float *)out + (done + row) * tensor->columns);
    }
    free(codes);
    return read;
}
