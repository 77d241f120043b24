/* Compact panels (compact.h). A panel is a header, and then a group for each 4 depths:
 *
 *     | table | exceptions ... end mark |   | 64 codes | 64 low bytes |   | 64 codes | 64 low bytes |   ...
 *
 * A group's bytes are in two vectors, of 2 depths each, in the order from which unpacking makes the plain
 * panel's words. Byte i of the codes has the first vector's in its low half, and the second's in its high. */
#include "device/cpu/avx2/vec.h"

#include <stdalign.h>

#include "device/cpu/simd/matmul.h"

enum {
    VECTOR_BYTES = sizeof(__m256i),
    GROUP_DEPTHS = 4,
    GROUP_WEIGHTS = GROUP_DEPTHS * PANEL_COLUMNS,
    GROUP_BYTES = 3 * VECTOR_BYTES,
    PACKED_DEPTHS = 8,   /* at a time */
    MIN_DEPTH = 16,      /* with less, the header takes all that is saved */
    MAX_DEPTH = 1 << 19, /* so that a place fits in an exception */
    MAGNITUDES = 8,
    WEIGHTS_PER_EXCEPTION = 64, /* at the least */

};

/* An exception is its place among all the groups' bytes << 8 | its high byte. They are in order. */
static const uint32_t END_MARK = UINT32_MAX;

struct header {
    uint8_t table[VECTOR_BYTES]; /* twice, for the two halves of a vector */
    uint32_t size, exceptions[];
};

ALWAYS_INLINE __m256i load(const void *bytes) {
    return _mm256_loadu_si256(bytes);
}

/* ---- Packing ---- */

static int largest_magnitude(const uint16_t *weights, size_t count) {
    __m256i largest = _mm256_setzero_si256();
    for (size_t i = 0; i < count; i += VECTOR_BYTES / sizeof *weights)
        largest = _mm256_max_epu16(largest, _mm256_slli_epi16(load(weights + i), 1));
    const __m128i half = _mm_max_epu16(_mm256_castsi256_si128(largest), _mm256_extracti128_si256(largest, 1));
    return (uint16_t)~_mm_cvtsi128_si32(_mm_minpos_epu16(_mm_xor_si128(half, _mm_set1_epi8(-1)))) >> 9;
}

/* Eight depths of every column, as the words of a plain panel. */
ALWAYS_INLINE void transpose(const uint16_t *weights, size_t depth, __m256i words[PACKED_DEPTHS]) {
    UNROLLED for (int lane = 0; lane < 8; lane++) {
        const uint16_t *column = weights + (lane / 2 + lane % 2 * LANES) * depth;
        words[lane] = _mm256_loadu2_m128i((const void *)(column + 4 * depth), (const void *)column);
    }
    UNROLLED for (int round = 0; round < 3; round++) {
        __m256i dealt[8];
        UNROLLED for (int i = 0; i < 4; i++) {
            dealt[2 * i] = _mm256_unpacklo_epi16(words[i], words[i + 4]);
            dealt[2 * i + 1] = _mm256_unpackhi_epi16(words[i], words[i + 4]);
        }
        UNROLLED for (int i = 0; i < 8; i++) words[i] = dealt[i];
    }
}

struct packer {
    __m256i top; /* the largest magnitude, in every byte */
    uint32_t *exception, *exceptions_end;
};

static void note_exceptions(struct packer *packer, __m256i highs, uint32_t mask, uint32_t place) {
    uint8_t bytes[VECTOR_BYTES];
    memcpy(bytes, &highs, sizeof bytes);
    for (; mask && packer->exception < packer->exceptions_end; mask &= mask - 1)
        *packer->exception++ = (place + __builtin_ctz(mask)) << 8 | bytes[__builtin_ctz(mask)];
}

/* Stores the low bytes of two depths, and returns their codes. */
ALWAYS_INLINE __m256i pack_vector(struct packer *packer, const __m256i words[2], uint32_t place, void *lows) {
    const __m256i byte = _mm256_set1_epi16(0xFF), last = _mm256_set1_epi8(MAGNITUDES - 1);
    _mm256_storeu_si256(
        lows, _mm256_packus_epi16(_mm256_and_si256(words[0], byte), _mm256_and_si256(words[1], byte)));
    const __m256i highs = _mm256_packus_epi16(_mm256_srli_epi16(words[0], 8), _mm256_srli_epi16(words[1], 8));
    const __m256i below = _mm256_sub_epi8(packer->top, _mm256_and_si256(highs, _mm256_set1_epi8(0x7F)));
    const uint32_t too_small = _mm256_movemask_epi8(_mm256_cmpgt_epi8(below, last));
    if (too_small) note_exceptions(packer, highs, too_small, place);
    return _mm256_or_si256(_mm256_and_si256(below, last),
                           _mm256_and_si256(_mm256_srli_epi16(highs, 4), _mm256_set1_epi8(MAGNITUDES)));
}

