/* From the plain description of a quantization to the few forms that the kernels read. */
#include "device/cuda/module/matrix.h"

enum { LEAST_RUN = 16 };

static enum weight_form coded_form_of(const struct quant_format *format) {
    if (format->codes == CODES_E2M1) return FORM_E2M1;
    if (format->codes == CODES_E4M3) return FORM_E4M3;
    return format->codes == CODES_LINEAR && format->bits <= 4 ? FORM_NIBBLES : FORM_BYTES;
}

static bool is_int8(const struct quantization *quantization, size_t depth) {
    const struct quant_format *format = &quantization->format;
    return (format->input == INPUT_INT8 || format->input == INPUT_INT8_STATIC) &&
           format->codes == CODES_LINEAR && format->bits == 8 && format->zero == 128 &&
           format->offset == OFFSET_NONE && !format->group && quant_block_size(format, depth) >= depth &&
           !quantization->column_order;
}

/* The longest, up to `run`, inside which no factor changes. */
static int run_of(const struct quant_format *format, size_t depth, int run) {
    const size_t unit = format->group ? (size_t)format->group : quant_block_size(format, depth);
    while (unit < depth && unit % run) run /= 2;
    return run;
}

static bool same_order(const int32_t *a, const int32_t *b, size_t depth) {
    return a && b ? memcmp(a, b, depth * sizeof *a) == 0 : a == b;
}

/* One form for all the parts. Returns why there is none, or NULL. */
static const char *find_common_form(const struct matrix_source *source, struct packed_matrix *matrix) {
    const struct quantization *first = source->weights[0]->quantization;
    const size_t depth = source->weights[0]->columns;
    bool all_int8 = true;
    if (source->use == MATRIX_TABLE) return "rows are looked up in it";
    if (source->precise) return "its outputs are float32";
    for (int part = 0; part < MAX_MATRIX_PARTS && source->weights[part]; part++) {
        const struct quantization *own = source->weights[part]->quantization;
        if (!own || !first) return "it is fused with floats";
        if (!same_order(own->column_order, first->column_order, depth) ||
            (own->column_order && source->group_count > 1))
            return "its parts or experts reorder their columns";
        const enum weight_form form = coded_form_of(&own->format);
        const bool integers = (form == FORM_NIBBLES || form == FORM_BYTES) &&
                              (matrix->form == FORM_NIBBLES || matrix->form == FORM_BYTES);
        if (part > 0 && form != matrix->form && !integers) return "its parts mix kinds of codes";
        matrix->form = part > 0 && form != matrix->form ? FORM_BYTES : form;
        matrix->run = run_of(&own->format, depth, part > 0 ? matrix->run : CHUNK_VALUES);
        all_int8 &= is_int8(own, depth);
    }
    if (all_int8) matrix->form = FORM_INT8;
    return matrix->run < LEAST_RUN ? "its blocks are not multiples of 16" : NULL;
}

/* Inputs are rounded once for all the parts and experts. */
static bool shares_static_rounding(const struct matrix_source *source) {
    const struct quantization *first = source->weights[0]->quantization;
    bool shared = source->group_count == 1;
    for (int part = 0; part < MAX_MATRIX_PARTS && source->weights[part]; part++) {
        const struct quantization *own = source->weights[part]->quantization;
        shared &= own->format.input == INPUT_INT8_STATIC && own->input_scale == first->input_scale &&
                  own->input_zero == first->input_zero;
    }
    return shared;
}

