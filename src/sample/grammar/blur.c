/* Each turn of a repetition takes a character at least, so for n characters all counts above n are alike. */
#include "sample/grammar/automaton.h"

/* Leaving a count as it is does no harm, so only the nearest terms are looked at. */
enum { MAX_TERMS_SEEN = 64 };

struct blur {
    struct terms *terms;
    uint32_t length;
    int terms_seen;
    bool admits_repeats;
};

static uint32_t blur_term(struct blur *blur, uint32_t term);

static uint32_t blur_repeat(struct blur *blur, const struct term *repeat) {
    uint32_t min = repeat->arguments[1], max = repeat->arguments[2];
    return term_repeat(blur->terms, repeat->arguments[0], MIN(min, blur->length + 1),
                       max > blur->length ? TERM_UNBOUNDED : max);
}

static uint32_t blur_distinct(struct blur *blur, struct distinct list) {
    struct terms *terms = blur->terms;
    blur->admits_repeats = true;
    uint32_t later =
        term_repeat(terms, term_sequence(terms, list.separator, list.unused), list.min, list.max);
    return blur_term(blur, term_sequence(terms, list.rest, later));
}

static uint32_t blur_children(struct blur *blur, uint32_t term) {
    struct terms *terms = blur->terms;
    size_t height = terms->height;
    uint32_t count = term_child_count(terms, term);
    if (count > MAX_TERMS_SEEN) return term;
    bool has_changed = false;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t child = term_at(terms, term)->arguments[i], blurred = blur_term(blur, child);
        has_changed |= blurred != child;
        terms_push(terms, &blurred, 1);
    }
    if (has_changed)
        return term_at(terms, term)->kind == KIND_CHOICE ? term_choice(terms, height)
                                                         : term_join(terms, height);
    terms->height = height;
    return term;
}

/* Inside an intersection, a far count can decide whether a near byte leads anywhere. */
static uint32_t blur_term(struct blur *blur, uint32_t term) {
    bool is_compiled = term < blur->terms->pool.first; /* and so it is not running down */
    const struct term *whole = term_at(blur->terms, term);
    if (whole->kind == KIND_REPEAT) return blur_repeat(blur, whole);
    if (is_compiled || ++blur->terms_seen > MAX_TERMS_SEEN) return term;
    if (whole->kind == KIND_DISTINCT) return blur_distinct(blur, term_read_distinct(blur->terms, term));
    return whole->kind == KIND_SEQUENCE || whole->kind == KIND_CHOICE ? blur_children(blur, term) : term;
}

struct blurred automaton_blur(struct automaton *automaton, grammar_state state, uint32_t length) {
    struct terms *terms = &automaton->terms;
    const struct item *items;
    size_t count = automaton_items(automaton, state, &items), height = terms->height;
    if (count == 0) return (struct blurred){state, false};
    struct blur blur = {.terms = terms, .length = length};
    terms_push(terms, (uint32_t[]){0}, 1);
    for (size_t i = 0; i < count; i++)
        terms_push(terms, (uint32_t[]){items[i].row, items[i].rule, blur_term(&blur, items[i].term)},
                   ITEM_WORDS);
    state = automaton_make_state(automaton, height, automaton_accepts(automaton, state));
    return (struct blurred){state, blur.admits_repeats};
}
