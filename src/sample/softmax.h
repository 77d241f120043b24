/* A row of logits as a distribution. Sums run in a fixed order, so equal logits give equal bits. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Weights are summed in blocks of this many, and then the blocks in order. */
enum { SOFTMAX_BLOCK = 512 };

struct softmax {
    const float *logits;
    int size;
    float max, inverse_temperature;
    float *weights; /* exp((logit - max) / temperature), so the likeliest token has 1 */
    double total;
};

/* Not finite if no token is possible, or if any logit is NaN. */
float logits_max(const float *logits, int size);

int32_t skip_smaller(const float *values, int32_t from, int32_t size, float least);

/* The first place from `from` on whose value is not below `least`, or else `size`. Most walks over a
 * vocabulary care for a few tokens, and this passes the others in vectors. */
static inline int32_t next_at_least(const float *values, int32_t from, int32_t size, float least) {
    return from < size && values[from] < least ? skip_smaller(values, from, size, least) : from;
}

/* Fills in the weights and their total from the fields before them. */
void softmax_compute(struct softmax *softmax);

float softmax_logprob(const struct softmax *softmax, int32_t token);

/* The `count` likeliest tokens, in order; of equals, the lower id comes first. */
void softmax_top(const struct softmax *softmax, int count, int32_t *tokens);
