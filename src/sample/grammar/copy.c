/* Moves one state to a new automaton, which is how a matcher forgets the rest. Terms and rows refer only to
 * lower numbers, so one pass down finds what is needed and one pass up copies it. */
#include <stdlib.h>

#include "sample/grammar/automaton.h"

/* The arrays are by old number. They hold first whether a thing is needed, and then its new number. */
struct copier {
    struct automaton *to;
    const struct automaton *from;
    uint32_t *terms, *rows;
};

static size_t callers_of(const struct automaton *automaton, uint32_t row, const struct caller **callers) {
    *callers = (const struct caller *)pool_list(&automaton->rows, row);
    return pool_length(&automaton->rows, row) / CALLER_WORDS;
}

static void mark_item(struct copier *copier, struct item item) {
    copier->terms[item.term] = true;
    if (item.row != ROW_SELF) copier->rows[item.row] = true;
}

static void push_copy(struct copier *copier, struct item item) {
    uint32_t words[] = {item.row == ROW_SELF ? ROW_SELF : copier->rows[item.row], item.rule,
                        copier->terms[item.term]};
    terms_push(&copier->to->terms, words, ITEM_WORDS);
}

static void mark_rows(struct copier *copier) {
    const struct caller *callers;
    for (uint32_t row = copier->from->rows.end; row-- > 0;)
        for (size_t i = copier->rows[row] ? callers_of(copier->from, row, &callers) : 0; i-- > 0;)
            mark_item(copier, callers[i].after);
}

static void copy_terms(struct copier *copier) {
    const struct terms *from = &copier->from->terms;
    for (uint32_t term = from->pool.end; term-- > from->pool.first;)
        for (uint32_t i = copier->terms[term] ? term_child_count(from, term) : 0; i-- > 0;)
            copier->terms[term_at(from, term)->arguments[i]] = true;
    for (uint32_t term = 0; term < from->pool.end; term++) {
        if (term < from->pool.first)
            copier->terms[term] = term;
        else if (copier->terms[term])
            copier->terms[term] = term_copy(&copier->to->terms, from, term, copier->terms);
    }
}

static void copy_rows(struct copier *copier) {
    struct terms *terms = &copier->to->terms;
    const struct caller *callers;
    for (uint32_t row = 0; row < copier->from->rows.end; row++) {
        size_t height = terms->height;
        for (size_t i = copier->rows[row] ? callers_of(copier->from, row, &callers) : 0; i-- > 0;) {
            terms_push(terms, &callers[i].callee, 1);
            push_copy(copier, callers[i].after);
        }
        copier->rows[row] = automaton_make_row(copier->to, height);
    }
}

static grammar_state copy_state(struct copier *copier, grammar_state state) {
    const struct item *items;
    size_t count = automaton_items(copier->from, state, &items);
    for (size_t i = 0; i < count; i++) mark_item(copier, items[i]);
    mark_rows(copier);
    copy_terms(copier);
    copy_rows(copier);
    size_t height = copier->to->terms.height;
    terms_push(&copier->to->terms, (uint32_t[]){0}, 1);
    for (size_t i = 0; i < count; i++) push_copy(copier, items[i]);
    return automaton_make_state(copier->to, height, automaton_accepts(copier->from, state));
}

grammar_state automaton_copy(struct automaton *automaton, const struct automaton *from, grammar_state state) {
    struct copier copier = {automaton, from, calloc(from->terms.pool.end, sizeof(uint32_t)),
                            calloc(from->rows.end, sizeof(uint32_t))};
    state = copier.terms && copier.rows ? copy_state(&copier, state) : terms_fail_memory(&automaton->terms);
    free(copier.terms);
    free(copier.rows);
    return state;
}
