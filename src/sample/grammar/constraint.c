#include "sample/grammar/constraint.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "sample/grammar/masked_logits.h"
#include "sample/softmax.h"

struct constraint {
    struct grammar_matcher *matcher;
    grammar_state state;
    struct phrase reasoning_end;
    struct token_list forced;
    ud_error error;
};

struct constraint *constraint_new(struct grammar *grammar, struct grammar_matcher_options options,
                                  struct phrase reasoning_end, ud_error *error) {
    struct constraint *constraint = allocate_zeroed(1, sizeof *constraint, "the request", error);
    if (!constraint) return NULL;
    constraint->reasoning_end = reasoning_end;
    constraint->matcher = grammar_matcher_new(grammar, options, &constraint->state, error);
    if (constraint->matcher) return constraint;
    free(constraint);
    return NULL;
}

void constraint_free(struct constraint *constraint) {
    if (!constraint) return;
    grammar_matcher_free(constraint->matcher);
    free(constraint->forced.ids);
    free(constraint);
}

const ud_error *constraint_failure(const struct constraint *constraint) {
    return constraint->error.status == UD_OK ? NULL : &constraint->error;
}

bool constraint_holds(const struct constraint *constraint) {
    return phrase_is_found(&constraint->reasoning_end);
}

grammar_state constraint_state(const struct constraint *constraint) {
    return constraint->state;
}

grammar_state constraint_after(struct constraint *constraint, grammar_state state, int32_t token) {
    grammar_state next;
    const bool advanced = state != GRAMMAR_REJECTED && !constraint_failure(constraint) &&
                          grammar_advance(constraint->matcher, state, token, &next, &constraint->error);
    return advanced ? next : GRAMMAR_REJECTED;
}

const struct token_list *constraint_forced(struct constraint *constraint, grammar_state state,
                                           int max_count) {
    struct token_list *forced = &constraint->forced;
    forced->count = 0;
    if (max_count > 0 && !constraint_failure(constraint) &&
        !grammar_forced_tokens(constraint->matcher, state, max_count, forced, &constraint->error))
        forced->count = 0;
    return forced;
}

/* ---- Drawing ---- */

/* Reasoning must end with a token, since what ran on past its marker would escape the grammar. */
static bool extend_reasoning(struct phrase *marker, int32_t token) {
    struct phrase next = *marker;
    if (phrase_read(&next, token) > 0) return false;
    *marker = next;
    return true;
}

/* A token that is not allowed changes nothing. */
static bool take(struct constraint *constraint, int32_t token) {
    if (!constraint_holds(constraint)) return extend_reasoning(&constraint->reasoning_end, token);
    const grammar_state next = constraint_after(constraint, constraint->state, token);
    if (next == GRAMMAR_REJECTED) return false;
    constraint->state = next;
    return grammar_keep_only(constraint->matcher, &constraint->state, &constraint->error);
}

static bool mask_logits(struct constraint *constraint, const struct sampler *sampler, float *logits) {
    if (!constraint_holds(constraint)) {
        for (int32_t token = 0; token < sampler->vocab_size; token++) {
            struct phrase marker = constraint->reasoning_end;
            if (!extend_reasoning(&marker, token)) logits[token] = -INFINITY;
        }
        return true;
    }
    if (!grammar_mask(constraint->matcher, constraint->state, sampler->mask, &constraint->error))
        return false;
    logits_mask(sampler->mask, logits, sampler->vocab_size);
    return true;
}

static void ban_unless_all(const struct sampler *sampler, const struct sample_position *position,
                           float *logits) {
    const size_t bytes = sampler->vocab_size * sizeof *logits;
    for (enum ban ban = 0; ban < BAN_COUNT; ban++) {
        if (!sampler_has_ban(position, ban)) continue;
        memcpy(sampler->ranks, logits, bytes);
        sampler_ban(sampler, position, ban, logits);
        if (logits_max(logits, sampler->vocab_size) == -INFINITY) memcpy(logits, sampler->ranks, bytes);
    }
}

static bool note_no_token(struct constraint *constraint, const float *logits, int size) {
    if (logits_max(logits, size) == -INFINITY)
        error_set(&constraint->error, UD_ERR_INVALID,
                  "no token can continue it; note that stop_token_ids may only end it");
    return false;
}

/* Outside strings few tokens are allowed, so the sampler is spared most of the row. */
static bool draw_packed(struct constraint *constraint, const struct sampler *sampler,
                        const struct sample_position *position, float *logits, int32_t *token) {
    if (constraint_failure(constraint) ||
        !grammar_mask(constraint->matcher, constraint->state, sampler->mask, &constraint->error))
        return false;
    struct sampler packed = *sampler;
    packed.vocab_size = logits_mask_and_pack(sampler->mask, logits, sampler->vocab_size);
    int32_t index;
    if (!sampler_choose(&packed, position, logits, &index, NULL))
        return note_no_token(constraint, logits, packed.vocab_size);
    *token = token_of_packed(sampler->mask, sampler->vocab_size, index);
    return take(constraint, *token);
}

bool constraint_draw(struct constraint *constraint, const struct sampler *sampler,
                     const struct sample_position *position, float *logits, int32_t *token,
                     struct token_scores *scores) {
    const bool reasons = !constraint_holds(constraint);
    const bool needs_whole_row =
        scores || sampler_has_ban(position, BAN_ENDINGS) || sampler_has_ban(position, BAN_REPEATS);
    sampler_reweigh(sampler, position, logits);
    if (reasons) ban_unless_all(sampler, position, logits);

    /* The likeliest of all tokens, if it is allowed, is the likeliest of those allowed. Checking that one
     * token costs far less than a mask. */
    if ((reasons || (!needs_whole_row && sampler_is_greedy(position->request))) &&
        sampler_choose(sampler, position, logits, token, scores) && take(constraint, *token))
        return true;
    if (!reasons && !needs_whole_row) return draw_packed(constraint, sampler, position, logits, token);

    if (constraint_failure(constraint) || !mask_logits(constraint, sampler, logits)) return false;
    if (!reasons) ban_unless_all(sampler, position, logits);
    return sampler_choose(sampler, position, logits, token, scores)
               ? take(constraint, *token)
               : note_no_token(constraint, logits, sampler->vocab_size);
}
