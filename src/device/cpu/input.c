#include "device/cpu/input.h"

#include <float.h>

#include "base/minifloat.h"
#include "device/cpu/code_panel.h"

_Static_assert((int)BAND == (int)MX_BLOCK, "a band is rounded to MXFP8 on its own");

static bool same_form(const struct matrix_part *a, const struct matrix_part *b, int group) {
    if (a->floats || b->floats) return a->floats == b->floats;
    const struct code_layout *x = &a->codes, *y = &b->codes;
    const struct part_input *p = &a->inputs[group], *q = &b->inputs[group];
    if (x->carrier != y->carrier || x->run != y->run || x->runs != y->runs || x->excess != y->excess ||
        x->format.input != y->format.input || p->rounding.scale != q->rounding.scale ||
        p->rounding.zero != q->rounding.zero)
        return false;
    return p->sources && q->sources ? memcmp(p->sources, q->sources, padded_depth(x) * sizeof(int32_t)) == 0
                                    : p->sources == q->sources;
}

static bool plan_codes(const struct code_layout *layout, const struct tensor *tensor,
                       struct part_input *input, struct arena *arena, ud_error *error) {
    const struct quantization *quantization = tensor->quantization;
    if (layout->format.input == INPUT_INT8_STATIC)
        input->rounding = (struct rounding){quantization->input_scale, quantization->input_zero};
    const bool has_gaps = layout->unit < layout->depth && layout->unit % layout->run;
    if (!quantization->column_order && !has_gaps) return true;

    int32_t *sources = arena_alloc(arena, padded_depth(layout), sizeof *sources, tensor->name, error);
    for (int place = 0; sources && place < padded_depth(layout); place++) {
        const int column = code_layout_column(layout, place);
        sources[place] =
            column >= 0 && quantization->column_order ? quantization->column_order[column] : column;
    }
    input->sources = sources;
    return sources != NULL;
}

bool input_plan(struct device_matrix *matrix, int index, const struct matrix_source *source,
                struct arena *arena, ud_error *error) {
    struct matrix_part *part = &matrix->parts[index];
    struct part_input *input = &part->inputs[source->group];
    if (!part->floats && !plan_codes(&part->codes, source->weights[index], input, arena, error)) return false;
    while (input->owner < index && !same_form(&matrix->parts[input->owner], part, source->group))
        input->owner++;
    part->owns_input |= input->owner == index;
    return true;
}

size_t input_stride(const struct matrix_part *part, int width) {
    if (part->floats) return part->floats->prepare ? prepared_halves_stride(width) : 0;
    return padded_row_bytes(part->codes.runs * encoded_run_bytes(&part->codes));
}

size_t input_scratch_bytes(const struct matrix_part *part) {
    return part->floats ? 0 : 2 * sizeof(float) * ROUND_UP(padded_depth(&part->codes), MX_BLOCK);
}

/* The bits of magnitudes sort as they do, and these loops are vectorized. */
static int32_t block_magnitude(const float values[MX_BLOCK]) {
    int32_t largest = 0;
    for (int i = 0; i < MX_BLOCK; i++) {
        const int32_t magnitude = (int32_t)(f32_to_bits(values[i]) & INT32_MAX);
        largest = MAX(largest, magnitude);
    }
    return largest;
}

static float row_magnitude(const float *values, int count) {
    float last[MX_BLOCK] = {0};
    const int whole = count / MX_BLOCK * MX_BLOCK;
    memcpy(last, values + whole, (count - whole) * sizeof *values);
    int32_t largest = block_magnitude(last);
    for (int first = 0; first < whole; first += MX_BLOCK) {
        const int32_t magnitude = block_magnitude(values + first);
        largest = MAX(largest, magnitude);
    }
    return f32_from_bits((uint32_t)largest);
}

/* The scale is the least that keeps the largest magnitude within 448. The OCP's would cut it by up to an
 * eighth, which doubles the loss. Each value keeps its scale as a factor, since a float has room for both. */
