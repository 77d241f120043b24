/* What a grammar knows of a round's guesses: that some cannot be right, and that some text must come next.
 * All of these leave a round alone unless it decodes under a constraint. */
#pragma once

#include "speculate/round.h"

/* Drops the drafter's guesses that the grammar forbids, before any are chosen. */
void guidance_prune(struct round *round);

/* Adds the forced text that follows the likeliest path of `verified`. A chain stays a chain. */
void guidance_extend(struct round *round, struct tree_limits limits);

/* Once the round is over: notes whether the model spelled that text as the tokenizer does. */
void guidance_learn(struct round *round);
