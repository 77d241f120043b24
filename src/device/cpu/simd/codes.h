/* Every kernel for quantized weights, for the level whose ints.h was included before this. A run's sums are
 * held in registers, and then added to the totals of the runs so far. */
#pragma once

#include "device/cpu/simd/code_stages.h"

/* With twice the registers, the totals stay in them too, and a full tile can unpack as it goes. */
enum { CODE_TILE_ROWS = 6, HAS_ROOM = TILE_ROWS >= 2 * CODE_TILE_ROWS, PACKED_ROWS = HAS_ROOM ? 6 : 4 };

struct ints_pair {
    ints low, high;
};

ALWAYS_INLINE ints broadcast_word(const char *row, int index) {
    return ints_broadcast((const int32_t *)row + index);
}

/* Hiding the pointers keeps the optimizer from deriving more of them than there are registers. */
ALWAYS_INLINE void advance_rows(int rows, const char *input[], size_t bytes) {
    UNROLLED for (int row = 0; row < rows; row++) {
        const char *next = input[row] + bytes;
        __asm__("" : "+r"(next));
        input[row] = next;
    }
}

ALWAYS_INLINE void add_int8_chunk(int rows, struct packing packing, ints table, const uint8_t *chunk,
                                  const char *const input[], struct ints_pair sums[]) {
    UNROLLED for (int step = 0; step < CHUNK / 4; step++) {
        const ints low = load_codes(packing, table, chunk, 2 * step);
        const ints high = load_codes(packing, table, chunk, 2 * step + 1);
        UNROLLED for (int row = 0; row < rows; row++) {
            const ints inputs = broadcast_word(input[row], step);
            sums[row].low = ints_dot(sums[row].low, low, inputs);
            sums[row].high = ints_dot(sums[row].high, high, inputs);
        }
    }
}

#if NARROW_SUMS
ALWAYS_INLINE void add_int16_chunk(int rows, const uint8_t *chunk, const char *const input[],
                                   struct ints_pair sums[]) {
    UNROLLED for (int step = 0; step < CHUNK / 2; step++, chunk += VECTOR_BYTES) {
        const ints low = ints_load_widened(chunk), high = ints_load_widened(chunk + VECTOR_BYTES / 2);
        UNROLLED for (int row = 0; row < rows; row++) {
            const ints inputs = broadcast_word(input[row], step);
            sums[row].low = ints_dot_pairs(sums[row].low, low, inputs);
            sums[row].high = ints_dot_pairs(sums[row].high, high, inputs);
        }
    }
}
#endif

ALWAYS_INLINE void add_float_chunk(int rows, struct packing packing, ints table, const uint8_t *chunk,
                                   const char *const input[], struct vec_pair sums[]) {
    /* One row has little else to do, so the loop's own work would show. */
    const int steps = rows == 1 ? CHUNK : 4;
    for (int k = 0; k < CHUNK; k += steps) {
        const uint8_t *first = chunk + k / 2 * packing.bits * VECTOR_BYTES / CHUNK_VECTORS;
        UNROLLED for (int i = 0; i < steps; i++) {
            const struct vec_pair weights =
                packing.bits == FLOAT_BITS ? pair_load((const float *)first + i * CODE_COLUMNS)
                                           : pair_from_e4m3(load_codes(packing, table, first, i / 2), i % 2);
            UNROLLED for (int row = 0; row < rows; row++)
                pair_add(&sums[row], ((const float *)input[row])[k + i], weights);
        }
    }
}

ALWAYS_INLINE struct vec_pair sums_as_floats(enum carrier carrier, struct ints_pair sums) {
    if (carrier == CARRIER_INT8) return (struct vec_pair){vec_from_dots(sums.low), vec_from_dots(sums.high)};
    return (struct vec_pair){vec_from_ints(sums.low), vec_from_ints(sums.high)};
}

ALWAYS_INLINE struct vec_pair pair_fma(struct vec_pair a, struct vec_pair b, struct vec_pair addend) {
    return (struct vec_pair){vec_fma(a.low, b.low, addend.low), vec_fma(a.high, b.high, addend.high)};
}

/* The optimizer would otherwise load all the totals early, and push sums out of the registers. */
ALWAYS_INLINE void keep_in_memory(const void *totals) {
    __asm__ volatile("" : : "r"(totals) : "memory");
}

