#include "device/cpu/code_panel.h"

#include "base/minifloat.h"
#include "device/cpu/zip.h"

int code_layout_column(const struct code_layout *layout, int place) {
    const int padded = layout->unit_runs * layout->run,
              column = place / padded * layout->unit + place % padded;
    return place % padded < layout->unit && column < layout->depth ? column : -1;
}

/* ---- Scales ---- */

/* Where a unit's boxes are in the panel. One that the format lacks is empty. */
struct boxes {
    size_t scale, minimum, zero_point, group_scale, group_minimum, end;
};

static struct boxes find_boxes(const struct code_layout *layout, int block, int group) {
    const struct quant_format *format = &layout->format;
    const size_t columns = layout->kernel->columns, wide = columns * scale_size(format->scales);
    const size_t pairs = format->offset == OFFSET_MINIMUM ? 2 : 1;
    const size_t head = pairs * wide + (format->offset == OFFSET_ZERO_POINT ? columns : 0);
    const size_t group_bytes = format->group ? pairs * columns : 0;
    const size_t start = block * (head + layout->block_units * group_bytes);
    const size_t own = start + head + group * group_bytes;
    return (struct boxes){start, start + wide, start + wide, own, own + columns, own + group_bytes};
}

size_t code_panel_scale_bytes(const struct code_layout *layout) {
    const int last = (layout->depth - 1) / layout->unit;
    return find_boxes(layout, last / layout->block_units, last % layout->block_units).end;
}

static const enum dtype scale_dtypes[] = {
    [SCALES_F32] = DTYPE_F32, [SCALES_F16] = DTYPE_F16, [SCALES_BF16] = DTYPE_BF16};

static void set_scale(enum quant_scales type, char *box, int column, float value) {
    if (type == SCALES_E8M0)
        box[column] = (char)(f32_to_bits(value) >> 23);
    else
        dtype_set(scale_dtypes[type], box, column, value);
}

static float get_scale(enum quant_scales type, const char *box, int column) {
    return type == SCALES_E8M0 ? e8m0_to_f32((uint8_t)box[column])
                               : dtype_get(scale_dtypes[type], box, column);
}

static void pack_scales(const struct code_layout *layout, char *panel, const struct quant_row rows[]) {
    const enum quant_scales type = layout->format.scales;
    for (int unit = 0, units = DIV_UP(layout->depth, layout->unit); unit < units; unit++) {
        const int block = unit / layout->block_units, group = unit % layout->block_units;
        const struct boxes at = find_boxes(layout, block, group);
        for (int column = 0; column < layout->kernel->columns; column++) {
            const struct quant_row *row = &rows[column];
            if (row->group_scales) panel[at.group_scale + column] = (char)row->group_scales[unit];
            if (row->group_minimums) panel[at.group_minimum + column] = (char)row->group_minimums[unit];
            if (group > 0) continue;
            set_scale(type, panel + at.scale, column, row->scales[block]);
            if (row->minimums) set_scale(type, panel + at.minimum, column, row->minimums[block]);
            if (row->zero_points) panel[at.zero_point + column] = (char)row->zero_points[block];
        }
    }
}

struct unit_scales code_panel_scales(const struct code_layout *layout, const char *panel, int unit,
                                     int column) {
    const struct quant_format *format = &layout->format;
    const struct boxes at = find_boxes(layout, unit / layout->block_units, unit % layout->block_units);
    struct unit_scales scales = {.scale = get_scale(format->scales, panel + at.scale, column)};
    if (format->group) scales.scale *= (float)(int8_t)panel[at.group_scale + column];
    if (format->offset == OFFSET_ZERO_POINT) scales.zero_point = (uint8_t)panel[at.zero_point + column];
    if (format->offset == OFFSET_MINIMUM)
        scales.minimum = get_scale(format->scales, panel + at.minimum, column) *
                         (format->group ? (float)(uint8_t)panel[at.group_minimum + column] : 1);
    return scales;
}

/* ---- Codes ---- */

static int vector_bytes(const struct code_layout *layout) {
    return layout->kernel->columns * CHUNK / CHUNK_VECTORS;
}

static int byte_index(int columns, int depth_group, int column, int k) {
    return (k / depth_group * columns + column) * depth_group + k % depth_group;
}

ALWAYS_INLINE void interleave(int depth_group, int columns, const char *const rows[], int first, int count,
                              char *bytes) {
    _Static_assert((int)CHUNK == (int)VECTOR_BYTES, "a column's chunk is one vector");
    const int at_once = VECTOR_BYTES / depth_group;
    if (count >= CHUNK && columns >= at_once) {
        for (int column = 0; column < columns; column += at_once)
            zip_rows(depth_group, rows + column, first, bytes + column * depth_group, columns * depth_group);
        return;
    }
    for (int column = 0; column < columns; column++)
        for (int k = 0; k < CHUNK; k++)
            bytes[byte_index(columns, depth_group, column, k)] = k < count ? rows[column][first + k] : 0;
}

/* Packs `width` bits of each byte, from bit `from`. A vector has `size` pieces. */
ALWAYS_INLINE void pack_plane(int size, uint8_t flip, const zip_vector *restrict pieces, int from, int width,
                              char *restrict plane) {
    for (int i = 0; i < size; i++) {
#pragma GCC unroll 8
        for (int vector = 0; vector < width; vector++) {
            zip_halves bits = {0};
#pragma GCC unroll 8
            for (int to = 0; to < 8; to += width) {
                const zip_halves codes = (zip_halves)(pieces[(vector * 8 + to) / width * size + i] ^ flip);
                bits |= (codes >> from & (uint16_t)(0x101 * ((1 << width) - 1))) << to;
            }
            memcpy(plane + (vector * size + i) * sizeof bits, &bits, sizeof bits);
        }
    }
}

