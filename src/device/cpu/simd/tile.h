/* What the vector kernels share. They are written once, over a level's vec.h, which is included first and
 * gives the type `vec`, its LANES and operations, and the TILE_ROWS that fit in the registers.
 *
 * Every product has the same shape: a tile of rows by two vectors, held in registers, to which each step adds
 * one scalar per row times two vectors. */
#pragma once

#include "device/cpu/kernels.h"

/* Unrolled copies of a sanitizer's checks take minutes to compile, and check nothing more. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || !defined(__OPTIMIZE__)
#define UNROLLS 0
#define UNROLLED
#define WITH_CONSTANT_ROWS_UP_TO(most, rows, function, ...) function(rows, __VA_ARGS__);
#else
#define UNROLLS 1
#define UNROLLED _Pragma("GCC unroll 16")

/* Calls `function(ROWS, ...)` with the row count as a constant, so that its loops unroll into registers. */
#define ROWS_CASE(rows, most, function, ...)                                                                 \
    case rows:                                                                                               \
        if ((rows) <= (most)) function(MIN(rows, most), __VA_ARGS__);                                        \
        break
#define WITH_CONSTANT_ROWS_UP_TO(most, rows, ...)                                                            \
    switch (rows) {                                                                                          \
        ROWS_CASE(1, most, __VA_ARGS__);                                                                     \
        ROWS_CASE(2, most, __VA_ARGS__);                                                                     \
        ROWS_CASE(3, most, __VA_ARGS__);                                                                     \
        ROWS_CASE(4, most, __VA_ARGS__);                                                                     \
        ROWS_CASE(5, most, __VA_ARGS__);                                                                     \
        ROWS_CASE(6, most, __VA_ARGS__);                                                                     \
        ROWS_CASE(7, most, __VA_ARGS__);                                                                     \
        ROWS_CASE(8, most, __VA_ARGS__);                                                                     \
        ROWS_CASE(9, most, __VA_ARGS__);                                                                     \
        ROWS_CASE(10, most, __VA_ARGS__);                                                                    \
        ROWS_CASE(11, most, __VA_ARGS__);                                                                    \
        ROWS_CASE(12, most, __VA_ARGS__);                                                                    \
    default: break;                                                                                          \
    }
#endif
#define WITH_CONSTANT_ROWS(...) WITH_CONSTANT_ROWS_UP_TO(TILE_ROWS, __VA_ARGS__)

struct vec_pair {
    vec low, high;
};

/* An E4M3 comes out E4M3_SHRINK times too small. */
ALWAYS_INLINE vec vec_load_as(enum dtype dtype, const void *array, size_t index) {
    if (dtype == DTYPE_E4M3) return vec_load_e4m3((const uint8_t *)array + index);
    if (dtype == DTYPE_F32) return vec_load((const float *)array + index);
    const uint16_t *halves = (const uint16_t *)array + index;
    return dtype == DTYPE_F16 ? vec_load_f16(halves) : vec_load_bf16(halves);
}

/* Tails go through the same arithmetic as whole vectors, with zeros in the spare lanes. */
ALWAYS_INLINE vec vec_load_some(const float *values, int count) {
    if (count >= LANES) return vec_load(values);
    float lanes[LANES] = {0};
    memcpy(lanes, values, count * sizeof *values);
    return vec_load(lanes);
}

ALWAYS_INLINE void vec_store_some(float *values, vec vector, int count) {
    if (count >= LANES) {
        vec_store(values, vector);
        return;
    }
    float lanes[LANES];
    vec_store(lanes, vector);
    memcpy(values, lanes, count * sizeof *values);
}

ALWAYS_INLINE void tile_start(int rows, struct vec_pair sums[], const float *bias) {
    struct vec_pair start = {vec_set(0), vec_set(0)};
    if (bias) start = (struct vec_pair){vec_load(bias), vec_load(bias + LANES)};
    UNROLLED for (int row = 0; row < rows; row++) sums[row] = start;
}

ALWAYS_INLINE void pair_add(struct vec_pair *sum, float scalar, struct vec_pair vectors) {
    vec factor = vec_set(scalar);
    sum->low = vec_fma(factor, vectors.low, sum->low);
    sum->high = vec_fma(factor, vectors.high, sum->high);
}

ALWAYS_INLINE void tile_store(int rows, const struct vec_pair sums[], float *out, size_t stride, bool both) {
    UNROLLED for (int row = 0; row < rows; row++) {
        vec_store(out + row * stride, sums[row].low);
        if (both) vec_store(out + row * stride + LANES, sums[row].high);
    }
}

/* Addresses rows as one of a few bases plus a multiple of the stride that an x86 operand can hold. Hiding the
 * bases from the optimizer keeps it from giving every row a register of its own, and spilling. */
struct row_cursor {
    const char *bases[MAX_TILE_ROWS / 3];
    size_t stride;
};

ALWAYS_INLINE void cursor_start(int rows, struct row_cursor *cursor, const void *first, size_t stride) {
    cursor->stride = stride;
    UNROLLED for (int i = 0; i < DIV_UP(rows, 3); i++) cursor->bases[i] =
        (const char *)first + 3 * i * stride;
}

ALWAYS_INLINE const void *cursor_row(const struct row_cursor *cursor, int row) {
    return cursor->bases[row / 3] + row % 3 * cursor->stride;
}

ALWAYS_INLINE void cursor_advance(int rows, struct row_cursor *cursor, size_t bytes) {
    UNROLLED for (int i = 0; i < DIV_UP(rows, 3); i++) {
        const char *base = cursor->bases[i] + bytes;
        __asm__("" : "+r"(base));
        cursor->bases[i] = base;
    }
}

/* Adds each row's float number `index` times the two vectors. */
ALWAYS_INLINE void tile_add(int rows, struct vec_pair sums[], const struct row_cursor *cursor, int index,
                            struct vec_pair vectors) {
    UNROLLED for (int row = 0; row < rows; row++)
        pair_add(&sums[row], ((const float *)cursor_row(cursor, row))[index], vectors);
}