/* `input` has reached the run's tail. */
ALWAYS_INLINE void add_run(int rows, enum carrier carrier, bool has_offsets, const struct ints_pair exact[],
                           const struct vec_pair sums[], const float *scales, const char *const input[],
                           struct vec_pair totals[]) {
    UNROLLED for (int row = 0; row < rows; row++) {
        const struct run_tail *tail = (const struct run_tail *)input[row];
        if (rows > 2 && !HAS_ROOM) keep_in_memory(totals);
        struct vec_pair total =
            pair_fma(carrier == CARRIER_FLOAT ? sums[row] : sums_as_floats(carrier, exact[row]),
                     pair_mul(pair_load(scales), pair_set(tail->scale)), totals[row]);
        if (has_offsets) total = pair_fma(pair_load(scales + CODE_COLUMNS), pair_set(tail->total), total);
        totals[row] = total;
    }
}

ALWAYS_INLINE void add_chunk(int rows, enum carrier carrier, struct packing packing, ints table,
                             const uint8_t *chunk, const char *const input[], struct ints_pair exact[],
                             struct vec_pair sums[]) {
    if (carrier == CARRIER_FLOAT) add_float_chunk(rows, packing, table, chunk, input, sums);
    if (carrier == CARRIER_INT8) add_int8_chunk(rows, packing, table, chunk, input, exact);
#if NARROW_SUMS
    if (carrier == CARRIER_INT16) add_int16_chunk(rows, chunk, input, exact);
#endif
}

/* `fixed_run` is 0, or the run's length as a constant, for a tile that prefetches at most a line a chunk. */
ALWAYS_INLINE void multiply_runs(int rows, enum carrier carrier, struct packing packing, int fixed_run,
                                 const struct tile *tile) {
    const struct code_layout *layout = tile->layout;
    const ints table = ints_load_table(layout->table);
    const size_t chunk_bytes = packing.bits * VECTOR_BYTES, run_bytes = layout->run / CHUNK * chunk_bytes;
    const int lines = MIN((int)DIV_UP(chunk_bytes, CACHE_LINE), CHUNK_LINES);
    const size_t step = tile->ahead_step, line_step = CHUNK_LINES * step / lines;
    const bool has_offsets = layout->has_offsets;
    const uint8_t *chunk = tile->panel, *end = chunk + layout->runs * run_bytes;
    const float *scales = tile->scales;
    uintptr_t ahead = tile->ahead;
    const char *input[CODE_TILE_ROWS];
    struct vec_pair totals[CODE_TILE_ROWS];
    UNROLLED for (int row = 0; row < rows; row++) {
        input[row] = (const char *)tile->input + row * tile->input_stride + RUN_HEAD_BYTES;
        totals[row] = tile->bias ? pair_load(tile->bias) : pair_set(0);
    }

    do {
        struct ints_pair exact[CODE_TILE_ROWS];
        struct vec_pair sums[CODE_TILE_ROWS];
        UNROLLED for (int row = 0; row < rows; row++) {
            exact[row].low = exact[row].high = broadcast_word(input[row], -1);
            sums[row] = pair_set(0);
        }
        UNROLLED for (int k = 0; k < fixed_run;
                      k += CHUNK, chunk += chunk_bytes, ahead += CHUNK_LINES * step) {
            prefetch(ahead);
            add_chunk(rows, carrier, packing, table, chunk, input, exact, sums);
            UNROLLED for (int row = 0; row < rows; row++) input[row] += CHUNK * carrier_size(carrier);
        }
        for (const uint8_t *run_end = chunk + run_bytes; !fixed_run;) {
            UNROLLED for (int line = 0; line < lines; line++) prefetch(ahead + line * line_step);
            ahead += CHUNK_LINES * step;
            add_chunk(rows, carrier, packing, table, chunk, input, exact, sums);
            advance_rows(rows, input, CHUNK * carrier_size(carrier));
            if ((chunk += chunk_bytes) == run_end) break;
        }

        if (has_offsets)
            add_run(rows, carrier, true, exact, sums, scales, input, totals);
        else
            add_run(rows, carrier, false, exact, sums, scales, input, totals);
        scales += has_offsets ? 2 * CODE_COLUMNS : CODE_COLUMNS;
        advance_rows(rows, input, sizeof(struct run_tail) + RUN_HEAD_BYTES);
    } while (chunk != end);
    UNROLLED for (int row = 0; row < rows; row++) pair_store(tile->out + row * tile->out_stride, totals[row]);
}

