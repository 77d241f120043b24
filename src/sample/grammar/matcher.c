#include "sample/grammar/matcher.h"

#include <stdlib.h>
#include <string.h>

#include "sample/grammar/mask.h"

/* The whole batch waits for a mask, so the limit on work is for a burst, and each step earns back this much.
 */
enum { WORK_PER_STEP = 500000 };

enum {
    ROOM = 2 << 20, /* an automaton may grow by this much before it is worth copying */
    YOUNG_ROOM = 32 << 20,
    YOUNG_STEPS = 32,
    COSTLY_NODES = 1500, /* a mask that visited as many is worth keeping */
};

bool matcher_check(const struct grammar_matcher *matcher, ud_error *error) {
    const struct terms *terms = &matcher->automaton.terms;
    if (terms_failed(terms)) *error = terms->error;
    return !terms_failed(terms);
}

struct grammar_matcher *grammar_matcher_new(struct grammar *grammar, struct grammar_matcher_options options,
                                            grammar_state *start, ud_error *error) {
    const struct grammar_vocabulary *vocabulary = grammar->vocabulary;
    struct grammar_matcher *matcher = allocate_zeroed(1, sizeof *matcher, "the grammar's matcher", error);
    if (!matcher) return NULL;
    matcher->grammar = grammar_retain(grammar);
    automaton_init(&matcher->automaton, grammar);
    matcher->path = calloc(vocabulary->longest + 1, sizeof *matcher->path);
    matcher->end_tokens = calloc(options.end_token_count + 1, sizeof *matcher->end_tokens);
    if (!matcher->path || !matcher->end_tokens) terms_fail_memory(&matcher->automaton.terms);
    for (size_t i = 0; matcher->end_tokens && i < options.end_token_count; i++)
        if (options.end_tokens[i] >= 0 && options.end_tokens[i] < vocabulary->size)
            matcher->end_tokens[matcher->end_token_count++] = options.end_tokens[i];

    matcher->start = automaton_start(&matcher->automaton, grammar->root);
    *start = options.starts_text && vocabulary->opening_differs ? STATE_OPENING : matcher->start;
    if (matcher_check(matcher, error)) return matcher;
    grammar_matcher_free(matcher);
    return NULL;
}

void grammar_matcher_free(struct grammar_matcher *matcher) {
    if (!matcher) return;
    for (size_t i = 0; i < KEPT_MASK_COUNT; i++) free(matcher->masks[i].words);
    automaton_free(&matcher->automaton);
    grammar_release(matcher->grammar);
    free(matcher->end_tokens);
    free(matcher->path);
    free(matcher);
}

/* ---- One token ---- */

bool grammar_may_end(const struct grammar_matcher *matcher, grammar_state state) {
    return state == GRAMMAR_ENDED || automaton_accepts(&matcher->automaton, matcher_place(matcher, state));
}

bool grammar_must_end(struct grammar_matcher *matcher, grammar_state state) {
    if (!grammar_may_end(matcher, state)) return false;
    struct automaton *automaton = &matcher->automaton;
    state = matcher_place(matcher, state);
    for (uint32_t byte = 0; byte < 256; byte = automaton_run_end(automaton, state, byte))
        if (automaton_step(automaton, state, (uint8_t)byte) != GRAMMAR_REJECTED) return false;
    return !terms_failed(&automaton->terms); /* which the next call reports */
}

static grammar_state take_text(struct grammar_matcher *matcher, grammar_state state, int32_t token) {
    const struct grammar_vocabulary *vocabulary = matcher->grammar->vocabulary;
    ud_text bytes = vocabulary_bytes(vocabulary, token);
    if (state == STATE_OPENING ? !vocabulary_opening(vocabulary, token, &bytes) : bytes.length == 0)
        return GRAMMAR_REJECTED;
    state = matcher_place(matcher, state);
    for (size_t i = 0; i < bytes.length && state != GRAMMAR_REJECTED; i++)
        state = automaton_step(&matcher->automaton, state, (uint8_t)bytes.data[i]);
    return state;
}

static bool may_end_with(struct grammar_matcher *matcher, grammar_state state, int32_t token) {
    return grammar_may_end(matcher, state) ||
           (tokenizer_is_special(matcher->grammar->vocabulary->tokenizer, token) &&
            grammar_may_end(matcher, take_text(matcher, state, token)));
}

static bool is_end_token(const struct grammar_matcher *matcher, int32_t token) {
    for (size_t i = 0; i < matcher->end_token_count; i++)
        if (matcher->end_tokens[i] == token) return true;
    return false;
}

