#include "speculate/pace.h"

#include <math.h>
#include <stdlib.h>

#include "base/macros.h"

static const int knots[PACE_KNOTS] = {1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64, 128, 256, 512};

static const double LEARNING_RATE = 0.25, STEEPEST_SLOPE = 2;
static const double LARGEST_SURPRISE =
    0.35;                              /* as a log ratio; beyond that, the process was probably held up */
static const double NARROW_SPAN = 0.3; /* a change in rows that is much less than this says little */
/* Slopes drift back to the first guess, so that one bad measurement cannot rule a size out for ever. */
static const double FORGETTING = 0.001;
/* A larger step must promise this much more, since its promise is an estimate. */
static const double MARGIN = 1.02;

static double guessed_slope(const struct pace *pace, int knot) {
    return knots[knot] / (knots[knot] + pace->free_rows);
}

/* How much of the way from 1 row to `rows` lies between this knot and the next, in logs. */
static double span(int knot, int rows) {
    return rows <= knots[knot]
               ? 0
               : log((double)(knot + 1 < PACE_KNOTS ? MIN(rows, knots[knot + 1]) : rows) / knots[knot]);
}

static void tabulate(struct pace *pace) {
    pace->costs[0] = 1;
    for (int knot = 1; knot < PACE_KNOTS; knot++)
        pace->costs[knot] =
            pace->costs[knot - 1] * pow((double)knots[knot] / knots[knot - 1], pace->slopes[knot - 1]);
}

void pace_init(struct pace *pace, double free_rows) {
    *pace = (struct pace){.free_rows = free_rows};
    for (int knot = 0; knot < PACE_KNOTS; knot++) pace->slopes[knot] = guessed_slope(pace, knot);
    tabulate(pace);
}

double pace_cost(const struct pace *pace, int rows) {
    int knot = 0;
    while (knot + 1 < PACE_KNOTS && knots[knot + 1] <= rows) knot++;
    return pace->costs[knot] * pow((double)rows / knots[knot], pace->slopes[knot]);
}

/* Least mean squares, normalized. */
static void compare(struct pace *pace, int rows, double seconds) {
    double spans[PACE_KNOTS], size = NARROW_SPAN * NARROW_SPAN;
    for (int knot = 0; knot < PACE_KNOTS; knot++) {
        spans[knot] = span(knot, rows) - span(knot, pace->last_rows);
        size += spans[knot] * spans[knot];
    }
    const double surprise =
        log(seconds / pace->last_seconds * pace_cost(pace, pace->last_rows) / pace_cost(pace, rows));
    const double step = LEARNING_RATE * fmin(fmax(surprise, -LARGEST_SURPRISE), LARGEST_SURPRISE) / size;
    for (int knot = 0; knot < PACE_KNOTS; knot++) {
        const double slope =
            pace->slopes[knot] + FORGETTING * (guessed_slope(pace, knot) - pace->slopes[knot]);
        pace->slopes[knot] = fmin(fmax(slope + step * spans[knot], 0), STEEPEST_SLOPE);
        pace->evidence[knot] = pace->evidence[knot] * (1 - FORGETTING) + spans[knot] * spans[knot] / size;
        /* Just beyond what has been tried, hope that the curve goes on as it did, or nothing larger ever
         * would be. */
        if (knot > 0 && pace->evidence[knot] < 1 && pace->evidence[knot - 1] >= 1)
            pace->slopes[knot] = fmin(pace->slopes[knot], pace->slopes[knot - 1]);
    }
    tabulate(pace);
}

void pace_learn(struct pace *pace, int rows, double seconds) {
    if (!(seconds > 0)) return;
    if (pace->last_rows) compare(pace, rows, seconds);
    pace->last_rows = rows;
    pace->last_seconds = seconds;
    pace->unit_seconds = seconds / pace_cost(pace, rows);
}

static int likelier_first(const void *a, const void *b) {
    return (*(const float *)a < *(const float *)b) - (*(const float *)a > *(const float *)b);
}

struct best_step pace_best_step(const struct pace *pace, int sequences, float *chances, int count,
                                double overhead) {
    qsort(chances, count, sizeof *chances, likelier_first);
    double tokens = sequences;
    struct best_step best = {0, tokens / (pace_cost(pace, sequences) + overhead)};
    for (int guesses = 1; guesses <= count; guesses++) {
        tokens += chances[guesses - 1];
        const double rate = tokens / (pace_cost(pace, sequences + guesses) + overhead);
        if (rate > best.rate * (best.guesses ? 1 : MARGIN)) best = (struct best_step){guesses, rate};
    }
    return best;
}
