/* Decides how much to draft and how much to verify. A step ends by drafting for the next, so all that passes
 * between steps is a tree of tokens; the next step then verifies as much of it as pays. None of this can
 * change an answer.
 *
 * It is used by the runner's thread alone. */
#pragma once

#include "speculate/model_drafter.h"

struct speculator;

struct speculator_options {
    struct drafter_options drafter; /* with no model for n-grams, and no odds */
    struct ngram_options ngrams;
    bool fixed_tree;

    /* First guesses, until they are measured. */
    double free_rows;  /* that one pass over the target's weights pays for */
    double draft_cost; /* of a draft's pass, as a share of the target's */
};

struct speculator *speculator_new(const struct speculator_options *options, ud_error *error);
void speculator_free(struct speculator *speculator);

/* Forgets the text that n-grams have learned. */
void speculator_forget(struct speculator *speculator);

void speculator_copy_kv(struct speculator *speculator, int from_slot, int to_slot, int count);

/* Before the target runs: fills in `verified` for each round that decodes. */
void speculator_choose(struct speculator *speculator, struct round *rounds, int count);

/* After it: learns from the step, and drafts for the rounds that go on. */
bool speculator_draft(struct speculator *speculator, struct round *rounds, int count,
                      const struct batch *batch, ud_error *error);
