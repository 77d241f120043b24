/* Top-k, top-p and min-p as one threshold on a token's rank, found without sorting the vocabulary. */
#pragma once

#include "base/dtype.h"
#include "sample/softmax.h"

/* Orders tokens by weight, and equal weights by lower id. */
static inline uint64_t token_rank(float weight, int32_t token) {
    return (uint64_t)f32_to_bits(weight) << 32 | (uint32_t)~token;
}

static inline float rank_weight(uint64_t rank) {
    return f32_from_bits((uint32_t)(rank >> 32));
}

/* The lowest rank that all three filters keep; the likeliest token always stays. As in SGLang on a CPU, top-p
 * looks at the whole distribution, and keeps a token if the mass before it is at most top_p.
 * `scratch` has room for a rank for each token. */
uint64_t cutoff_rank(const struct softmax *softmax, int32_t top_k, float top_p, float min_p,
                     uint64_t *scratch);

/* The lowest weight that top-k and top-p keep as SGLang's GPU kernels have them: equal weights stay or go
 * together, and top-p stops as soon as the mass reaches it. Weights are finite, and their sign bits clear. */
float cutoff_weight(const struct softmax *softmax, int32_t top_k, float top_p, uint64_t *scratch);
