#include "speculate/odds.h"

#include "base/macros.h"

/* How many recent guesses count, and how many a prior is worth. */
static const float SHARED_MEMORY = 200, OWN_MEMORY = 16, SHARED_PRIOR = 8, OWN_PRIOR = 4;
static const float HOPEFUL_ODDS = 0.6f, BEST_ODDS = 0.98f;

static const float KEPT_EACH_STEP = 0.9985f;
/* Forced text is judged only when it is verified, so bad odds must fade quickly. */
static const float FORCED_ODDS = 0.95f, FORCED_KEPT_EACH_ROUND = 0.98f;

static void count(struct tally *tally, bool hit, float weight, float memory) {
    const float kept = 1 - weight / memory;
    *tally = (struct tally){tally->hits * kept + (float)hit, tally->total * kept + weight};
}

static float estimate(struct tally tally, float prior, float prior_weight) {
    return (tally.hits + prior * prior_weight) / (tally.total + prior_weight);
}

static int bin_of(float confidence) {
    return MIN((int)(confidence * CONFIDENCE_BINS), CONFIDENCE_BINS - 1);
}

/* A bin holds hits over summed confidence, so that guesses keep their order within it. */
static float shared_odds(const struct odds *odds, float confidence) {
    return MIN(confidence * estimate(odds->by_confidence[bin_of(confidence)], 1, SHARED_PRIOR), BEST_ODDS);
}

float odds_of_guess(const struct odds *odds, const struct sequence_odds *own, float confidence) {
    return MIN(shared_odds(odds, confidence) * estimate(own->against_expected, 1, OWN_PRIOR), BEST_ODDS);
}

float odds_of_next(const struct odds *odds, const struct sequence_odds *own) {
    return estimate(own->first_guesses, estimate(odds->first_guesses, HOPEFUL_ODDS, SHARED_PRIOR),
                    2 * OWN_PRIOR);
}

void odds_learn(struct odds *odds, struct sequence_odds *own, const struct draft_tree *tree,
                const int32_t *tokens, int token_count) {
    for (int node = 0, depth = 0; node >= 0 && depth < token_count;
         node = tree_child(tree, node, tokens[depth++])) {
        for (int child = node + 1, rank = 0; child < tree->count; child++) {
            const struct draft_node *guess = &tree->nodes[child];
            if (guess->parent != node) continue;
            const bool hit = guess->token == tokens[depth];
            count(&own->against_expected, hit, shared_odds(odds, guess->confidence), OWN_MEMORY);
            count(&odds->by_confidence[bin_of(guess->confidence)], hit, guess->confidence, SHARED_MEMORY);
            if (rank++ > 0) continue;
            count(&own->first_guesses, hit, 1, 2 * OWN_MEMORY);
            count(&odds->first_guesses, hit, 1, SHARED_MEMORY);
        }
    }
}

float odds_of_forced(const struct sequence_odds *own) {
    return estimate(own->forced, FORCED_ODDS, OWN_PRIOR);
}

void odds_learn_forced(struct sequence_odds *own, int hits, bool missed) {
    own->forced = (struct tally){own->forced.hits * FORCED_KEPT_EACH_ROUND + (float)hits,
                                 own->forced.total * FORCED_KEPT_EACH_ROUND + (float)(hits + missed)};
}

static void fade(struct tally *tally) {
    *tally = (struct tally){tally->hits * KEPT_EACH_STEP, tally->total * KEPT_EACH_STEP};
}

void odds_age(struct odds *odds) {
    fade(&odds->first_guesses);
}

void odds_age_sequence(struct sequence_odds *own) {
    fade(&own->first_guesses);
}