static void round_to_mxfp8(float values[MX_BLOCK]) {
    enum { E4M3_TOP_EXPONENT = 8, INFINITE = 0xFF, CARRY_ABOVE_TOP = 0x1FFFFF };
    const int32_t magnitude = block_magnitude(values);
    if (magnitude >> 23 == INFINITE) return;
    const int exponent = (magnitude + CARRY_ABOVE_TOP) >> 23;
    const float scale = e8m0_to_f32((uint8_t)MAX(exponent - E4M3_TOP_EXPONENT, 0)), inverse = 1 / scale;
    for (int i = 0; i < MX_BLOCK; i++) {
        const int32_t exact = (int32_t)f32_to_bits(fabsf(values[i]) * inverse);
        const int32_t kept = MIN(exact, (int32_t)f32_to_bits(E4M3_MAX));
        /* A sum with this has the last place of an E4M3. */
        const float magic = f32_from_bits(MAX(kept, (int32_t)f32_to_bits(0x1p-6f)) & 0x7F800000) * 0x1p20f;
        values[i] = copysignf((f32_from_bits((uint32_t)kept) + magic - magic) * scale, values[i]);
    }
}

/* Padding must encode as 0. */
static float padding_of(struct rounding rounding) {
    return -rounding.zero * rounding.scale;
}

static bool takes_halves(const struct matrix_part *part) {
    return part->floats->prepare && !part->floats->layout.pair_runs;
}

/* The last pair of an odd depth, or of the last head, reaches past the row. */
static void end_halves(char *row, int width) {
    ((uint16_t *)row)[width] = 0;
}

void input_prepare(const struct matrix_part *part, const struct part_input *input, const float *row,
                   int width, float *scratch, char *out) {
    if (part->floats) {
        part->floats->prepare(row, width, out);
        if (takes_halves(part)) end_halves(out, width);
        return;
    }
    const struct code_layout *layout = &part->codes;
    const int depth = layout->depth, padded = padded_depth(layout);
    struct rounding rounding = input->rounding;
    if (layout->format.input == INPUT_INT8) {
        const float scale = row_magnitude(row, depth) / INT8_MAX;
        rounding.scale = scale < FLT_MIN ? FLT_MIN : scale;
    } else if (layout->format.input == INPUT_MXFP8) {
        float *rounded = scratch + padded;
        memcpy(rounded, row, depth * sizeof *row);
        memset(rounded + depth, 0, (ROUND_UP(depth, MX_BLOCK) - depth) * sizeof *row);
        for (int first = 0; first < depth; first += MX_BLOCK) round_to_mxfp8(rounded + first);
        row = rounded;
    }

    const int direct_runs = input->sources ? 0 : depth / layout->run, done = direct_runs * layout->run;
    layout->kernel->encode(layout, rounding, row, direct_runs, out);
    for (int place = done; place < padded; place++) {
        const int column = input->sources ? input->sources[place] : place < depth ? place : -1;
        scratch[place] = column < 0 ? padding_of(input->rounding) : row[column];
    }
    layout->kernel->encode(layout, rounding, scratch + done, layout->runs - direct_runs,
                           out + direct_runs * encoded_run_bytes(layout));
}

bool input_takes_bands(const struct matrix_part *part, const struct part_input *input) {
    if (part->floats) return takes_halves(part);
    return !input->sources && part->codes.format.input != INPUT_INT8;
}

void input_prepare_bands(const struct matrix_part *part, const struct part_input *input, float (*bands)[BAND],
                         int rows, int first, int count, char *out, size_t out_stride) {
    if (part->floats) {
        for (int row = 0; row < rows; row++, out += out_stride) {
            part->floats->prepare(bands[row], count, out + first * sizeof(uint16_t));
            if (count < BAND) end_halves(out, first + count);
        }
        return;
    }
    const struct code_layout *layout = &part->codes;
    const int runs = DIV_UP(count, layout->run);
    out += first / layout->run * encoded_run_bytes(layout);
    for (int row = 0; row < rows; row++, out += out_stride) {
        for (int i = count; i < BAND; i++) bands[row][i] = padding_of(input->rounding);
        if (layout->format.input == INPUT_MXFP8) round_to_mxfp8(bands[row]);
        layout->kernel->encode(layout, input->rounding, bands[row], runs, out);
    }
}