static struct byte_range pack(const uint16_t *weights, int depth, char *scratch) {
    if (depth % PACKED_DEPTHS || depth < MIN_DEPTH || depth > MAX_DEPTH) return (struct byte_range){0};
    const size_t count = (size_t)depth * PANEL_COLUMNS, group_bytes = count / GROUP_WEIGHTS * GROUP_BYTES;
    const int top = MAX(largest_magnitude(weights, count), MAGNITUDES - 1);
    struct header *header = (struct header *)scratch;
    char *groups = scratch + count * sizeof *weights - group_bytes, *group = groups;
    struct packer packer = {_mm256_set1_epi8((char)top), header->exceptions,
                            header->exceptions + count / WEIGHTS_PER_EXCEPTION};
    for (int k = 0; k < depth; k += PACKED_DEPTHS) {
        __m256i words[PACKED_DEPTHS];
        transpose(weights + k, depth, words);
        UNROLLED for (int i = 0; i < PACKED_DEPTHS; i += GROUP_DEPTHS, group += GROUP_BYTES) {
            const uint32_t place = (k + i) * PANEL_COLUMNS;
            const __m256i first = pack_vector(&packer, words + i, place, group + VECTOR_BYTES);
            const __m256i second =
                pack_vector(&packer, words + i + 2, place + VECTOR_BYTES, group + 2 * VECTOR_BYTES);
            _mm256_storeu_si256((void *)group, _mm256_or_si256(first, _mm256_slli_epi16(second, 4)));
        }
    }
    if (packer.exception == packer.exceptions_end) return (struct byte_range){0};

    *packer.exception++ = END_MARK;
    for (int i = 0; i < VECTOR_BYTES; i++)
        header->table[i] = i / MAGNITUDES % 2 << 7 | (top - i % MAGNITUDES);
    const size_t size = header->size = ROUND_UP((char *)packer.exception - scratch, VECTOR_BYTES);
    return (struct byte_range){memmove(groups - size, header, size), size + group_bytes};
}

/* ---- Multiplying ----
 *
 * A full tile's sums leave four registers. GCC would keep constants in some, and spill a sum, so the
 * operations that decide this are written out. */

static const alignas(VECTOR_BYTES) struct {
    uint64_t nibbles[4], high_halves[4];
} masks = {{0x0F0F0F0F0F0F0F0F, 0x0F0F0F0F0F0F0F0F, 0x0F0F0F0F0F0F0F0F, 0x0F0F0F0F0F0F0F0F},
           {0xFFFF0000FFFF0000, 0xFFFF0000FFFF0000, 0xFFFF0000FFFF0000, 0xFFFF0000FFFF0000}};

ALWAYS_INLINE __m256i masked(__m256i bits, const void *mask) {
    __m256i result;
    __asm__("vpand %2, %1, %0" : "=x"(result) : "x"(bits), "m"(*(const __m256i *)mask));
    return result;
}

ALWAYS_INLINE __m256i load_anew(const void *bytes) {
    return *(const volatile __m256i_u *)bytes;
}

ALWAYS_INLINE void add_product(vec *sum, vec a, vec b) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(*sum) : "x"(a), "x"(b));
}

struct reader {
    const struct header *header;
    const char *group;
    const uint32_t *exception;
    uint32_t end_place; /* of the last vector read, as in an exception */
};

ALWAYS_INLINE __m256i read_highs(struct reader *reader, bool second) {
    const __m256i codes = load_anew(reader->group);
    const __m256i highs =
        _mm256_shuffle_epi8(load_anew(reader->header->table),
                            masked(second ? _mm256_srli_epi16(codes, 4) : codes, masks.nibbles));
    reader->end_place += VECTOR_BYTES << 8;
    if (__builtin_expect(*reader->exception >= reader->end_place, 1)) return highs;

    __m256i mended = highs;
    for (; *reader->exception < reader->end_place; reader->exception++)
        ((uint8_t *)&mended)[(*reader->exception >> 8) % VECTOR_BYTES] = (uint8_t)*reader->exception;
    return mended;
}

ALWAYS_INLINE void add_words(int rows, struct vec_pair sums[], const struct row_cursor *input, int k,
                             __m256i words) {
    const vec low = (vec)_mm256_slli_epi32(words, 16), high = (vec)masked(words, masks.high_halves);
    UNROLLED for (int row = 0; row < rows; row++) {
        const vec factor = vec_set(((const float *)cursor_row(input, row))[k]);
        add_product(&sums[row].low, factor, low);
        add_product(&sums[row].high, factor, high);
    }
}

ALWAYS_INLINE void multiply_compact_rows(int rows, bool expands, const struct tile *tile) {
    const struct header *header = tile->panel;
    struct reader reader = {header, (const char *)header + header->size, header->exceptions, 0};
    const size_t step = tile->ahead_step;
    uintptr_t ahead = tile->ahead;
    __m256i *expanded = tile->expanded;
    struct vec_pair sums[TILE_ROWS];
    struct row_cursor input;
    tile_start(rows, sums, tile->bias);
    cursor_start(rows, &input, tile->input, tile->input_stride);
    for (const char *end = reader.group + tile->depth / GROUP_DEPTHS * GROUP_BYTES; reader.group < end;) {
        UNROLLED for (int k = 0; k < GROUP_DEPTHS; k += 2, ahead += step) {
            prefetch(ahead);
            const __m256i highs = read_highs(&reader, k > 0);
            UNROLLED for (int i = 0; i < 2; i++) {
                const __m256i lows = load_anew(reader.group + (1 + k / 2) * VECTOR_BYTES);
                const __m256i words =
                    i ? _mm256_unpackhi_epi8(lows, highs) : _mm256_unpacklo_epi8(lows, highs);
                if (expands) _mm256_storeu_si256(expanded++, words);
                add_words(rows, sums, &input, k + i, words);
            }
        }
        reader.group += GROUP_BYTES;
        cursor_advance(rows, &input, GROUP_DEPTHS * sizeof(float));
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

void kernels_add_avx2_compact(struct cpu_kernels *kernels) {
    kernels->matmul[DTYPE_BF16].compact = (struct compact_kernel){pack, multiply_compact};
}
