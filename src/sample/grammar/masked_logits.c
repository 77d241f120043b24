#include "sample/grammar/masked_logits.h"

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "base/macros.h"
#include "sample/softmax.h"

/* A packed row then has the same total as a whole one, bit for bit. */
enum { BLOCK = SOFTMAX_BLOCK };

/* With a table in place of shifts, this compiles to any processor's baseline vector instructions. */
void logits_mask(const uint32_t *mask, float *logits, int size) {
    uint32_t bits[32];
    for (int bit = 0; bit < 32; bit++) bits[bit] = 1u << bit;
    int first = 0;
    for (; first + 32 <= size; first += 32) {
        const uint32_t word = mask[first / 32];
        if (word == UINT32_MAX) continue;
        for (int bit = 0; bit < 32; bit++) {
            const float logit = logits[first + bit];
            logits[first + bit] = word & bits[bit] ? logit : -INFINITY;
        }
    }
    for (int token = first; token < size; token++)
        if (!(mask[token / 32] & bits[token % 32])) logits[token] = -INFINITY;
}

static bool block_allows_any(const uint32_t *mask, int size, int first) {
    uint32_t any = 0;
    for (int token = first; token < MIN(first + BLOCK, size); token += 32) any |= mask[token / 32];
    return any != 0;
}

int logits_mask_and_pack(const uint32_t *mask, float *logits, int size) {
    int kept = 0;
    for (int first = 0; first < size; first += BLOCK) {
        if (!block_allows_any(mask, size, first)) continue;
        const int count = MIN(size - first, BLOCK);
        if (kept < first) memcpy(logits + kept, logits + first, count * sizeof *logits);
        logits_mask(mask + first / 32, logits + kept, count);
        kept += count;
    }
    return kept;
}

int32_t token_of_packed(const uint32_t *mask, int size, int index) {
    int32_t token = index;
    for (int first = 0; first <= token; first += BLOCK)
        if (!block_allows_any(mask, size, first)) token += BLOCK;
    return token;
}
