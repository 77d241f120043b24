/* A deterministic automaton over bytes for a context-free grammar, built as far as it is used.
 *
 * A state is a set of Earley items. An item is what is left of a rule's body, as a term, and the place where
 * the rule was called. That place is not a position in the text, but a row: the list of items that made a
 * call there. Rows and states are stored once each, so texts that leave the parser in the same situation
 * reach the same state, and share its transitions and its mask. */
#pragma once

#include "sample/grammar/compile.h"

/* In `table` a state is these words, and then its transitions: first the one for all bytes that cannot come,
 * then one for each run of bytes that go the same way. */
enum { STATE_LAYOUT, STATE_ITEMS, STATE_ACCEPTS, STATE_TRANSITIONS };

/* The table starts with zeros, so that the numbers 0 to 4 are dead ends. The matcher gives them meanings. */
enum { FIRST_STATE = 8 };

#define TRANSITION_UNKNOWN UINT32_MAX

/* The row of the items that nothing called, and in a row that is being made, its own number. */
#define ROW_ROOT 0
#define ROW_SELF UINT32_MAX

struct item {
    uint32_t row, rule, term;
};

struct caller {
    uint32_t callee;   /* the rule that it waits for */
    struct item after; /* what it is then */
};

enum { ITEM_WORDS = 3, CALLER_WORDS = 4 };

/* The notes of a pair of firsts and cuts. */
struct layout {
    uint8_t transitions[256]; /* by byte */
    uint32_t count, firsts, cuts;
};

struct automaton {
    const struct grammar *grammar;
    struct terms terms;
    struct pool rows;   /* callers, in order */
    struct pool states; /* whether it accepts, and its items in order; the note is its number */
    struct pool layouts;
    uint32_t *table;
    size_t table_length, table_capacity;

    struct pool agenda; /* the items of the state that is being made */
};

/* Failures stick in `terms`, and give GRAMMAR_REJECTED. Free the automaton whether or not this fails. */
void automaton_init(struct automaton *automaton, const struct grammar *grammar);
void automaton_free(struct automaton *automaton);

/* The state before any text, were this term the whole grammar. */
grammar_state automaton_start(struct automaton *automaton, uint32_t term);

grammar_state automaton_explore(struct automaton *automaton, grammar_state state, uint8_t byte);

/* A state's word for its layout is the offset of those notes. */
static inline const struct layout *automaton_layout(const struct automaton *automaton, grammar_state state) {
    return (const struct layout *)(automaton->layouts.words + automaton->table[state + STATE_LAYOUT]);
}

static inline size_t automaton_transition(const struct automaton *automaton, grammar_state state,
                                          uint8_t byte) {
    return (size_t)state + STATE_TRANSITIONS + automaton_layout(automaton, state)->transitions[byte];
}

static inline grammar_state automaton_step(struct automaton *automaton, grammar_state state, uint8_t byte) {
    grammar_state next = automaton->table[automaton_transition(automaton, state, byte)];
    return __builtin_expect(next != TRANSITION_UNKNOWN, 1) ? next : automaton_explore(automaton, state, byte);
}

static inline bool automaton_accepts(const struct automaton *automaton, grammar_state state) {
    return automaton->table[state + STATE_ACCEPTS];
}

/* The end of the run of bytes, from this one on, that go the same way. */
static inline uint32_t automaton_run_end(const struct automaton *automaton, grammar_state state,
                                         uint32_t byte) {
    return byte_set_next(terms_byte_set(&automaton->terms, automaton_layout(automaton, state)->cuts),
                         byte + 1);
}

/* Those that can take a byte. They move when a state is made. */
size_t automaton_items(const struct automaton *automaton, grammar_state state, const struct item **items);

struct blurred {
    grammar_state state;
    bool admits_repeats; /* it has also forgotten the item at hand of a distinct list, which could now come
                            again */
};

/* A state that admits the same texts of up to `length` characters, but has forgotten higher counts. It stays
 * the same while a long count runs down, so its mask can be used again. */
struct blurred automaton_blur(struct automaton *automaton, grammar_state state, uint32_t length);

/* Makes a state of `from` again in a new automaton, with only what it needs. */
grammar_state automaton_copy(struct automaton *automaton, const struct automaton *from, grammar_state state);

/* Both take their records off the stack of terms: callers, and items after a word that is left for them. */
uint32_t automaton_make_row(struct automaton *automaton, size_t height);
grammar_state automaton_make_state(struct automaton *automaton, size_t height, bool accepts);
