/* What comes before a quantized product: encoding the inputs, widening the scales and unpacking the codes. */
#pragma once

#include <float.h>

#include "device/cpu/simd/tile.h"

enum {
    VECTOR_BYTES = 4 * LANES,
    CODE_COLUMNS = 2 * LANES,
    CHUNK_LINES = CHUNK_VECTORS * VECTOR_BYTES / CACHE_LINE,
};

/* ---- Inputs ---- */

ALWAYS_INLINE void store_inputs(enum carrier carrier, char *out, vec values) {
    if (carrier == CARRIER_FLOAT) vec_store((float *)out, values);
    if (carrier == CARRIER_INT8) vec_store_int8(out, values);
#if NARROW_SUMS
    if (carrier == CARRIER_INT16) vec_store_int16(out, values);
#endif
}

/* Writes what goes before and after a run's values, from their sums by lane. Returns the run's end. */
ALWAYS_INLINE char *close_run(enum carrier carrier, int run, int excess, vec sums, float scale, char *out) {
    const float sum = vec_sum(sums), total = sum * scale;
    int32_t start = carrier == CARRIER_FLOAT || isnan(sum) ? 0 : -excess * (int32_t)sum;
#if NARROW_SUMS
    if (carrier == CARRIER_INT8) start = dots_of_constant(sums, -excess);
#endif
    *(int32_t *)out = start;
    struct run_tail *tail = (struct run_tail *)(out + RUN_HEAD_BYTES + run * carrier_size(carrier));
    *tail = (struct run_tail){isnan(total) ? total : scale, total};
    return (char *)(tail + 1);
}

#define ROUNDING_MAGIC 0x1.8p23f

/* Nothing can pass the carrier's limit, and a value that is not finite makes the sums NaN by itself. */
ALWAYS_INLINE void encode_finest(enum carrier carrier, int run, int excess, const float *values, int runs,
                                 char *out) {
    const vec magic = vec_set(ROUNDING_MAGIC);
    for (; runs > 0; runs--, values += run) {
        vec magnitudes = vec_set(FLT_MIN * carrier_limit(carrier)), sums = vec_set(0);
        UNROLLED for (int i = 0; i < run; i += LANES) {
            const vec value = vec_load(values + i);
            magnitudes = vec_max(magnitudes, vec_max(value, vec_sub(vec_set(0), value)));
        }
        const float largest = vec_largest(magnitudes);
        const vec factor = vec_set(carrier_limit(carrier) / largest);
        UNROLLED for (int i = 0; i < run; i += LANES) {
            const vec rounded = vec_sub(vec_fma(vec_load(values + i), factor, magic), magic);
            store_inputs(carrier, out + RUN_HEAD_BYTES + i * carrier_size(carrier), rounded);
            sums = vec_add(sums, rounded);
        }
        out = close_run(carrier, run, excess, sums, largest / carrier_limit(carrier), out);
    }
}

/* By a scheme's own rounding or, for floats without one, as they are. */
ALWAYS_INLINE void encode_as_given(enum carrier carrier, int run, int excess, struct rounding rounding,
                                   const float *values, int runs, char *out) {
    const vec most = vec_set(INT8_MAX), least = vec_set(INT8_MIN), magic = vec_set(ROUNDING_MAGIC);
    for (; runs > 0; runs--, values += run) {
        vec sums = vec_set(0), poison = vec_set(0);
        for (int i = 0; i < run; i += LANES) {
            vec value = vec_load(values + i);
            poison = vec_fma(value, vec_set(0), poison);
            if (rounding.scale != 0) {
                value = vec_add(vec_div(value, vec_set(rounding.scale)), vec_set(rounding.zero));
                value = vec_sub(vec_add(vec_max(vec_min(value, most), least), magic), magic);
            }
            store_inputs(carrier, out + RUN_HEAD_BYTES + i * carrier_size(carrier), value);
            sums = vec_add(sums, value);
        }
        out = close_run(carrier, run, excess, vec_add(sums, poison), rounding.scale != 0 ? rounding.scale : 1,
                        out);
    }
}

