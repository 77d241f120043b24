/* Every kernel for quantized weights, for the level whose ints.h was included before this. A run's sums are
 * held in registers, and the totals of the runs so far in memory. */
#pragma once

#include "device/cpu/simd/code_stages.h"

enum { CODE_TILE_ROWS = 6, PACKED_ROWS = 1 };

struct ints_pair {
    ints low, high;
};

ALWAYS_INLINE ints broadcast_word(const struct row_cursor *input, int row, int index) {
    int32_t word;
    memcpy(&word, (const char *)cursor_row(input, row) + index * sizeof word, sizeof word);
    return ints_set(word);
}

ALWAYS_INLINE void add_int8_chunk(int rows, struct packing packing, ints table, const uint8_t *chunk,
                                  const struct row_cursor *input, struct ints_pair sums[]) {
    UNROLLED for (int step = 0; step < CHUNK / 4; step++) {
        const ints low = load_codes(packing, table, chunk, 2 * step);
        const ints high = load_codes(packing, table, chunk, 2 * step + 1);
        UNROLLED for (int row = 0; row < rows; row++) {
            const ints inputs = broadcast_word(input, row, step);
            sums[row].low = ints_dot(sums[row].low, low, inputs);
            sums[row].high = ints_dot(sums[row].high, high, inputs);
        }
    }
}

#if NARROW_SUMS
ALWAYS_INLINE void add_int16_chunk(int rows, const uint8_t *chunk, const struct row_cursor *input,
                                   struct ints_pair sums[]) {
    UNROLLED for (int step = 0; step < CHUNK / 2; step++, chunk += VECTOR_BYTES) {
        const ints low = ints_load_widened(chunk), high = ints_load_widened(chunk + VECTOR_BYTES / 2);
        UNROLLED for (int row = 0; row < rows; row++) {
            const ints inputs = broadcast_word(input, row, step);
            sums[row].low = ints_dot_pairs(sums[row].low, low, inputs);
            sums[row].high = ints_dot_pairs(sums[row].high, high, inputs);
        }
    }
}
#endif

ALWAYS_INLINE void add_float_chunk(int rows, const uint8_t *chunk, const struct row_cursor *input,
                                   struct vec_pair sums[]) {
#pragma GCC unroll 2
    for (int k = 0; k < CHUNK; k++, chunk += CODE_COLUMNS)
        tile_add(rows, sums, input, k, (struct vec_pair){vec_load_e4m3(chunk), vec_load_e4m3(chunk + LANES)});
}

ALWAYS_INLINE struct vec_pair sums_as_floats(enum carrier carrier, struct ints_pair sums) {
    if (carrier == CARRIER_INT8) return (struct vec_pair){vec_from_dots(sums.low), vec_from_dots(sums.high)};
    return (struct vec_pair){vec_from_ints(sums.low), vec_from_ints(sums.high)};
}

ALWAYS_INLINE void add_to_total(float *total, struct vec_pair a, struct vec_pair b) {
    vec_store(total, vec_fma(a.low, b.low, vec_load(total)));
    vec_store(total + LANES, vec_fma(a.high, b.high, vec_load(total + LANES)));
}

ALWAYS_INLINE struct vec_pair pair_load(const float *values) {
    return (struct vec_pair){vec_load(values), vec_load(values + LANES)};
}

ALWAYS_INLINE const struct run_tail *tail_of(const struct row_cursor *input, int row) {
    return cursor_row(input, row);
}

ALWAYS_INLINE void multiply_runs(int rows, enum carrier carrier, struct packing packing,
                                 const struct tile *tile) {
    const struct code_layout *layout = tile->layout;
    const ints table = ints_load_table(layout->table);
    const size_t chunk_bytes = packing.bits * VECTOR_BYTES, run_bytes = layout->run / CHUNK * chunk_bytes;
    const size_t step = tile->ahead_step, packed_bytes = packing.bits < 8 ? chunk_bytes : 0;
    const bool has_offsets = layout->has_offsets;
    const uint8_t *chunk = tile->panel, *end = chunk + layout->runs * run_bytes;
    const float *scales = tile->scales;
    uintptr_t ahead = tile->ahead;
    struct row_cursor input;
    cursor_start(rows, &input, tile->input, tile->input_stride);
    _Alignas(CACHE_LINE) float totals[CODE_TILE_ROWS][CODE_COLUMNS];
    UNROLLED for (int row = 0; row < rows; row++)
        pair_store(totals[row], tile->bias ? pair_load(tile->bias) : pair_set(0));
    if (rows > 2) __asm__("" : : "r"(totals) : "memory"); /* or they would push sums out of the registers */

    do {
        struct ints_pair exact[CODE_TILE_ROWS];
        struct vec_pair sums[CODE_TILE_ROWS];
        UNROLLED for (int row = 0; row < rows; row++) {
            exact[row].low = exact[row].high = broadcast_word(&input, row, 0);
            sums[row] = pair_set(0);
        }
        cursor_advance(rows, &input, RUN_HEAD_BYTES);
        const uint8_t *run_end = chunk + run_bytes;
        do {
            if (packing.bits == 8) prefetch_for_chunk(&ahead, step);
            UNROLLED for (size_t at = 0; at < packed_bytes; at += CACHE_LINE)
                prefetch((uintptr_t)chunk + at + STREAM_AHEAD);
            if (carrier == CARRIER_FLOAT) add_float_chunk(rows, chunk, &input, sums);
            if (carrier == CARRIER_INT8) add_int8_chunk(rows, packing, table, chunk, &input, exact);
#if NARROW_SUMS
            if (carrier == CARRIER_INT16) add_int16_chunk(rows, chunk, &input, exact);
#endif
            cursor_advance(rows, &input, CHUNK * carrier_size(carrier));
        } while ((chunk += chunk_bytes) != run_end);

        const struct vec_pair scale = pair_load(scales);
        scales += CODE_COLUMNS;
        UNROLLED for (int row = 0; row < rows; row++) add_to_total(
            totals[row], carrier == CARRIER_FLOAT ? sums[row] : sums_as_floats(carrier, exact[row]),
            pair_mul(scale, pair_set(tail_of(&input, row)->scale)));
        if (has_offsets) {
            const struct vec_pair offset = pair_load(scales);
            scales += CODE_COLUMNS;
            UNROLLED for (int row = 0; row < rows; row++)
                add_to_total(totals[row], offset, pair_set(tail_of(&input, row)->total));
        }
        cursor_advance(rows, &input, sizeof(struct run_tail));
    } while (chunk != end);
    UNROLLED for (int row = 0; row < rows; row++)
        pair_store(tile->out + row * tile->out_stride, pair_load(totals[row]));
}

