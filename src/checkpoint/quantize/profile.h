/* What calibration has shown of the rows that a matrix multiplies, in the form that rounding needs.
 *
 * An error e in a row of weights costs e'He, where H is the inputs' second moment. H is taken as a diagonal D
 * plus UU', where U has a few columns: the inputs' mean and their other strong directions. Columns are
 * rounded one after another, and each first moves by what best cancels U'e so far. That is GPTQ's rule, at a
 * cost that is linear in the width. */
#pragma once

#include "base/error.h"
#include "base/thread_pool.h"

enum { MAX_PROFILE_RANK = 16, RANK_MULTIPLE = 4 };

struct input_samples {
    const float *values; /* finite, a row for each token */
    size_t count, columns;
};

/* {0} treats all columns alike. */
struct input_profile {
    int rank;
    float *costs; /* for each column, of a squared rounding error that later columns then cancel */
    int32_t
        *order; /* of rounding: the largest inputs first, since the last columns' errors are not cancelled */
    float *steps; /* for each place in that order, its row of U and then its gains on U'e */
};

/* Each column's mean square, drawn towards the usual one the fewer samples there are. Never 0. `usual` is
 * their median. */
bool samples_measure(const struct input_samples *samples, float *squares, float *usual, ud_error *error);

/* Of the samples as they will be once each column is divided by its factor, if there are any. The rank is at
 * most `max_rank`. input_profile_free is safe either way. */
bool input_profile_build(struct input_profile *profile, const struct input_samples *samples,
                         const float *factors, int max_rank, struct thread_pool *pool, ud_error *error);
void input_profile_free(struct input_profile *profile);
