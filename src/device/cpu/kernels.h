/* The CPU's innermost loops. Portable C fills the table, and each instruction level overwrites what it does
 * better. A kernel runs on the calling thread and allocates nothing.
 *
 * Within one level, a row's result has the same bits however many rows are passed with it: every sum runs in
 * an order that only the row's own shape decides. */
#pragma once

#include "base/dtype.h"
#include "device/cpu/code_kernels.h"
#include "device/cpu/compact.h"
#include "device/cpu/patch_kernels.h"
#include "device/vision.h"

/* ---- Matrix products ----
 *
 * Weights are packed in panels of a few output columns, interleaved so that each vector lane sums one output
 * along the depth and a panel is read as one stream:
 *
 *     depth 0                 depth 1
 *     | c0 c1 c2 ... c15 |    | c0 c1 c2 ... c15 |    ...
 *
 * With `paired_halves`, columns j and j + columns / 2 share a 32-bit word, from which a shift and a mask make
 * two floats. With a `depth_group` of 2, two consecutive depths of a column share one, for dot-product
 * instructions; the depth is padded with zeros to a whole group.
 *
 * With `pair_runs`, a column is first made into 32-bit words, as an input row is: for each run of PAIR_RUN
 * depths a float scale, and then the depths as pairs of int16. The words are interleaved as floats would be.
 */

enum { PAIR_RUN = 128 };

static inline int pair_run_words(int depth) {
    return DIV_UP(depth, PAIR_RUN) + DIV_UP(depth, 2);
}

enum { MAX_PANEL_COLUMNS = 32, MAX_TILE_ROWS = 12 };

/* The outputs of an activation that one thread makes together: whole panels, and whole runs of the next
 * product's input. */
enum { BAND = MAX_PANEL_COLUMNS };

struct panel_layout {
    enum dtype dtype;
    int columns, depth_group;
    bool paired_halves, pair_runs;

    /* Packs whole cache lines of each column faster than panel.c can. It may be NULL. */
    void (*pack_lines)(const char *const columns[], size_t bytes, char *out);
};

/* A few rows times one panel. */
struct tile {
    const void *input;   /* floats, or what the kernel's `prepare` makes of them */
    size_t input_stride; /* in bytes */
    const void *panel;
    int depth;
    const float *bias; /* [columns], or NULL */
    float *out;        /* a whole panel's columns are written */
    size_t out_stride; /* in floats */

    void *expanded; /* see compact.h */

    /* For quantized weights, whose `panel` is then the chunks alone. */
    const struct code_layout *layout;
    const float *scales;

    /* For each cache line of the panel, unpacked, `ahead` is prefetched and moved on by `ahead_step` bytes.
     * It is only a hint, and may point anywhere. */
    uintptr_t ahead;
    size_t ahead_step;
};

struct matmul_kernel {
    struct panel_layout layout;
    int tile_rows;
    tile_function *multiply;
    struct compact_kernel compact; /* or zero */

    /* Turns a row into at most pair_run_words(depth) words. NULL if the kernel reads floats. */
    void (*prepare)(const float *row, int depth, void *out);

    /* Runs the kernel's arithmetic on registers alone, and returns the operations done. */
    double (*run_at_peak)(int iterations);
};

/* For weights that are not packed: a tile's `panel` is the addresses of this many rows of them. The sums have
 * the bits of the level's matmul_kernel. Where that has a `prepare`, they take its input and tile_rows. */
enum { UNPACKED_COLUMNS = 16 };

struct unpacked_kernel {
    int tile_rows; /* 0 at a level that has none */
    tile_function *multiply[DTYPE_COUNT];
};

/* The sums of a gated band, as [rows][BAND] each. The first `count` results of each row are stored. */
struct gate_block {
    struct activation activation;
    const float *gates, *ups;
    int rows;
    float *out;
    size_t out_stride;
    int count;
};

/* gelu(x) = x * (1 + tanh(GELU_SLOPE * (x + GELU_CUBIC * x^3))) / 2 */
#define GELU_SLOPE 0.79788456f
#define GELU_CUBIC 0.044715f
#define QUICK_GELU_SLOPE 1.702f

/* ---- Attention ----
 *
 * Keys and values are stored in strips of 16 positions of one head: keys as [key_size][16], and values as
 * [16][value_stride], where the stride is the size rounded up to 16. Eight strips make a block. */

enum { STRIP = 16, BLOCK_STRIPS = 8, BLOCK = STRIP * BLOCK_STRIPS };

/* Positions [begin, end) of one block's keys or values. */
struct block_part {
    const void *strips[BLOCK_STRIPS]; /* those outside the positions are not read */
    uintptr_t ahead[BLOCK_STRIPS];    /* prefetched in step with each strip */
    int begin, end;
    int size; /* key_size, or value_stride */
};

