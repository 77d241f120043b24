/* A row of logits as a distribution. Sums run in a fixed order, so equal logits give equal bits. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct softmax {
    const float *logits;
    int size;
    float max, inverse_temperature;
    float *weights; /* exp((logit - max) / temperature), so the likeliest token has 1 */
    double total;
};

/* Not finite if no token is possible, or if any logit is NaN. */
float logits_max(const float *logits, int size);

/* Fills in the weights and their total from the fields before them. */
void softmax_compute(struct softmax *softmax);

float softmax_logprob(const struct softmax *softmax, int32_t token);

/* The `count` likeliest tokens, in order; of equals, the lower id comes first. */
void softmax_top(const struct softmax *softmax, int count, int32_t *tokens);