ALWAYS_INLINE void encode(enum carrier carrier, const struct code_layout *layout, struct rounding rounding,
                          const float *values, int runs, char *out) {
    if (rounding.scale != 0 || carrier == CARRIER_FLOAT)
        encode_as_given(carrier, layout->run, layout->excess, rounding, values, runs, out);
    else if (layout->run == BAND)
        encode_finest(carrier, BAND, layout->excess, values, runs, out);
    else
        encode_finest(carrier, layout->run, layout->excess, values, runs, out);
}

/* ---- Scales ---- */

/* Boxes of bytes may be either. */
enum { BOX_INT8 = -1, BOX_UINT8 = -2 };

ALWAYS_INLINE vec load_box(int type, const char *box, int first) {
    switch (type) {
    case BOX_INT8: return vec_load_int8(box + first);
    case BOX_UINT8: return vec_load_uint8(box + first);
    case SCALES_F16: return vec_load_as(DTYPE_F16, box, first);
    case SCALES_BF16: return vec_load_as(DTYPE_BF16, box, first);
    /* The least, 2^-127, comes out as 0, which spares the arithmetic its slow subnormals. */
    case SCALES_E8M0: return vec_low_bits_as_exponent(vec_add(vec_load_uint8(box + first), vec_set(0x1p23f)));
    default: return vec_load_as(DTYPE_F32, box, first);
    }
}

ALWAYS_INLINE struct vec_pair take_box(int type, const char **cursor) {
    const char *box = *cursor;
    prefetch((uintptr_t)box + STREAM_AHEAD);
    *cursor += CODE_COLUMNS * (type < 0 ? 1 : scale_size((enum quant_scales)type));
    return (struct vec_pair){load_box(type, box, 0), load_box(type, box, LANES)};
}

ALWAYS_INLINE struct vec_pair pair_mul(struct vec_pair a, struct vec_pair b) {
    return (struct vec_pair){vec_mul(a.low, b.low), vec_mul(a.high, b.high)};
}

ALWAYS_INLINE struct vec_pair pair_set(float value) {
    return (struct vec_pair){vec_set(value), vec_set(value)};
}

ALWAYS_INLINE struct vec_pair pair_load(const float *values) {
    return (struct vec_pair){vec_load(values), vec_load(values + LANES)};
}

ALWAYS_INLINE struct vec_pair pair_from_e4m3(ints pairs, bool second) {
    struct vec_pair pair;
    vec_from_e4m3_pairs(pairs, second, &pair.low, &pair.high);
    return pair;
}

ALWAYS_INLINE float *pair_store(float *out, struct vec_pair pair) {
    vec_store(out, pair.low);
    vec_store(out + LANES, pair.high);
    return out + CODE_COLUMNS;
}

ALWAYS_INLINE void widen_units(const struct code_layout *layout, enum quant_scales type, bool grouped,
                               bool has_offsets, int unit_runs, const char *panel, float *out) {
    const bool has_minimums = has_offsets && layout->format.offset == OFFSET_MINIMUM;
    const bool has_zeros = has_offsets && layout->format.offset == OFFSET_ZERO_POINT;
    const struct vec_pair factor = pair_set(layout->factor), shift = pair_set(-layout->shift);
    const int block_units = grouped ? layout->block_units : 1;
    for (int left = layout->runs; left > 0;) {
        const struct vec_pair block_scale = take_box(type, &panel);
        const struct vec_pair block_minimum = has_minimums ? take_box(type, &panel) : pair_set(0);
        const struct vec_pair point = has_zeros ? take_box(BOX_UINT8, &panel) : pair_set(0);
        const struct vec_pair zero = {vec_sub(shift.low, point.low), vec_sub(shift.high, point.high)};
        for (int unit = 0; unit < block_units && left > 0; unit++) {
            struct vec_pair scale = block_scale, minimum = block_minimum;
            if (grouped) scale = pair_mul(scale, take_box(BOX_INT8, &panel));
            if (grouped && has_minimums) minimum = pair_mul(minimum, take_box(BOX_UINT8, &panel));
            const struct vec_pair part = pair_mul(scale, zero);
            const struct vec_pair offset = {vec_sub(part.low, minimum.low), vec_sub(part.high, minimum.high)};
            for (int run = 0; run < unit_runs && left > 0; run++, left--) {
                out = pair_store(out, pair_mul(scale, factor));
                if (has_offsets) out = pair_store(out, offset);
            }
        }
    }
}