/* A prefill is nearly all full tiles, whose short runs are worth unrolling. */
ALWAYS_INLINE void multiply_unpacked(enum carrier carrier, const struct tile *tile, int rows) {
    const struct packing packing = {carrier == CARRIER_FLOAT ? FLOAT_BITS : 8, false};
    const bool full = UNROLLS && rows == CODE_TILE_ROWS && tile->ahead_step * CHUNK_LINES <= CACHE_LINE;
    if (full && carrier != CARRIER_FLOAT && tile->layout->run == 2 * CHUNK)
        multiply_runs(CODE_TILE_ROWS, carrier, packing, 2 * CHUNK, tile);
    else if (full && carrier == CARRIER_INT8 && tile->layout->run == CHUNK)
        multiply_runs(CODE_TILE_ROWS, carrier, packing, CHUNK, tile);
    else
        WITH_CONSTANT_ROWS_UP_TO(CODE_TILE_ROWS, rows, multiply_runs, carrier, packing, 0, tile)
}

ALWAYS_INLINE void multiply_packed_rows(struct packing packing, const struct tile *tile, int rows) {
    WITH_CONSTANT_ROWS_UP_TO(PACKED_ROWS, rows, multiply_runs, CARRIER_INT8, packing, 0, tile)
}

static void multiply_packed_floats(const struct tile *tile, int rows) {
    if (tile->layout->looks_up) {
        WITH_CONSTANT_ROWS_UP_TO(PACKED_ROWS, rows, multiply_runs, CARRIER_FLOAT, (struct packing){4, true},
                                 0, tile)
    } else {
        WITH_CONSTANT_ROWS_UP_TO(PACKED_ROWS, rows, multiply_runs, CARRIER_FLOAT, (struct packing){8, false},
                                 0, tile)
    }
}

static void multiply_packed(const struct tile *tile,
                            int rows){WITH_CONSTANT_PACKING(tile->layout, multiply_packed_rows, tile, rows)}

#define CARRIER_KERNELS(carrier, encode_name, multiply_name)                                                 \
    static void encode_name(const struct code_layout *layout, struct rounding rounding, const float *values, \
                            int runs, char *out) {                                                           \
        encode(carrier, layout, rounding, values, runs, out);                                                \
    }                                                                                                        \
    static void multiply_name(const struct tile *tile, int rows) {                                           \
        multiply_unpacked(carrier, tile, rows);                                                              \
    }

CARRIER_KERNELS(CARRIER_INT8, encode_int8, multiply_int8)
    CARRIER_KERNELS(CARRIER_FLOAT, encode_floats, multiply_floats)
#if NARROW_SUMS
        CARRIER_KERNELS(CARRIER_INT16, encode_int16, multiply_int16)
#endif

    /* The peak is that of exact products of two whole bytes. */
    static double run_int8_at_peak(int iterations) {
    ints sums[2 * CODE_TILE_ROWS], factor = ints_broadcast(&iterations);
    UNROLLED for (int i = 0; i < 2 * CODE_TILE_ROWS; i++) sums[i] = ints_broadcast(&i);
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
    kernel->packed_rows = HAS_ROOM ? 4 * PACKED_ROWS : PACKED_ROWS;

    kernel = &kernels->codes[CARRIER_FLOAT];
    *kernel = code_kernel_of(2, false);
    kernel->encode = encode_floats;
    kernel->unpack = unpack_floats;
    kernel->multiply = multiply_floats;
    kernel->multiply_packed = multiply_packed_floats;
    kernel->packed_rows = PACKED_ROWS;
#if NARROW_SUMS
    kernel = &kernels->codes[CARRIER_INT16];
    *kernel = code_kernel_of(2, true);
    kernel->encode = encode_int16;
    kernel->multiply = multiply_int16;
#endif
    kernels->run_int8_at_peak = run_int8_at_peak;
}
