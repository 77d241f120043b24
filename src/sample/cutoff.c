#include "sample/cutoff.h"

#include <math.h>
#include <stdbool.h>

#include "base/macros.h"

/* A bucket is a weight's exponent and top three bits; weights are at most 1. */
enum { BUCKET_SHIFT = 20, BUCKETS = (0x3F800000 >> BUCKET_SHIFT) + 1 };

/* What the filters still allow, counting down from the likeliest token. */
struct allowance {
    int64_t tokens;
    double mass;
};

static int bucket_of(uint64_t rank) {
    return (int)MIN(rank >> (32 + BUCKET_SHIFT), (uint64_t)BUCKETS - 1);
}

static void sift_down(uint64_t *heap, int count, int at) {
    for (int child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1] > heap[child];
        if (heap[at] > heap[child]) return;
        uint64_t parent = heap[at];
        heap[at] = heap[child];
        heap[child] = parent;
    }
}

/* Takes ranks from the highest down while the allowance lasts, and returns the last one taken. */
static uint64_t last_allowed(uint64_t *ranks, int count, struct allowance left) {
    for (int at = count / 2 - 1; at >= 0; at--) sift_down(ranks, count, at);
    for (;;) {
        uint64_t rank = ranks[0];
        left = (struct allowance){left.tokens - 1, left.mass - rank_weight(rank)};
        if (--count == 0 || left.tokens == 0 || left.mass < 0) return rank;
        ranks[0] = ranks[count];
        sift_down(ranks, count, 0);
    }
}

/* A weight that at least top_k tokens reach, or 0: the least of the largest in top_k parts of the row. */
static float top_k_bound(const struct softmax *softmax, int32_t top_k) {
    enum { SHORTEST_PART = 256 };
    const int32_t part = top_k > 0 ? softmax->size / top_k : 0;
    float bound = part >= SHORTEST_PART ? 1 : 0;
    for (int32_t i = 0; bound > 0 && i < top_k; i++) {
        const float largest = logits_max(softmax->weights + i * part, part);
        bound = largest >= 0 ? MIN(bound, largest) : 0;
    }
    return bound;
}

uint64_t cutoff_rank(const struct softmax *softmax, int32_t top_k, float top_p, float min_p,
                     uint64_t *scratch) {
    /* All the tokens under the second term together weigh less than top-p drops. */
    float least = (float)MAX(min_p, (1.0 - top_p) * softmax->total / softmax->size / 2);
    uint64_t lowest = (uint64_t)f32_to_bits(least) << 32;
    if (top_p >= 1 && (top_k < 0 || top_k >= softmax->size)) return lowest;

    int count = 0;
    const float *weights = softmax->weights, bound = MAX(least, top_k_bound(softmax, top_k));
    for (int32_t token = 0; (token = next_at_least(weights, token, softmax->size, bound)) < softmax->size;
         token++)
        scratch[count++] = token_rank(weights[token], token);
    struct allowance buckets[BUCKETS] = {{0}};
    for (int i = 0; i < count; i++) {
        buckets[bucket_of(scratch[i])].tokens++;
        buckets[bucket_of(scratch[i])].mass += rank_weight(scratch[i]);
    }

    struct allowance left = {top_k < 0 ? INT64_MAX : top_k, (top_p >= 1 ? 2 : top_p) * softmax->total};
    int last = BUCKETS - 1;
    for (; last >= 0 && buckets[last].tokens < left.tokens && buckets[last].mass <= left.mass; last--)
        left = (struct allowance){left.tokens - buckets[last].tokens, left.mass - buckets[last].mass};
    if (last < 0) return lowest;

    int candidates = 0;
    for (int i = 0; i < count; i++)
        if (bucket_of(scratch[i]) == last) scratch[candidates++] = scratch[i];
    return last_allowed(scratch, candidates, left);
}

float cutoff_weight(const struct softmax *softmax, int32_t top_k, float top_p, uint64_t *scratch) {
    struct softmax lighter = *softmax;
    lighter.total = nextafter(softmax->total, 0); /* turns "at most top_p" into "less than" */
    return rank_weight(cutoff_rank(&lighter, top_k, top_p, 0, scratch));
}
