/* What a decode step costs by its number of rows, as measured.
 *
 * Only the ratio between one step and the next is used, since the time itself drifts with the context and
 * with the machine's other work. The curve is kept as its slope on a log-log plot between fixed row counts:
 * near 0 where a step is bound by reading the weights, and near 1 where it is bound by arithmetic. */
#pragma once

enum { PACE_KNOTS = 18 };

struct pace {
    double free_rows;
    double slopes[PACE_KNOTS];   /* from each knot on */
    double evidence[PACE_KNOTS]; /* for each slope, in recent comparisons */
    double costs[PACE_KNOTS];    /* at each */
    double unit_seconds;         /* of one row, lately; 0 before the first step */
    double last_seconds;
    int last_rows; /* 0 if the last step cannot be compared with the next */
};

/* `free_rows` is a first guess at how many rows one pass over the weights pays for. */
void pace_init(struct pace *pace, double free_rows);

/* As a multiple of one row's. */
double pace_cost(const struct pace *pace, int rows);

void pace_learn(struct pace *pace, int rows, double seconds);

/* Of steps that each give `sequences` tokens for certain, verify some of the guesses, and cost `overhead`
 * besides: the best. Sorts the chances, likeliest first. */
struct best_step {
    int guesses;
    double rate; /* tokens over cost */
};

struct best_step pace_best_step(const struct pace *pace, int sequences, float *chances, int count,
                                double overhead);