ALWAYS_INLINE void multiply_packed_rows(struct packing packing, const struct tile *tile, int rows) {
    WITH_CONSTANT_ROWS_UP_TO(PACKED_ROWS, rows, multiply_runs, CARRIER_INT8, packing, tile)
}

static void multiply_packed(const struct tile *tile,
                            int rows){WITH_CONSTANT_PACKING(tile->layout, multiply_packed_rows, tile, rows)}

#define CARRIER_KERNELS(carrier, encode_name, multiply_name)                                                 \
    static void encode_name(const struct code_layout *layout, struct rounding rounding, const float *values, \
                            int runs, char *out) {                                                           \
        encode(carrier, layout, rounding, values, runs, out);                                                \
    }                                                                                                        \
    static void multiply_name(const struct tile *tile, int rows) {                                           \
        WITH_CONSTANT_ROWS_UP_TO(CODE_TILE_ROWS, rows, multiply_runs, carrier, (struct packing){8, false},   \
                                 tile)                                                                       \
    }

CARRIER_KERNELS(CARRIER_INT8, encode_int8, multiply_int8)
    CARRIER_KERNELS(CARRIER_FLOAT, encode_floats, multiply_floats)
#if NARROW_SUMS
        CARRIER_KERNELS(CARRIER_INT16, encode_int16, multiply_int16)
#endif

    /* The peak is that of exact products of two whole bytes. */
    static double run_int8_at_peak(int iterations) {
    ints sums[2 * CODE_TILE_ROWS], factor = ints_set(iterations | 1);
    UNROLLED for (int i = 0; i < 2 * CODE_TILE_ROWS; i++) sums[i] = ints_set(i);
    for (int iteration = 0; iteration < iterations; iteration++) {
        UNROLLED for (int i = 0; i < 2 * CODE_TILE_ROWS; i++) {
#if NARROW_SUMS
            __asm__ volatile("" : "+x"(factor)); /* or the product would be computed once */
            sums[i] = ints_dot_pairs(sums[i], factor, factor);
#else
            sums[i] = ints_dot(sums[i], factor, factor);
#endif
        }
    }
    vec total = vec_set(0);
    UNROLLED for (int i = 0; i < 2 * CODE_TILE_ROWS; i++) total = vec_add(total, vec_from_ints(sums[i]));
    return isfinite(vec_sum(total)) ? (NARROW_SUMS ? 4.0 : 8.0) * LANES * 2 * CODE_TILE_ROWS * iterations : 0;
}

static struct code_kernel code_kernel_of(int depth_group, bool signed_bytes) {
    return (struct code_kernel){.columns = CODE_COLUMNS,
                                .depth_group = depth_group,
                                .tile_rows = CODE_TILE_ROWS,
                                .signed_bytes = signed_bytes,
                                .widen_scales = widen_scales,
                                .unpack = unpack};
}

static void add_code_kernels(struct cpu_kernels *kernels) {
    struct code_kernel *kernel = &kernels->codes[CARRIER_INT8];
    *kernel = code_kernel_of(4, SIGNED_BYTES);
    kernel->narrow_sums = NARROW_SUMS;
    kernel->encode = encode_int8;
    kernel->multiply = multiply_int8;
    kernel->multiply_packed = multiply_packed;
    kernel->packed_rows = PACKED_ROWS;

    kernel = &kernels->codes[CARRIER_FLOAT];
    *kernel = code_kernel_of(1, false);
    kernel->encode = encode_floats;
    kernel->multiply = multiply_floats;
#if NARROW_SUMS
    kernel = &kernels->codes[CARRIER_INT16];
    *kernel = code_kernel_of(2, true);
    kernel->encode = encode_int16;
    kernel->multiply = multiply_int16;
#endif
    kernels->run_int8_at_peak = run_int8_at_peak;
}
