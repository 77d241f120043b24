/* Holds one sample to a grammar: it masks each draw, and follows the tokens that are drawn. A sample that
 * begins with reasoning is free until its marker has ended. One thread at a time may use it. */
#pragma once

#include "sample/grammar/grammar.h"
#include "sample/sampler.h"
#include "text/phrase.h"

struct constraint;

/* The marker's text must outlive the constraint. */
struct constraint *constraint_new(struct grammar *grammar, struct grammar_matcher_options options,
                                  struct phrase reasoning_end, ud_error *error);
void constraint_free(struct constraint *constraint);

/* As sampler_draw. Where min_new_tokens or the no-repeat rule would leave no token, it gives way. */
bool constraint_draw(struct constraint *constraint, const struct sampler *sampler,
                     const struct sample_position *position, float *logits, int32_t *token,
                     struct token_scores *scores);

/* Why the grammar could not be followed, or NULL. Every draw fails from then on. */
const ud_error *constraint_failure(const struct constraint *constraint);

/* ---- Looking ahead, for drafts. States last until the next draw. ---- */

/* False while the sample is reasoning. */
bool constraint_holds(const struct constraint *constraint);

grammar_state constraint_state(const struct constraint *constraint);
grammar_state constraint_after(struct constraint *constraint, grammar_state state, int32_t token);

/* The usual spelling of the text that must come next. It lasts until the next call. */
const struct token_list *constraint_forced(struct constraint *constraint, grammar_state state, int max_count);
