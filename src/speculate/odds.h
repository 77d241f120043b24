/* How likely a guess is to be accepted, learned from how recent ones fared. A drafter's own confidence is
 * only a starting point: it knows nothing of the temperature, or of how well it suits the text at hand. */
#pragma once

#include "speculate/tree.h"

enum { CONFIDENCE_BINS = 10 };

/* Recent counts, which fade. */
struct tally {
    float hits, total;
};

/* {0} knows nothing yet. */
struct odds {
    struct tally by_confidence[CONFIDENCE_BINS];
    struct tally first_guesses;
};

struct sequence_odds {
    struct tally against_expected; /* its total is the hits that the bins expected */
    struct tally first_guesses;
    struct tally forced; /* tokens of text that its grammar left no choice about */
};

/* That a node is accepted once its parent is. */
float odds_of_guess(const struct odds *odds, const struct sequence_odds *own, float confidence);

/* The same for a first child that has not been drafted yet. */
float odds_of_next(const struct odds *odds, const struct sequence_odds *own);

/* Learns from the tokens that really followed the root. They judge the nodes that were not verified too. */
void odds_learn(struct odds *odds, struct sequence_odds *own, const struct draft_tree *tree,
                const int32_t *tokens, int token_count);

/* That the model spells a token of forced text as the tokenizer does. It learns from each round. */
float odds_of_forced(const struct sequence_odds *own);
void odds_learn_forced(struct sequence_odds *own, int hits, bool missed);

/* For each step. What is not confirmed fades, so that a draft that was given up gets another chance. */
void odds_age(struct odds *odds);
void odds_age_sequence(struct sequence_odds *own);
