#include "checkpoint/quant/coded_tensor.h"

#include <float.h>
#include <stdlib.h>

#include "base/minifloat.h"

enum { ROWS_SCANNED = 64 };

/* An array of integers, and what to add to each, within its stored bits, to have it from 0. */
struct code_plane {
    struct plane plane;
    uint8_t addend;
};

struct coded_tensor {
    struct tensor tensor;
    struct quantization quantization;
    struct code_plane codes, zero_points;
    struct plane scales, second_scales;
    size_t block_rows;
    float scale_divisor;
    char name[MAX_TENSOR_NAME];
    int32_t column_order[];
};

/* ---- Reading ---- */

/* Rows of one matrix of the stack, and the places of the first. */
struct run {
    size_t matrix, first, count;
    struct quant_row out;
    size_t stride; /* in bytes */
};

static bool read_integers(const struct code_plane *source, int bits, const struct run *run, uint8_t *out,
                          ud_error *error) {
    const struct plane *plane = &source->plane;
    if (!plane_read_fields(plane, run->matrix, run->first, run->count, out, run->stride, error)) return false;
    const uint8_t addend = source->addend, mask = (uint8_t)((1u << plane->bits) - 1);
    uint8_t seen = 0;
    for (size_t row = 0, columns = plane->columns; addend && row < run->count; row++, out += run->stride)
        for (size_t i = 0; i < columns; i++) {
            out[i] = (uint8_t)(out[i] + addend) & mask;
            seen |= out[i];
        }
    return !(seen >> bits) ||
           FAIL_STORED(plane->stored, error, UD_ERR_CORRUPT,
                       "holds a value that does not fit in %d bits; " USE_SOUND_COPY, bits);
}

static bool check_e4m3(const struct coded_tensor *coded, const struct run *run, ud_error *error) {
    uint8_t nans = 0;
    for (size_t row = 0, columns = coded->tensor.columns; row < run->count; row++)
        for (size_t i = 0; i < columns; i++) nans |= e4m3_is_nan(run->out.codes[row * run->stride + i]);
    return !nans ||
           FAIL_STORED(coded->codes.plane.stored, error, UD_ERR_CORRUPT, "holds a NaN; " USE_SOUND_COPY);
}

static bool sort_columns(const struct coded_tensor *coded, const struct run *run, ud_error *error) {
    const size_t columns = coded->tensor.columns;
    uint8_t *stored = allocate_zeroed(columns, 1, coded->name, error);
    if (!stored) return false;
    for (size_t row = 0; row < run->count; row++) {
        uint8_t *codes = run->out.codes + row * run->stride;
        memcpy(stored, codes, columns);
        for (size_t i = 0; i < columns; i++) codes[i] = stored[coded->column_order[i]];
    }
    free(stored);
    return true;
}

static float *scales_of(const struct run *run, size_t row) {
    return run->out.scales + row * (run->stride / sizeof(float));
}

/* The stored rows that cover a run. */
static struct run scale_rows(const struct coded_tensor *coded, struct run run) {
    const size_t end = DIV_UP(run.first + run.count, coded->block_rows);
    run.first /= coded->block_rows;
    run.count = end - run.first;
    return run;
}

/* Repeats the stored rows, which are at the start, for the rows that share them. */
static void spread_rows(const struct coded_tensor *coded, const struct run *run, void *out, size_t bytes) {
    for (size_t row = run->count - 1; coded->block_rows > 1 && row > 0; row--) {
        const size_t from = (run->first + row) / coded->block_rows - run->first / coded->block_rows;
        memmove((char *)out + row * run->stride, (char *)out + from * run->stride, bytes);
    }
}

/* Ascend's kernels take the product of the two scales in float16, so that is the scale. */
static bool join_second_scales(const struct coded_tensor *coded, const struct run *run, ud_error *error) {
    float *first = allocate_zeroed(run->count, sizeof *first, coded->name, error);
    const bool read =
        first &&
        plane_read_floats(&coded->scales, run->matrix, run->first, run->count, first, sizeof *first, error) &&
        plane_read_floats(&coded->second_scales, run->matrix, run->first, run->count, run->out.scales,
                          run->stride, error);
    for (size_t row = 0; read && row < run->count; row++)
        for (size_t i = 0; i < coded->second_scales.columns; i++)
            scales_of(run, row)[i] = f16_to_f32(f32_to_f16(first[row] * scales_of(run, row)[i]));
    free(first);
    return read;
}