const int32_t *form_choose(struct gpu *gpu, const struct matrix_source *source,
                           struct packed_matrix *matrix) {
    const struct quantization *any = NULL;
    for (int part = 0; !any && part < MAX_MATRIX_PARTS && source->weights[part]; part++)
        any = source->weights[part]->quantization;
    const char *obstacle = any ? find_common_form(source, matrix) : NULL;
    if (obstacle)
        work_detour(&gpu->notes, "the weights are expanded to %s, as %s", dtype_name(gpu->dtype), obstacle);
    if (obstacle || !any) {
        matrix->form = FORM_FLOATS;
        return NULL;
    }
    if (matrix->form == FORM_INT8 && shares_static_rounding(source))
        matrix->rounding = (struct int8_rounding){any->input_scale, any->input_zero};
    else if (matrix->form == FORM_INT8 && any->format.input == INPUT_INT8_STATIC)
        work_detour(&gpu->notes,
                    "each row of inputs takes a scale of its own, as its parts or experts store several");
    if (matrix->form != FORM_INT8 && any->format.input != INPUT_ANY)
        work_detour(&gpu->notes, "inputs stay in %s, which is more exact than the scheme",
                    dtype_name(gpu->dtype));
    return any->column_order;
}

void form_pack_floats(const struct packed_matrix *panels, int row, const void *values, int depth) {
    memcpy(panels->weights + (size_t)row * panels->chunks * CHUNK_BYTES, values, depth * sizeof(uint16_t));
}

static void pack_int8(const struct packed_matrix *panels, int row, struct quant_row codes, int depth) {
    int8_t *levels = (int8_t *)panels->weights + (size_t)row * padded_depth(panels);
    float *factors = (float *)panels->scales + row / HALF_PANEL * PANEL + row % HALF_PANEL;
    int sum = 0;
    for (int i = 0; i < depth; i++) sum += levels[i] = (int8_t)(codes.codes[i] - 128);
    factors[0] = codes.scales[0];
    factors[HALF_PANEL] = (float)sum * codes.scales[0] * panels->rounding.scale * panels->rounding.zero;
}

static void pack_factors(const struct packed_matrix *panels, int row, const struct quant_format *format,
                         struct quant_row codes, int depth, int centre) {
    const size_t runs = padded_depth(panels) / panels->run;
    size_t at = (row / PANEL * runs * PANEL + row % HALF_PANEL * 2 + row % PANEL / HALF_PANEL) * 2;
    for (int first = 0; first < depth; first += panels->run, at += 2 * PANEL) {
        const struct quant_factors factors = quant_factors_at(format, depth, codes, first);
        const float shift = format->codes == CODES_LINEAR ? (float)(centre - format->zero) : 0;
        dtype_set(panels->dtype, panels->scales, at, factors.scale);
        dtype_set(panels->dtype, panels->scales, at + 1,
                  factors.scale * (shift - factors.zero_point) - factors.minimum);
    }
}

/* Levels are centred on zero, which keeps the offsets, and what rounding them loses, small. */
void form_pack_codes(const struct packed_matrix *panels, int row, const struct quant_format *format,
                     struct quant_row codes, int depth) {
    const int centre = 1 << (format->bits - 1), bits = form_bits(panels->form);
    if (panels->form == FORM_INT8) {
        pack_int8(panels, row, codes, depth);
        return;
    }
    pack_factors(panels, row, format, codes, depth, centre);

    const int added = format->codes != CODES_LINEAR ? 0 : panels->form == FORM_NIBBLES ? 8 - centre : -centre;
    uint16_t places[CHUNK_VALUES];
    for (int i = 0; i < CHUNK_VALUES; i++) places[i] = (uint16_t)code_place(bits, row % PANEL, i);
    uint8_t *chunk = (uint8_t *)panels->weights + row / PANEL * panel_weight_bytes(panels);
    for (int first = 0; first < depth; first += CHUNK_VALUES, chunk += PANEL * CHUNK_VALUES * bits / 8) {
        for (int i = 0; i < MIN(depth - first, CHUNK_VALUES); i++) {
            const uint8_t code = codes.codes[first + i];
            const int stored = format->codes == CODES_IQ4_NL ? quant_iq4_levels[code] : code + added;
            chunk[places[i] / 8] |= (uint8_t)((uint8_t)stored << places[i] % 8);
        }
    }
}
