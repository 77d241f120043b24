/* Writes and reads compact panels (compact.h), for the level whose bytes.h was included before this. A panel
 * is a header, and then a group of three vectors for every four of the plain panel, which are 4 depths:
 *
 *     | table | exceptions ... end mark |   | codes | low bytes | low bytes |   | codes | low bytes | ...
 *
 * A vector of low bytes stands for two plain ones. Byte i of the codes has the first's in its low half, and
 * the second's in its high. */
#pragma once

#include <stdalign.h>

#include "device/cpu/simd/matmul.h"

enum {
    VECTOR_BYTES = sizeof(bytevec),
    GROUP_DEPTHS = 4,
    GROUP_BYTES = 3 * VECTOR_BYTES,
    MIN_DEPTH = 16,      /* with less, the header takes all that is saved */
    MAX_DEPTH = 1 << 18, /* so that a place fits in an exception */
    MAGNITUDES = 8,
    WEIGHTS_PER_EXCEPTION = 64, /* at the least */
};

#define EIGHT_TIMES(value) value, value, value, value, value, value, value, value

typedef uint8_t byte_lanes __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t half_lanes __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t word_lanes __attribute__((vector_size(VECTOR_BYTES)));
typedef byte_lanes stored_lanes __attribute__((aligned(1), may_alias));

/* An exception is its weight's place among all the low bytes << 8 | its high byte. They are in order. */
static const uint32_t END_MARK = UINT32_MAX;

struct header {
    uint8_t table[VECTOR_BYTES]; /* for each 16 bytes of a vector */
    uint32_t size, exceptions[];
};

/* ---- Packing ---- */

static int largest_magnitude(const stored_lanes *plain, size_t vectors) {
    bytevec largest = {0};
    for (size_t i = 0; i < vectors; i++)
        largest = bytes_max(largest, (bytevec)((half_lanes)plain[i] & 0x7F00));
    int top = 0;
    for (int i = 1; i < VECTOR_BYTES; i += 2) top = MAX(top, ((byte_lanes)largest)[i]);
    return top;
}

struct packer {
    uint8_t top; /* the largest magnitude */
    uint32_t place, *exception, *exceptions_end;
};

/* Stores the low bytes of two vectors, and returns their codes. */
ALWAYS_INLINE half_lanes pack_vectors(struct packer *packer, const stored_lanes plain[2],
                                      stored_lanes *lows) {
    const half_lanes first = (half_lanes)plain[0], second = (half_lanes)plain[1];
    *lows = (byte_lanes)bytes_narrow((bytevec)(first & 0xFF), (bytevec)(second & 0xFF));
    const byte_lanes highs = (byte_lanes)bytes_narrow((bytevec)(first >> 8), (bytevec)(second >> 8));
    const byte_lanes below = packer->top - (highs & 0x7F), last = (byte_lanes){0} + (MAGNITUDES - 1);
    for (uint64_t small = bytes_greater((bytevec)below, (bytevec)last);
         small && packer->exception < packer->exceptions_end; small &= small - 1)
        *packer->exception++ = (packer->place + __builtin_ctzll(small)) << 8 | highs[__builtin_ctzll(small)];
    packer->place += VECTOR_BYTES;
    return (half_lanes)(below & last) | ((half_lanes)highs >> 4 & (0x101 * MAGNITUDES));
}

static struct byte_range pack_compact(const void *panel, int depth, char *scratch) {
    if (depth % GROUP_DEPTHS || depth < MIN_DEPTH || depth > MAX_DEPTH) return (struct byte_range){0};
    const stored_lanes *plain = panel;
    const size_t group_bytes = (size_t)depth / GROUP_DEPTHS * GROUP_BYTES;
    const int top = MAX(largest_magnitude(plain, depth), MAGNITUDES - 1);
    struct header *header = (struct header *)scratch;
    char *groups = scratch + (size_t)depth * VECTOR_BYTES - group_bytes;
    struct packer packer = {(uint8_t)top, 0, header->exceptions,
                            header->exceptions + depth * PANEL_COLUMNS / WEIGHTS_PER_EXCEPTION};
    stored_lanes *group = (stored_lanes *)groups;
    for (int k = 0; k < depth; k += GROUP_DEPTHS, group += 3) {
        const half_lanes first = pack_vectors(&packer, plain + k, group + 1);
        const half_lanes second = pack_vectors(&packer, plain + k + 2, group + 2);
        group[0] = (byte_lanes)(first | second << 4);
    }
    if (packer.exception == packer.exceptions_end) return (struct byte_range){0};

