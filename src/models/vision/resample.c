#include "models/vision/resample.h"

#include <math.h>
#include <string.h>

#include "base/macros.h"

/* Keys' kernel, with a = -0.5. */
static double cubic(double x) {
    x = fabs(x);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

/* As taps_linear, but antialiased. */
static void taps_bicubic(int index, int from, int to, struct taps_of_place *taps) {
    const double scale = (double)from / to, stretch = fmax(scale, 1), centre = (index + 0.5) * scale;
    double sum = 0;
    taps->first = MAX((int)(centre - 2 * stretch + 0.5), 0);
    taps->count = MIN((int)(centre + 2 * stretch + 0.5), from) - taps->first;
    for (int i = 0; i < taps->count; i++) {
        taps->weights[i] = (float)cubic((taps->first + i + 0.5 - centre) / stretch);
        sum += taps->weights[i];
    }
    for (int i = 0; i < taps->count; i++) taps->weights[i] /= (float)sum;
}

void taps_linear(int index, int from, int to, bool align_corners, struct taps_of_place *taps) {
    const double place = align_corners ? (double)index * (from - 1) / MAX(to - 1, 1)
                                       : fmax((index + 0.5) * from / to - 0.5, 0);
    taps->first = (int)place;
    taps->count = MIN(from - taps->first, 2);
    taps->weights[1] = taps->count == 2 ? (float)(place - taps->first) : 0;
    taps->weights[0] = 1 - taps->weights[1];
}

/* In runs of a constant length, which the compiler makes vectors of. */
static void add_scaled(float *restrict sum, const float *restrict addend, float factor, int count) {
    enum { RUN = 16 };
    int i = 0;
    for (; i + RUN <= count; i += RUN)
        for (int j = 0; j < RUN; j++) sum[i + j] += addend[i + j] * factor;
    for (; i < count; i++) sum[i] += addend[i] * factor;
}

void resample_row(const float *table, int side, int width, const struct taps_of_place *y,
                  const struct taps_of_place *x, float *out) {
    static const struct taps_of_place only = {0, 1, {1}};
    if (!x) x = &only;
    memset(out, 0, width * sizeof *out);
    for (int i = 0; i < y->count; i++) {
        for (int j = 0; j < x->count; j++) {
            const float weight = y->weights[i] * x->weights[j];
            const size_t entry = (size_t)(y->first + i) * side + x->first + j;
            if (weight != 0) add_scaled(out, table + entry * width, weight, width);
        }
    }
}

void resample_grid(const float *table, const struct tower_config *tower, int side, int first, int count,
                   float *out) {
    for (int place = first; place < first + count; place++, out += tower->width) {
        struct taps_of_place y, x;
        taps_bicubic(place / side, tower->table_side, side, &y);
        taps_bicubic(place % side, tower->table_side, side, &x);
        resample_row(table, tower->table_side, tower->width, &y, &x, out);
    }
}
