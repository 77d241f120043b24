/* The kernels of attention among a picture's patches.
 *
 * Each vector lane is a query, so a softmax needs no sum across lanes, and a block of keys and values is
 * encoded once for hundreds of queries. Operands are 32-bit words. A word is a float or, where the level
 * multiplies those faster, a pair of int16 under a scale that a whole block or query shares. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { KEY_BLOCK = 96, MAX_PANEL_QUERIES = 32 };

/* The most that the largest weight of a block, and its largest value, are encoded as. KEY_BLOCK such products
 * fit an int32. */
enum { TOP_WEIGHT = 4096, TOP_VALUE = 5460 };

/* `columns` queries, and what they have gathered so far. */
struct query_panel {
    float scales[MAX_PANEL_QUERIES], maxima[MAX_PANEL_QUERIES], sums[MAX_PANEL_QUERIES];
    uint32_t *queries; /* [words][columns] */
    float *totals;     /* [head size][columns], not yet divided by the sums */
    float *terms;      /* of a relative bias: [2 * grid side][columns], for a key's y and then its x */
};

/* Rows of floats. */
struct patch_rows {
    const float *first;
    size_t stride;
    int count, size;
};

struct value_block {
    const uint32_t *words; /* [words of count][size] */
    float scale;
    int count, size;
};

struct patch_kernel {
    int columns, word_values;

    /* Both return the scale. The first makes [count][words of size], and the second a value_block's words. */
    float (*encode_rows)(const struct patch_rows *rows, uint32_t *out);
    float (*encode_values)(const struct patch_rows *rows, uint32_t *out);

    /* scores[count][columns] = scale * rows . queries */
    void (*score)(const uint32_t *rows, int count, int words, float scale, const struct query_panel *panel,
                  float *scores);

    /* Adds each key's two terms. The first key is number `first` of the grid. */
    void (*add_terms)(float *scores, int first, int count, int side, const float *terms);

    /* Takes a block into the panel's softmax. `scores` has room for KEY_BLOCK rows, and is overwritten. */
    void (*absorb)(float *scores, const struct value_block *values, struct query_panel *panel);
};