static bool read_scales(const struct coded_tensor *coded, const struct run *run, ud_error *error) {
    const struct plane *second = &coded->second_scales;
    const struct run stored = scale_rows(coded, *run);
    const size_t blocks = MAX(coded->scales.columns, second->columns);
    if (second->stored ? !join_second_scales(coded, run, error)
                       : !plane_read_floats(&coded->scales, run->matrix, stored.first, stored.count,
                                            run->out.scales, run->stride, error))
        return false;
    for (size_t row = 0; row < stored.count; row++) {
        float *scales = scales_of(run, row);
        for (size_t i = 0; i < blocks; i++) scales[i] /= coded->scale_divisor;
        if (!dtype_all_finite(DTYPE_F32, scales, blocks))
            return FAIL_STORED(coded->scales.stored, error, UD_ERR_CORRUPT,
                               "%s%s gives a scale that is a NaN or an infinity; " USE_SOUND_COPY,
                               second->stored ? "times " : "",
                               second->stored ? second->stored->tensor.name : "");
    }
    spread_rows(coded, run, run->out.scales, blocks * sizeof(float));
    return true;
}

static bool read_zero_points(const struct coded_tensor *coded, const struct run *run, ud_error *error) {
    const struct run stored = scale_rows(coded, *run);
    if (!read_integers(&coded->zero_points, coded->quantization.format.bits, &stored, run->out.zero_points,
                       error))
        return false;
    spread_rows(coded, run, run->out.zero_points, coded->zero_points.plane.columns);
    return true;
}

static bool read_run(const struct coded_tensor *coded, const struct run *run, ud_error *error) {
    const struct quant_format *format = &coded->quantization.format;
    return read_integers(&coded->codes, format->bits, run, run->out.codes, error) &&
           (format->codes != CODES_E4M3 || check_e4m3(coded, run, error)) &&
           (!coded->quantization.column_order || sort_columns(coded, run, error)) &&
           (format->offset != OFFSET_ZERO_POINT || read_zero_points(coded, run, error)) &&
           read_scales(coded, run, error);
}

static bool read_codes(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                       ud_error *error) {
    const struct coded_tensor *coded = (const struct coded_tensor *)tensor;
    const struct quant_format *format = &coded->quantization.format;
    const size_t rows = coded->codes.plane.rows;
    if (!tensor_check_rows(tensor, first_row, row_count, error)) return false;
    for (size_t done = 0; done < row_count;) {
        const size_t row = first_row + done;
        const struct run run = {row / rows, row % rows, MIN(row_count - done, rows - row % rows),
                                quant_row_at(format, tensor->columns, out, done),
                                quant_row_bytes(format, tensor->columns)};
        if (!read_run(coded, &run, error)) return false;
        done += run.count;
    }
    return true;
}

/* ---- Finding the arrays ---- */

/* `plane` comes with its sizes, and with no bits if a field is a whole element. */
static bool find_plane(struct plane *plane, const struct stored_layer *layer,
                       const struct array_layout *array, bool split_blocks, ud_error *error) {
    if (!(plane->stored = layer_need(layer, array->suffix, array->type, error))) return false;
    plane->order = array->order;
    if (!plane->bits) plane->bits = (int)plane->stored->type->bits;
    uint64_t shape[4] = {0, 0, 0, MX_BLOCK / 2};
    plane_stored_shape(plane, shape);
    const bool whole_blocks = split_blocks && shape[2] % shape[3] == 0;
    if (whole_blocks) shape[2] /= shape[3];
    const size_t first = layer->shape.rank < 3, rank = 3 + whole_blocks - first;
    return stored_has_shape(plane->stored, rank, shape + first) ||
           FAIL_SHAPE(plane->stored, rank, shape + first, error);
}

static bool find_scale_type(const struct stored_tensor *stored, const struct recipe *recipe,
                            enum quant_scales *scales, ud_error *error) {
    static const enum quant_scales of_dtype[] = {
        [DTYPE_F32] = SCALES_F32, [DTYPE_F16] = SCALES_F16, [DTYPE_BF16] = SCALES_BF16};
    const struct layout *layout = &layouts[recipe->layout];
    const bool floats = stored->type->dtype != DTYPE_COUNT;
    if (layout->includes_input && (floats || stored_is(stored, "I64")))
        *scales = SCALES_F32;
    else if (floats && !recipe->microscaled)
        *scales = recipe->second_scales ? SCALES_F16 : of_dtype[stored->type->dtype];
    else if (layout->kind != CODES_LINEAR && (stored_is(stored, "U8") || stored_is(stored, "F8_E8M0")))
        *scales = SCALES_E8M0;
    else
        return FAIL_STORED(stored, error, UD_ERR_INVALID,
                           "is stored as %s, but the layer's scales must be %s; " USE_MATCHING_FILES,
                           stored->type->name, recipe->microscaled ? "E8M0 bytes" : "floats");
    return true;
}