struct kv_kernel {
    /* Converts for storage. Stored values are finite, since a masked weight of 0 times anything else is NaN.
     */
    void (*narrow)(void *out, const float *in, int count);

    /* scores[count][BLOCK] = queries[count][size] . keys, for every position of the strips that are read */
    void (*score)(const float *queries, int count, const struct block_part *keys, float *scores);

    /* out[count][size] = weights[count][BLOCK] . values */
    void (*weigh)(const float *weights, int count, const struct block_part *values, float *out);
};

/* A softmax in progress: the largest logit, and the sum of exp(logit - max). */
struct softmax_sum {
    float max, sum;
};

/* ---- The table ---- */

struct cpu_kernels {
    struct matmul_kernel matmul[DTYPE_COUNT]; /* by the weights' type */
    struct code_kernel codes[CARRIER_COUNT];  /* int16 is only for a level with narrow sums */
    struct unpacked_kernel unpacked;
    double (*run_int8_at_peak)(int iterations);
    struct kv_kernel kv[KV_DTYPE_END]; /* by the cache's type */

    void (*gate[ACTIVATION_COUNT])(const struct gate_block *block);

    void (*add_scaled)(float *sum, const float *addend, float factor, int count);
    void (*scale)(float *out, const float *in, float factor, int count);
    void (*rms_norm)(float *out, const float *in, const float *weight, float epsilon, int count);
    void (*rotate_halves)(float *head, const float *cosines, const float *sines, int pairs);
    void (*rotate_neighbours)(float *head, const float *cosines, const float *sines, int pairs);

    /* Replaces the first `count` of scores[queries][BLOCK], whole strips, by exp(score - max). A query whose
     * scores are all minus infinity gets a sum of 0. */
    void (*exponentiate)(float *scores, int queries, int count, struct softmax_sum *sums);

    /* total = total * total_scale + part * part_scale, over a multiple of 16 values */
    void (*blend)(float *total, float total_scale, const float *part, float part_scale, int count);

    /* Of image encoders. The two on pairs of int16 are zero at a level where those are no faster. */
    struct matmul_kernel pair_matmul;
    struct patch_kernel patches, pair_patches;
    void (*center)(float *out, const float *in, int count); /* takes off the mean */
    void (*gelu)(enum gelu_kind kind, float *values, int count);

    /* Reads a multiple of 256 bytes as fast as it can. The result keeps the loads alive. */
    float (*read_stream)(const void *memory, size_t bytes);
};

/* Each overwrites part of a table that the levels below it have filled. */
void kernels_add_portable(struct cpu_kernels *kernels);
void kernels_add_portable_codes(struct cpu_kernels *kernels);
void kernels_add_portable_patches(struct cpu_kernels *kernels);
void kernels_add_avx2(struct cpu_kernels *kernels);
void kernels_add_avx2_codes(struct cpu_kernels *kernels);
void kernels_add_avx2_compact(struct cpu_kernels *kernels);
void kernels_add_avx512(struct cpu_kernels *kernels);
void kernels_add_avx512_compact(struct cpu_kernels *kernels);
void kernels_add_avx512_vnni(struct cpu_kernels *kernels);
void kernels_add_avx512_bf16(struct cpu_kernels *kernels);
void kernels_add_neon(struct cpu_kernels *kernels);
void kernels_add_neon_dot(struct cpu_kernels *kernels);

/* How far ahead of a single stream of reads to prefetch, in bytes. */
enum { STREAM_AHEAD = 4096 };

/* Vector kernels widen an E4M3 as if it were a float16, which has a larger bias, and make up for it later. */
enum { E4M3_SHRINK = 256 };

/* The largest magnitude that the cache stores. */
static inline float kv_limit(enum dtype dtype) {
    return dtype == DTYPE_F16 ? F16_MAX : dtype == DTYPE_E4M3 ? E4M3_MAX : 0x1.fep127f;
}

static inline void prefetch(uintptr_t address) {
    __builtin_prefetch((const void *)address);
}

/* Takes a line from whichever core read it last. Compilers leave x86's instruction out unless told of it. */
static inline void prefetch_to_write(const void *address) {
#if defined(__x86_64__)
    __asm__ volatile("prefetchw (%0)" : : "r"(address));
#else
    __builtin_prefetch(address, 1);
#endif
}

/* The size of share `index` when `total` is split evenly into `shares`: 8 rows run as 4 + 4, not 6 + 2. */
static inline int even_share(int total, int shares, int index) {
    return total / shares + (index < total % shares);
}
