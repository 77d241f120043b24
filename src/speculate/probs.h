/* Rows of probabilities that a caller of the public kernels made. A row need not sum to 1. */
#pragma once

#include "base/error.h"

/* Whether all are finite and none is negative. Unless `may_be_empty`, one must also be above 0. */
bool probs_check(const float *probs, int size, bool may_be_empty, ud_error *error);

/* The first token whose running sum passes `fraction` of the whole, or -1 if all are 0. */
int32_t probs_draw(const float *probs, int size, float fraction);

/* `output` may be `probs`. `scratch` has room for a rank for each token. */
void probs_renormalize(const float *probs, int size, int32_t top_k, float top_p, float *output,
                       uint64_t *scratch);
