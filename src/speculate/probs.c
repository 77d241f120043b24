#include "speculate/probs.h"

#include <float.h>
#include <math.h>

#include "sample/cutoff.h"

bool probs_check(const float *probs, int size, bool may_be_empty, ud_error *error) {
    for (int token = 0; token < size; token++)
        if (!(probs[token] >= 0 && probs[token] <= FLT_MAX))
            return FAIL(error, UD_ERR_INVALID,
                        "token %d has %g, but a probability must be finite and not negative", token,
                        probs[token]);
    return may_be_empty || logits_max(probs, size) > 0 ||
           FAIL(error, UD_ERR_INVALID, "every probability is 0, but some token must be possible");
}

static double sum_from(float least, const float *probs, int size) {
    double sum = 0;
    for (int token = 0; token < size; token++) sum += probs[token] >= least ? probs[token] : 0;
    return sum;
}

int32_t probs_draw(const float *probs, int size, float fraction) {
    const double goal = fraction * sum_from(0, probs, size);
    int32_t drawn = -1;
    double sum = 0;
    for (int32_t token = 0; token < size && sum <= goal; token++) {
        sum += probs[token];
        if (probs[token] > 0) drawn = token;
    }
    return drawn;
}

void probs_renormalize(const float *probs, int size, int32_t top_k, float top_p, float *output,
                       uint64_t *scratch) {
    for (int token = 0; token < size; token++) output[token] = fabsf(probs[token]); /* -0 would rank first */
    const struct softmax row = {.size = size, .weights = output, .total = sum_from(0, output, size)};
    const float least = cutoff_weight(&row, top_k, top_p, scratch);
    const double scale = 1 / sum_from(least, output, size);
    for (int token = 0; token < size; token++)
        output[token] = output[token] >= least ? (float)(output[token] * scale) : 0;
}