static void pack_chunk(const struct code_layout *layout, const char *const rows[], int first, int count,
                       char *chunk) {
    zip_vector pieces[MAX_PANEL_COLUMNS];
    const int columns = layout->kernel->columns, size = vector_bytes(layout) / VECTOR_BYTES,
              low = low_plane_bits(layout->bits), high = layout->bits - low;
    switch (layout->kernel->depth_group) {
    case 4: interleave(4, columns, rows, first, count, (char *)pieces); break;
    case 2: interleave(2, columns, rows, first, count, (char *)pieces); break;
    default: interleave(1, columns, rows, first, count, (char *)pieces);
    }
    switch (low) {
    case 8: pack_plane(size, layout->flip, pieces, 0, 8, chunk); break;
    case 4: pack_plane(size, layout->flip, pieces, 0, 4, chunk); break;
    default: pack_plane(size, layout->flip, pieces, 0, 2, chunk);
    }
    chunk += low * vector_bytes(layout);
    if (high == 2) pack_plane(size, layout->flip, pieces, low, 2, chunk);
    if (high == 1) pack_plane(size, layout->flip, pieces, low, 1, chunk);
}

void code_panel_pack(const struct code_layout *layout, char *panel, void *rows) {
    struct quant_row arrays[MAX_PANEL_COLUMNS] = {0};
    const char *codes[MAX_PANEL_COLUMNS] = {0};
    for (int column = 0; column < layout->kernel->columns; column++) {
        arrays[column] = quant_row_at(&layout->format, layout->depth, rows, column);
        codes[column] = (const char *)arrays[column].codes;
    }
    pack_scales(layout, panel, arrays);

    char *chunk = panel + layout->scale_bytes;
    for (int start = 0; start < layout->depth; start += layout->unit) {
        const int size = MIN(layout->unit, layout->depth - start), padded = ROUND_UP(size, layout->run);
        for (int k = 0; k < padded; k += CHUNK, chunk += layout->bits * vector_bytes(layout))
            if (k < size) pack_chunk(layout, codes, start + k, size - k, chunk);
    }
}

static int plane_bits(const uint8_t *plane, int width, int size, int index) {
    const int vector = index / size;
    return plane[vector * width / 8 * size + index % size] >> vector * width % 8 & ((1 << width) - 1);
}

static uint8_t read_byte(const struct code_layout *layout, const uint8_t *chunk, int index) {
    const int size = vector_bytes(layout), low = low_plane_bits(layout->bits), high = layout->bits - low;
    return (uint8_t)(plane_bits(chunk, low, size, index) |
                     (high ? plane_bits(chunk + low * size, high, size, index) << low : 0));
}

void code_panel_read_column(const struct code_layout *layout, const char *panel, int column,
                            const int32_t *sources, float *out) {
    const struct code_kernel *kernel = layout->kernel;
    const struct quantization plain = {
        .format = {.codes = layout->format.codes, .zero = layout->format.zero}};
    const uint8_t *chunk = (const uint8_t *)panel + layout->scale_bytes;
    for (int place = 0; place < padded_depth(layout); chunk += layout->bits * vector_bytes(layout)) {
        struct unit_scales unit =
            code_panel_scales(layout, panel, place / layout->run / layout->unit_runs, column);
        uint8_t codes[CHUNK];
        float weights[CHUNK];
        for (int k = 0; k < CHUNK; k++)
            codes[k] = layout->flip ^
                       read_byte(layout, chunk, byte_index(kernel->columns, kernel->depth_group, column, k));
        quant_expand(&plain, CHUNK,
                     (struct quant_row){.scales = &unit.scale,
                                        .minimums = &unit.minimum,
                                        .zero_points = &unit.zero_point,
                                        .codes = codes},
                     weights);
        for (int k = 0; k < CHUNK; k++, place++) {
            const int to = sources ? sources[place] : place;
            if (to >= 0 && to < layout->depth) out[to] = weights[k];
        }
    }
}

/* ---- Multiplying ---- */

static size_t wide_scale_bytes(const struct code_layout *layout) {
    return (size_t)layout->runs * (1 + layout->has_offsets) * layout->kernel->columns * sizeof(float);
}

size_t code_panel_scratch_bytes(const struct code_layout *layout) {
    const size_t size = layout->carrier == CARRIER_FLOAT ? sizeof(float) : 1;
    return wide_scale_bytes(layout) + size * padded_depth(layout) * layout->kernel->columns;
}

tile_function *code_panel_open(const struct code_layout *layout, struct tile *tile, int rows, char *scratch) {
    const struct code_kernel *kernel = layout->kernel;
    kernel->widen_scales(layout, tile->panel, (float *)scratch);
    tile->layout = layout;
    tile->scales = (const float *)scratch;
    tile->panel = (const char *)tile->panel + layout->scale_bytes;
    if (!code_panel_unpacks(layout, rows))
        return is_stored_unpacked(layout) ? kernel->multiply : kernel->multiply_packed;
    uint8_t *bytes = (uint8_t *)scratch + wide_scale_bytes(layout);
    kernel->unpack(tile, bytes);
    tile->panel = bytes;
    return kernel->multiply;
}