static bool find_scales(struct coded_tensor *coded, struct plane blocks, const struct stored_layer *layer,
                        const struct recipe *recipe, ud_error *error) {
    enum quant_scales *type = &coded->quantization.format.scales;
    coded->scales = blocks;
    if (recipe->second_scales) {
        coded->second_scales = blocks;
        coded->scales.columns = 1;
        if (!find_plane(&coded->second_scales, layer, &(struct array_layout){.suffix = recipe->second_scales},
                        false, error) ||
            !find_scale_type(coded->second_scales.stored, recipe, type, error))
            return false;
    }
    return find_plane(&coded->scales, layer, &layouts[recipe->layout].scales, false, error) &&
           find_scale_type(coded->scales.stored, recipe, type, error);
}

static bool find_zero_points(struct coded_tensor *coded, struct plane blocks,
                             const struct stored_layer *layer, const struct recipe *recipe, ud_error *error) {
    /* compressed-tensors leaves those of whole tensors and blocks unpacked, and at first packed none. */
    const struct array_layout *array = &layouts[recipe->layout].zero_points,
                              *unpacked = &layouts[LAYOUT_INT8].zero_points;
    const struct stored_tensor *stored = layer_peek(layer, array->suffix);
    if (stored && recipe->layout == LAYOUT_PACKED_INT && stored_is(stored, unpacked->type)) array = unpacked;
    struct code_plane *zeros = &coded->zero_points;
    zeros->plane = blocks;
    zeros->plane.bits = array == unpacked ? 8 : recipe->bits;
    zeros->addend = (uint8_t)(array == unpacked ? 1 << (recipe->bits - 1) : 0);

    /* GPTQModel takes the ones from a whole word where fields fill it, so a 0 has borrowed from its
     * neighbour. */
    if (recipe->zero_points_less_one && 32 % recipe->bits == 0)
        zeros->plane.word_addend = UINT32_MAX / ((1u << recipe->bits) - 1);
    else if (recipe->zero_points_less_one)
        zeros->addend = 1;
    return find_plane(&zeros->plane, layer, array, false, error);
}

/* GPTQ stores zero points even for symmetric weights, which are faster without, and its `sym` can be wrong.
 */
static bool decide_offset(struct coded_tensor *coded, ud_error *error) {
    struct quant_format *format = &coded->quantization.format;
    const struct plane *plane = &coded->zero_points.plane;
    uint8_t *zeros = allocate_zeroed(ROWS_SCANNED, plane->columns, coded->name, error);
    bool read = zeros != NULL, central = true;
    struct run run = {.stride = plane->columns};
    for (; read && central && run.matrix < plane->count; run.matrix++)
        for (run.first = 0; read && central && run.first < plane->rows; run.first += run.count) {
            run.count = MIN(plane->rows - run.first, (size_t)ROWS_SCANNED);
            read = read_integers(&coded->zero_points, format->bits, &run, zeros, error);
            for (size_t i = 0; i < run.count * plane->columns; i++) central &= zeros[i] == format->zero;
        }
    free(zeros);
    if (!central) {
        format->offset = OFFSET_ZERO_POINT;
        format->zero = 0;
    }
    return read;
}

/* Sorts the columns by group, keeping their order within one. `groups` is followed by a zero for each block.
 */
static bool order_columns(struct coded_tensor *coded, const struct stored_tensor *stored, double *groups,
                          ud_error *error) {
    const size_t columns = coded->tensor.columns,
                 size = quant_block_size(&coded->quantization.format, columns);
    const size_t blocks = DIV_UP(columns, size);
    double *filled = groups + columns;
    for (size_t column = 0; column < columns; column++) {
        if (groups[column] < 0 || groups[column] >= (double)blocks)
            return FAIL_STORED(stored, error, UD_ERR_CORRUPT,
                               "names group %.0f, but the groups are 0 to %zu; " USE_SOUND_COPY,
                               groups[column], blocks - 1);
        const size_t group = (size_t)groups[column], place = group * size + (size_t)filled[group]++;
        if (place >= MIN((group + 1) * size, columns))
            return FAIL_STORED(
                stored, error, UD_ERR_CORRUPT,
                "puts too many columns in group %zu, for a group size of %zu; " USE_MATCHING_FILES, group,
                size);
        coded->column_order[place] = (int32_t)column;
        if (place != column) coded->quantization.column_order = coded->column_order;
    }
    return true;
}