    *packer.exception++ = END_MARK;
    for (int i = 0; i < VECTOR_BYTES; i++)
        header->table[i] = i / MAGNITUDES % 2 << 7 | (top - i % MAGNITUDES);
    const size_t size = header->size = ROUND_UP((char *)packer.exception - scratch, VECTOR_BYTES);
    return (struct byte_range){memmove(groups - size, header, size), size + group_bytes};
}

/* ---- Reading ---- */

/* Loading again spares a register. */
ALWAYS_INLINE bytevec load_anew(const void *stored) {
    return (bytevec) * (const volatile stored_lanes *)stored;
}

struct reader {
    const struct header *header;
    const char *group;
    const uint32_t *exception;
    uint32_t end_place; /* of the last vector read, as in an exception */
    stored_lanes *expanded;
};

ALWAYS_INLINE bytevec read_highs(struct reader *reader, bool second) {
    static const alignas(CACHE_LINE) uint64_t nibbles[] = {EIGHT_TIMES(0x0F0F0F0F0F0F0F0F)};
    const bytevec codes = load_anew(reader->group);
    const bytevec highs =
        bytes_look_up(load_anew(reader->header->table),
                      bytes_mask(second ? (bytevec)((half_lanes)codes >> 4) : codes, nibbles));
    reader->end_place += VECTOR_BYTES << 8;
    if (__builtin_expect(*reader->exception >= reader->end_place, 1)) return highs;

    bytevec mended = highs;
    for (; *reader->exception < reader->end_place; reader->exception++)
        ((uint8_t *)&mended)[(*reader->exception >> 8) % VECTOR_BYTES] = (uint8_t)*reader->exception;
    return mended;
}

/* Vector k of the group, as it is in the plain panel. */
ALWAYS_INLINE bytevec read_vector(struct reader *reader, bool expands, bytevec highs, int k) {
    const bytevec plain = bytes_join(load_anew(reader->group + (1 + k / 2) * VECTOR_BYTES), highs, k % 2);
    if (expands) *reader->expanded++ = (byte_lanes)plain;
    return plain;
}

/* The includer's arithmetic, for depths k and k + 1 of the group. It moves `input` past the group's end. */
ALWAYS_INLINE void add_two_depths(int rows, struct vec_pair sums[], struct row_cursor *input,
                                  struct reader *reader, bool expands, int k);

ALWAYS_INLINE void multiply_compact_rows(int rows, bool expands, const struct tile *tile) {
    const struct header *header = tile->panel;
    struct reader reader = {header, (const char *)header + header->size, header->exceptions, 0,
                            tile->expanded};
    const size_t step = tile->ahead_step;
    uintptr_t ahead = tile->ahead;
    struct vec_pair sums[TILE_ROWS];
    struct row_cursor input;
    tile_start(rows, sums, tile->bias);
    cursor_start(rows, &input, tile->input, tile->input_stride);
    for (const char *end = reader.group + (size_t)tile->depth / GROUP_DEPTHS * GROUP_BYTES;
         reader.group < end; reader.group += GROUP_BYTES) {
        UNROLLED for (int k = 0; k < GROUP_DEPTHS; k += 2) {
            UNROLLED for (int line = 0; line < 2 * VECTOR_BYTES / CACHE_LINE; line++, ahead += step)
                prefetch(ahead);
            add_two_depths(rows, sums, &input, &reader, expands, k);
        }
    }
    tile_store(rows, sums, tile->out, tile->out_stride, true);
}

static void multiply_compact(const struct tile *tile, int rows) {
    if (rows == 0)
        multiply_compact_rows(0, true, tile);
    else if (tile->expanded) {
        WITH_CONSTANT_ROWS(rows, multiply_compact_rows, true, tile)
    } else {
        WITH_CONSTANT_ROWS(rows, multiply_compact_rows, false, tile)
    }
}
