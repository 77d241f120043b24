/* bf16 weights times inputs rounded to bf16, two depths at a time, summed in floats. */
#include "device/cpu/avx512/bytes.h"

#include "device/cpu/simd/compact_panel.h"

enum { PAIR_BYTES = 2 * sizeof(uint16_t) };

ALWAYS_INLINE vec add_products(vec sum, __m512i a, __m512i b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

static void prepare(const float *row, int depth, void *out) {
    uint16_t *rounded = out;
    int k = 0;
    for (; k + LANES <= depth; k += LANES)
        _mm256_storeu_si256((__m256i *)(rounded + k), (__m256i)_mm512_cvtneps_pbh(vec_load(row + k)));
    for (; k < depth; k++) rounded[k] = f32_to_bf16(row[k]);
}

ALWAYS_INLINE __m512i broadcast_pair(const struct row_cursor *input, int row) {
    int32_t pair;
    memcpy(&pair, cursor_row(input, row), PAIR_BYTES);
    return _mm512_set1_epi32(pair);
}

ALWAYS_INLINE void add_pairs(int rows, struct vec_pair sums[], struct row_cursor *input, __m512i low,
                             __m512i high) {
    UNROLLED for (int row = 0; row < rows; row++) {
        const __m512i pair = broadcast_pair(input, row);
        sums[row].low = add_products(sums[row].low, low, pair);
        sums[row].high = add_products(sums[row].high, high, pair);
    }
    cursor_advance(rows, input, PAIR_BYTES);
}

ALWAYS_INLINE void add_two_depths(int rows, struct vec_pair sums[], struct row_cursor *input,
                                  struct reader *reader, bool expands, int k) {
    const bytevec highs = read_highs(reader, k > 0), low = read_vector(reader, expands, highs, k);
    add_pairs(rows, sums, input, low, read_vector(reader, expands, highs, k + 1));
}

ALWAYS_INLINE void multiply_pairs(int rows, const struct tile *tile) {
    const __m512i *panel = tile->panel;
    uintptr_t ahead = tile->ahead;
    struct vec_pair sums[TILE_ROWS];
    struct row_cursor input;
    tile_start(rows, sums, tile->bias);
    cursor_start(rows, &input, tile->input, tile->input_stride);

    for (int left = DIV_UP(tile->depth, 2); left > 0; left--, panel += 2, ahead += 2 * tile->ahead_step) {
        prefetch(ahead);
        prefetch(ahead + tile->ahead_step);
        add_pairs(rows, sums, &input, _mm512_loadu_si512(panel), _mm512_loadu_si512(panel + 1));
    }
    tile_store(rows, sums, tile->out, tile->out_stride, true);
}

static void multiply_bf16(const struct tile *tile, int rows) {
    WITH_CONSTANT_ROWS(rows, multiply_pairs, tile)
}

/* ---- Weights that are not packed: a line of each row is transposed in registers ---- */

_Static_assert((int)UNPACKED_COLUMNS == LANES, "a tile is one vector wide");

/* Four perfect shuffles. */
ALWAYS_INLINE void transpose_words(__m512i words[LANES]) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(LANES / 2));
    UNROLLED for (int width = 1; width < LANES; width *= 2) {
        __m512i zipped[LANES];
        UNROLLED for (size_t i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = _mm512_permutex2var_epi32(words[i], low, words[i + LANES / 2]);
            zipped[2 * i + 1] = _mm512_permutex2var_epi32(words[i], high, words[i + LANES / 2]);
        }
        UNROLLED for (int i = 0; i < LANES; i++) words[i] = zipped[i];
    }
}

static void pack_lines(const char *const columns[], size_t bytes, char *out) {
    for (size_t at = 0; at < bytes; at += CACHE_LINE, out += PANEL_COLUMNS * CACHE_LINE) {
        for (int half = 0; half < 2; half++) {
            __m512i words[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) words[i] =
                _mm512_loadu_si512(columns[half * LANES + i] + at);
            transpose_words(words);
            UNROLLED for (int i = 0; i < LANES; i++)
                _mm512_storeu_si512(out + (2 * i + half) * CACHE_LINE, words[i]);
        }
    }
}

ALWAYS_INLINE void add_pair(int rows, struct row_cursor *input, __m512i weights, vec sums[]) {
    UNROLLED for (int row = 0; row < rows; row++) sums[row] =
        add_products(sums[row], weights, broadcast_pair(input, row));
    cursor_advance(rows, input, PAIR_BYTES);
}

ALWAYS_INLINE void multiply_unpacked_pairs(int rows, const struct tile *tile) {
    const char *const *lanes = tile->panel;
    const size_t bytes = tile->depth * sizeof(uint16_t);
    uintptr_t ahead = tile->ahead;
    vec sums[TILE_ROWS];
    struct row_cursor input;
    UNROLLED for (int row = 0; row < rows; row++) sums[row] = tile->bias ? vec_load(tile->bias) : vec_set(0);
    cursor_start(rows, &input, tile->input, tile->input_stride);

    size_t at = 0;
    for (; at + CACHE_LINE <= bytes; at += CACHE_LINE) {
        __m512i words[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) words[i] = _mm512_loadu_si512(lanes[i] + at);
        transpose_words(words);
        UNROLLED for (int i = 0; i < LANES; i++) {
            prefetch(ahead);
            ahead += tile->ahead_step;
            add_pair(rows, &input, words[i], sums);
        }
    }
    for (; at < bytes; at += PAIR_BYTES) {
        uint32_t words[LANES] = {0};
        for (int i = 0; i < LANES; i++) memcpy(&words[i], lanes[i] + at, MIN((size_t)PAIR_BYTES, bytes - at));
        add_pair(rows, &input, _mm512_loadu_si512(words), sums);
    }
    UNROLLED for (int row = 0; row < rows; row++) vec_store(tile->out + row * tile->out_stride, sums[row]);
}

static void multiply_unpacked_bf16(const struct tile *tile, int rows) {
    WITH_CONSTANT_ROWS(rows, multiply_unpacked_pairs, tile)
}

static double run_pairs_at_peak(int iterations) {
    __m512i factor = _mm512_set1_epi16((short)f32_to_bf16(1 / (float)iterations));
    vec sums[2 * TILE_ROWS];
    peak_start(sums);
    for (int iteration = 0; iteration < iterations; iteration++) {
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
            sums[2 * i] = add_products(sums[2 * i], factor, factor);
            sums[2 * i + 1] = add_products(sums[2 * i + 1], factor, factor);
        }
    }
    return peak_operations(sums, 4.0 * iterations);
}

void kernels_add_avx512_bf16(struct cpu_kernels *kernels) {
    kernels->matmul[DTYPE_BF16] = (struct matmul_kernel){
        .layout = {.dtype = DTYPE_BF16, .columns = PANEL_COLUMNS, .depth_group = 2, .pack_lines = pack_lines},
        .tile_rows = TILE_ROWS,
        .multiply = multiply_bf16,
        .compact = {pack_compact, multiply_compact},
        .prepare = prepare,
        .run_at_peak = run_pairs_at_peak,
    };
    kernels->unpacked.multiply[DTYPE_BF16] = multiply_unpacked_bf16;
}