static bool read_groups(struct coded_tensor *coded, const struct stored_layer *layer, const char *suffix,
                        ud_error *error) {
    const size_t columns = coded->tensor.columns;
    double *groups = allocate_zeroed(2 * columns, sizeof *groups, coded->name, error);
    const bool read = groups && layer_read_numbers(layer, suffix, columns, groups, error) &&
                      order_columns(coded, layer_peek(layer, suffix), groups, error);
    free(groups);
    return read;
}

static const char *name_format(const struct quant_format *format) {
    static const char *const integers[] = {[2] = "INT2", "INT3", "INT4", "INT5", "INT6", "INT7", "INT8"};
    if (format->codes == CODES_E2M1) return "MXFP4";
    if (format->codes == CODES_E4M3)
        return format->scales == SCALES_E8M0 && format->block == MX_BLOCK ? "MXFP8" : "FP8";
    if (format->input == INPUT_ANY || format->bits % 4) return integers[format->bits];
    return format->bits == 8 ? "W8A8" : "W4A8";
}

static bool find_arrays(struct coded_tensor *coded, const struct stored_layer *layer,
                        const struct recipe *recipe, struct plane_cache *cache, ud_error *error) {
    const struct layout *layout = &layouts[recipe->layout];
    const struct tensor_shape shape = layer->shape;
    const int middle = layout->kind == CODES_LINEAR ? 1 << (recipe->bits - 1) : 0;
    *coded = (struct coded_tensor){
        .quantization = {.format = {.codes = layout->kind,
                                    .bits = recipe->bits,
                                    .zero = middle,
                                    .block = recipe->block_columns,
                                    .input = recipe->input},
                         .read_codes = read_codes,
                         .input_scale = recipe->input_scale,
                         .input_zero = recipe->input_zero},
        .codes = {{.count = shape.count,
                   .rows = shape.rows,
                   .columns = shape.columns,
                   .bits = layout->byte_each ? 8 : recipe->bits,
                   .cache = cache},
                  (uint8_t)(layout->twos_complement ? middle : 0)},
        .block_rows = recipe->block_rows ? (size_t)recipe->block_rows : shape.rows,
        .scale_divisor = layout->includes_input ? recipe->input_scale : 1,
    };
    const struct plane blocks = {
        .count = shape.count,
        .rows = DIV_UP(shape.rows, coded->block_rows),
        .columns = DIV_UP(shape.columns, quant_block_size(&coded->quantization.format, shape.columns)),
        .cache = cache};
    return find_plane(&coded->codes.plane, layer, &layout->codes, layout->split_blocks, error) &&
           find_scales(coded, blocks, layer, recipe, error) &&
           (!recipe->zero_points || find_zero_points(coded, blocks, layer, recipe, error));
}

struct tensor *coded_tensor_new(const struct stored_layer *layer, const struct recipe *recipe,
                                struct plane_cache *cache, ud_error *error) {
    struct coded_tensor found;
    if (!find_arrays(&found, layer, recipe, cache, error)) return NULL;
    const struct tensor_shape shape = layer->shape;
    const char *groups = layouts[recipe->layout].groups;
    const bool grouped = groups && layer_peek(layer, groups);
    struct coded_tensor *coded = allocate_zeroed(
        1, sizeof *coded + (grouped ? shape.columns * sizeof(int32_t) : 0), layer->weight, error);
    if (!coded) return NULL;

    *coded = found;
    memcpy(coded->name, layer->weight, sizeof coded->name);
    coded->tensor = (struct tensor){coded->name,   DTYPE_F32,          shape.count * shape.rows,
                                    shape.columns, quant_read_weights, &coded->quantization};
    coded->quantization.format.name = name_format(&coded->quantization.format);
    if ((!recipe->zero_points || decide_offset(coded, error)) &&
        (!grouped || read_groups(coded, layer, groups, error)))
        return &coded->tensor;
    free(coded);
    return NULL;
}

bool recipe_read_static_input(struct recipe *recipe, const struct stored_layer *layer,
                              const char *zero_suffix, ud_error *error) {
    double scale, zero = 0;
    if (!layer_read_numbers(layer, ".input_scale", 1, &scale, error) ||
        (zero_suffix && !layer_read_numbers(layer, zero_suffix, 1, &zero, error)))
        return false;
    if (scale < FLT_MIN)
        return FAIL_STORED(layer_peek(layer, ".input_scale"), error, UD_ERR_CORRUPT,
                           "is %g, but a scale of inputs must be above 0; " USE_SOUND_COPY, scale);
    recipe->input = INPUT_INT8_STATIC;
    recipe->input_scale = (float)scale;
    recipe->input_zero = (float)zero;
    return true;
}
