/* Stretches tables of position embeddings to a picture's grid, as torch's interpolate does. */
#pragma once

#include "checkpoint/vision_config.h"

/* The entries of a table that make one place along an axis. */
struct taps_of_place {
    int first, count;
    float weights[MAX_TABLE_SIDE];
};

/* Gives place `index` of `to`, from a table of `from`. */
void taps_linear(int index, int from, int to, bool align_corners, struct taps_of_place *taps);

/* One row of `width`, from a table of `side` columns. For a table of one column, `x` is NULL. */
void resample_row(const float *table, int side, int width, const struct taps_of_place *y,
                  const struct taps_of_place *x, float *out);

/* `count` places from `first` of a square grid, row by row, from a tower's table and bicubically. */
void resample_grid(const float *table, const struct tower_config *tower, int side, int first, int count,
                   float *out);