/* With one row this is a good part of the work, so the commonest cases have no branches. */
static void widen_scales(const struct code_layout *layout, const char *panel, float *out) {
    const struct quant_format *format = &layout->format;
    const bool common = format->scales == SCALES_F16 && layout->unit_runs == 1;
    const bool plain = layout->unit_runs == 1 && !format->group && !layout->has_offsets;
    if (plain && format->scales == SCALES_E8M0)
        widen_units(layout, SCALES_E8M0, false, false, 1, panel, out);
    else if (plain && common)
        widen_units(layout, SCALES_F16, false, false, 1, panel, out);
    else if (common && format->group && !layout->has_offsets)
        widen_units(layout, SCALES_F16, true, false, 1, panel, out);
    else if (common && format->group)
        widen_units(layout, SCALES_F16, true, true, 1, panel, out);
    else
        widen_units(layout, format->scales, format->group, layout->has_offsets, layout->unit_runs, panel,
                    out);
}

/* ---- Codes ---- */

enum { FLOAT_BITS = 32 };

struct packing {
    int bits; /* as in a layout, or FLOAT_BITS */
    bool looks_up;
};

/* Calls `function(PACKING, ...)` with a layout's packing, which is not of whole bytes, as a constant. */
#if UNROLLS
#define WITH_CONSTANT_PACKING(layout, function, ...)                                                         \
    switch ((layout)->looks_up ? 0 : (layout)->bits) {                                                       \
    case 2: function((struct packing){2, false}, __VA_ARGS__); break;                                        \
    case 3: function((struct packing){3, false}, __VA_ARGS__); break;                                        \
    case 4: function((struct packing){4, false}, __VA_ARGS__); break;                                        \
    case 5: function((struct packing){5, false}, __VA_ARGS__); break;                                        \
    case 6: function((struct packing){6, false}, __VA_ARGS__); break;                                        \
    default: function((struct packing){4, true}, __VA_ARGS__);                                               \
    }
#else
#define WITH_CONSTANT_PACKING(layout, function, ...)                                                         \
    function((struct packing){(layout)->bits, (layout)->looks_up}, __VA_ARGS__);
#endif

ALWAYS_INLINE ints load_plane(const uint8_t *plane, int width, int index, int to) {
    const ints bytes = ints_load(plane + index * width / 8 * VECTOR_BYTES);
    return ints_shift_and_mask(bytes, to - index * width % 8, ((1 << width) - 1) << to);
}

/* Unpacked vector `index` of a chunk. */
ALWAYS_INLINE ints load_codes(struct packing packing, ints table, const uint8_t *chunk, int index) {
    if (packing.bits == 8) return ints_load(chunk + index * VECTOR_BYTES);
    const int low = low_plane_bits(packing.bits), high = packing.bits - low;
    ints codes = load_plane(chunk, low, index, 0);
    if (high) codes = ints_or(codes, load_plane(chunk + low * VECTOR_BYTES, high, index, low));
    return packing.looks_up ? ints_look_up(table, codes) : codes;
}

ALWAYS_INLINE void unpack_chunks(struct packing packing, bool floats, const struct tile *tile,
                                 char *restrict out) {
    const ints table = ints_load_table(tile->layout->table);
    const uint8_t *chunk = tile->panel;
    for (int left = chunk_count(tile->layout); left > 0; left--, chunk += packing.bits * VECTOR_BYTES) {
        UNROLLED for (int i = 0; i < CHUNK_VECTORS; i++, out += VECTOR_BYTES * (floats ? sizeof(float) : 1)) {
            const ints codes = load_codes(packing, table, chunk, i);
            if (floats)
                pair_store(pair_store((float *)out, pair_from_e4m3(codes, false)),
                           pair_from_e4m3(codes, true));
            else
                ints_store(out, codes);
        }
    }
}

static void unpack(const struct tile *tile, void *out) {
    WITH_CONSTANT_PACKING(tile->layout, unpack_chunks, false, tile, out)
}

static void unpack_floats(const struct tile *tile, void *out) {
    if (tile->layout->looks_up)
        unpack_chunks((struct packing){4, true}, true, tile, out);
    else
        unpack_chunks((struct packing){8, false}, true, tile, out);
}
