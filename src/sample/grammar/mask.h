/* The tokens whose bytes an automaton can take from a state. */
#pragma once

#include "sample/grammar/automaton.h"

/* Both fill `mask` and return how many nodes of tries they visited. `path` has room for one state more than
 * the longest token has bytes. The second is for the first token of a text. */
size_t mask_compute(struct automaton *automaton, grammar_state state, grammar_state *path, uint32_t *mask);
size_t mask_compute_opening(struct automaton *automaton, grammar_state state, grammar_state *path,
                            uint32_t *mask);

/* Turns a mask that is right for the short tokens into the state's. */
void mask_redo_long(struct automaton *automaton, grammar_state state, grammar_state *path, uint32_t *mask);
