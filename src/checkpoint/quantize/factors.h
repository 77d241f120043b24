/* Where an input is larger than its neighbours, its column of the weights is multiplied by a factor, and
 * whatever produces the input is divided by it. The model computes the same, with inputs that are easier to
 * round and more precision in the columns that count. */
#pragma once

#include "checkpoint/quantize/profile.h"
#include "checkpoint/quantize/targets.h"

/* {0} is none. */
struct factors {
    float *outputs; /* of the producer */
    float *inputs;  /* the same, for each column that they reach */
};

struct factor_site {
    size_t head_size, sharing_heads;    /* each head of outputs feeds this many of inputs; else 1 and 1 */
    const struct tensor *norm;          /* the producer's weights, if it is one */
    const struct tensor *only_consumer; /* or NULL */
};

/* factors_free is safe either way. */
bool factors_choose(struct factors *factors, const struct quant_target *target,
                    const struct factor_site *site, const struct input_samples *samples, ud_error *error);
void factors_free(struct factors *factors);