bool grammar_advance(struct grammar_matcher *matcher, grammar_state state, int32_t token, grammar_state *next,
                     ud_error *error) {
    if (token < 0 || token >= matcher->grammar->vocabulary->size)
        *next = GRAMMAR_REJECTED;
    else if (!is_end_token(matcher, token))
        *next = take_text(matcher, state, token);
    else
        *next = may_end_with(matcher, state, token) ? GRAMMAR_ENDED : GRAMMAR_REJECTED;
    return matcher_check(matcher, error);
}

/* ---- Masks ---- */

/* The state's, or else the one to replace. */
static struct kept_mask *find_mask(struct grammar_matcher *matcher, grammar_state state) {
    struct kept_mask *oldest = matcher->masks;
    for (struct kept_mask *kept = matcher->masks; kept < matcher->masks + KEPT_MASK_COUNT; kept++) {
        if (kept->last_use && kept->state == state) return kept;
        if (kept->last_use < oldest->last_use) oldest = kept;
    }
    return oldest;
}

static void fill_mask(struct grammar_matcher *matcher, grammar_state state, uint32_t *mask) {
    struct automaton *automaton = &matcher->automaton;
    size_t size = matcher->grammar->vocabulary->mask_words * sizeof *mask;
    struct kept_mask *kept = find_mask(matcher, state);
    if (kept->last_use && kept->state == state) {
        memcpy(mask, kept->words, size);
    } else {
        size_t work = automaton->terms.work;
        size_t cost = state == STATE_OPENING
                          ? mask_compute_opening(automaton, matcher->start, matcher->path, mask)
                          : mask_compute(automaton, state, matcher->path, mask);
        if (cost + (automaton->terms.work - work) < COSTLY_NODES) return;
        if (!kept->words && !(kept->words = malloc(size))) return;
        memcpy(kept->words, mask, size);
        kept->state = state;
    }
    kept->last_use = ++matcher->mask_count;
}

/* Only a token that goes on past an item's end can show that the item was forgotten. */
static void remove_repeats(struct grammar_matcher *matcher, grammar_state state, uint32_t *mask) {
    const struct token_list *tokens = &matcher->grammar->vocabulary->past_items;
    for (size_t i = 0; i < tokens->count; i++)
        if (take_text(matcher, state, tokens->ids[i]) == GRAMMAR_REJECTED) mask_remove(mask, tokens->ids[i]);
}

bool grammar_mask(struct grammar_matcher *matcher, grammar_state state, uint32_t *mask, ud_error *error) {
    struct automaton *automaton = &matcher->automaton;
    const struct grammar_vocabulary *vocabulary = matcher->grammar->vocabulary;
    const struct blurred near = automaton_blur(automaton, state, SHORT_LENGTH);
    fill_mask(matcher, near.state, mask);
    if (near.state != state) {
        const struct blurred far = automaton_blur(automaton, state, (uint32_t)vocabulary->longest);
        mask_redo_long(automaton, far.state, matcher->path, mask);
        if (near.admits_repeats || far.admits_repeats) remove_repeats(matcher, state, mask);
    }
    for (size_t i = 0; i < matcher->end_token_count; i++) {
        int32_t token = matcher->end_tokens[i];
        mask_remove(mask, token);
        if (may_end_with(matcher, state, token)) mask_add(mask, token);
    }
    return matcher_check(matcher, error);
}

/* ---- Memory ---- */

/* What a few steps built, the next few are likely to need, so a young automaton gets more room. */
static bool is_time_to_forget(const struct grammar_matcher *matcher) {
    size_t room = matcher->step_count < YOUNG_STEPS ? YOUNG_ROOM : ROOM;
    return matcher->automaton.terms.bytes > 2 * matcher->kept_bytes + room;
}

bool grammar_keep_only(struct grammar_matcher *matcher, grammar_state *state, ud_error *error) {
    struct automaton *old = &matcher->automaton;
    old->terms.work -= MIN(old->terms.work, (size_t)WORK_PER_STEP);
    matcher->step_count++;
    if (!is_time_to_forget(matcher) || *state < FIRST_STATE || terms_failed(&old->terms))
        return matcher_check(matcher, error);
    struct automaton fresh;
    automaton_init(&fresh, matcher->grammar);
    grammar_state copy = automaton_copy(&fresh, old, *state);
    if (terms_failed(&fresh.terms)) {
        old->terms.error = fresh.terms.error;
        automaton_free(&fresh);
        return matcher_check(matcher, error);
    }
    fresh.terms.work = old->terms.work;
    matcher->kept_bytes = fresh.terms.bytes;
    matcher->step_count = 0;
    automaton_free(old);
    *old = fresh;
    *state = copy;
    for (size_t i = 0; i < KEPT_MASK_COUNT; i++) matcher->masks[i].last_use = 0;
    return matcher_check(matcher, error);
}
