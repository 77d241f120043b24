/* Lists whose items all differ. No grammar can say that, so this term remembers: its derivatives gather the
 * text of the item at hand, and take it out of those that may follow. */
#include "sample/grammar/terms.h"

struct distinct term_read_distinct(const struct terms *terms, uint32_t term) {
    const uint32_t *words = term_at(terms, term)->arguments;
    return (struct distinct){words[0], words[1], words[2], words[3], words[4], words[5]};
}

uint32_t term_make_distinct(struct terms *terms, struct distinct list) {
    if (list.rest == TERM_NOTHING) return TERM_NOTHING;
    const uint32_t words[] = {KIND_DISTINCT,      list.rest, list.unused, list.separator,
                              list.reversed_text, list.min,  list.max};
    return term_make(terms, words, COUNT_OF(words));
}

static uint32_t start_item(struct terms *terms, uint32_t unused, uint32_t separator, uint32_t min,
                           uint32_t max) {
    if (max == 0) return TERM_NOTHING;
    return term_make_distinct(terms, (struct distinct){unused, unused, separator, TERM_EMPTY, min - (min > 0),
                                                       max - (max != TERM_UNBOUNDED)});
}

/* Breadth first. Every derivative in the queue leads to a text of its own, so the queue stays short. */
static bool has_texts(struct terms *terms, uint32_t term, uint32_t count) {
    size_t height = terms->height, next = height, found = 0;
    terms_push(terms, &term, term != TERM_NOTHING);
    while (next < terms->height && found + (terms->height - next) < count && !terms_failed(terms)) {
        term = terms->stack[next++];
        found += term_is_nullable(terms, term);
        const struct byte_set firsts = *terms_byte_set(terms, term_at(terms, term)->firsts);
        for (uint32_t byte = byte_set_next(&firsts, 0); byte < 256; byte = byte_set_next(&firsts, byte + 1)) {
            const uint32_t rest = term_derive(terms, term, byte);
            terms_push(terms, &rest, rest != TERM_NOTHING);
        }
    }
    found += terms->height - next;
    terms->height = height;
    return found >= count;
}

uint32_t term_distinct(struct terms *terms, uint32_t item, uint32_t separator, uint32_t min, uint32_t max) {
    return min <= max && has_texts(terms, item, min) ? start_item(terms, item, separator, min, max)
                                                     : TERM_NOTHING;
}

static uint32_t reverse(struct terms *terms, uint32_t text) {
    uint32_t reversed = TERM_EMPTY;
    for (; term_at(terms, text)->kind == KIND_SEQUENCE; text = term_at(terms, text)->arguments[1])
        reversed = term_sequence(terms, term_at(terms, text)->arguments[0], reversed);
    return term_sequence(terms, text, reversed);
}

/* One difference holds all that is removed, so a long list nests no deeper than a short one. */
static uint32_t without(struct terms *terms, uint32_t kept, uint32_t removed) {
    const struct term *whole = term_at(terms, kept);
    if (whole->kind == KIND_EXCEPT) {
        kept = whole->arguments[0];
        removed = term_either(terms, whole->arguments[1], removed);
    }
    return term_combine(terms, KIND_EXCEPT, kept, removed);
}

static uint32_t after_item(struct terms *terms, struct distinct list) {
    const uint32_t unused = without(terms, list.unused, reverse(terms, list.reversed_text));
    const uint32_t next = start_item(terms, unused, list.separator, list.min, list.max);
    return term_repeat(terms, term_sequence(terms, list.separator, next), list.min > 0, 1);
}

uint32_t term_derive_distinct(struct terms *terms, uint32_t term, uint32_t byte) {
    struct distinct list = term_read_distinct(terms, term);
    struct byte_set set = {0};
    byte_set_add(&set, byte, byte);
    list.reversed_text = term_sequence(terms, term_bytes(terms, &set), list.reversed_text);
    list.rest = term_derive(terms, list.rest, byte);
    if (!term_is_nullable(terms, list.rest)) return term_make_distinct(terms, list);
    list.rest = term_combine(terms, KIND_EXCEPT, list.rest, TERM_EMPTY);
    const uint32_t longer = term_make_distinct(terms, list);
    return term_either(terms, longer, after_item(terms, list));
}
