#pragma once

#include "sample/grammar/automaton.h"

/* Before the first token of a text, where the tokenizer makes that differ from the state `start`. */
enum { STATE_OPENING = GRAMMAR_ENDED + 1 };

enum { KEPT_MASK_COUNT = 16 };

struct kept_mask {
    grammar_state state;
    uint64_t last_use;
    uint32_t *words; /* before end tokens are seen to */
};

struct grammar_matcher {
    struct grammar *grammar;
    struct automaton automaton;
    size_t kept_bytes, step_count; /* its size when it was last copied, and the steps since */
    grammar_state start;

    int32_t *end_tokens;
    size_t end_token_count;

    grammar_state *path; /* for walks */
    struct kept_mask masks[KEPT_MASK_COUNT];
    uint64_t mask_count; /* so far */
};

/* The automaton's state for one of the matcher's. */
static inline grammar_state matcher_place(const struct grammar_matcher *matcher, grammar_state state) {
    return state == STATE_OPENING ? matcher->start : state;
}

/* False, with the error, once anything has failed. */
bool matcher_check(const struct grammar_matcher *matcher, ud_error *error);
