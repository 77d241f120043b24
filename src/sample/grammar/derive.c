/* Brzozowski's derivatives. */
#include "sample/grammar/terms.h"

static bool may_start_with(const struct terms *terms, const struct term *term, uint32_t symbol) {
    if (symbol < SYMBOL_FIRST_RULE) return byte_set_has(terms_byte_set(terms, term->firsts), symbol);
    const uint32_t *rules = pool_list(&terms->rule_sets, term->calls);
    uint32_t rule = symbol - SYMBOL_FIRST_RULE, low = 0, high = pool_length(&terms->rule_sets, term->calls);
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (rules[middle] == rule) return true;
        if (rules[middle] < rule)
            low = middle + 1;
        else
            high = middle;
    }
    return false;
}

/* A sequence, turned so that its head is small: the next derivative then leaves the rest as it is, however
 * deep in the grammar the text is. A count stays with what precedes it, where a choice looks for it. */
static uint32_t followed_by(struct terms *terms, uint32_t head, uint32_t tail) {
    while (tail != TERM_EMPTY && term_at(terms, head)->kind == KIND_SEQUENCE) {
        const uint32_t *parts = term_at(terms, head)->arguments;
        if (term_is_counted(terms, parts[1])) break;
        head = parts[0];
        tail = term_sequence(terms, parts[1], tail);
    }
    return term_sequence(terms, head, tail);
}

static uint32_t derive_multiple(struct terms *terms, const struct term *term, uint32_t byte) {
    uint32_t modulus = term->arguments[0], remainder = term->arguments[1], places = term->arguments[2];
    if (byte == '.') return term_multiple(terms, KIND_FRACTION, modulus, remainder, places);
    if (term->kind == KIND_FRACTION && places == 0)
        return byte == '0' ? term_multiple(terms, KIND_FRACTION, modulus, remainder, 0) : TERM_NOTHING;
    remainder = (uint32_t)(((uint64_t)remainder * 10 + (byte - '0')) % modulus);
    return term_multiple(terms, term->kind, modulus, remainder, places - (term->kind == KIND_FRACTION));
}

static uint32_t derive_repeat(struct terms *terms, const struct term *term, uint32_t symbol) {
    uint32_t body = term->arguments[0], min = term->arguments[1], max = term->arguments[2];
    uint32_t head = term_derive(terms, body, symbol);
    uint32_t rest = term_repeat(terms, body, min - (min > 0), max - (max != TERM_UNBOUNDED));
    return term_is_counted(terms, rest) ? term_sequence(terms, head, rest) : followed_by(terms, head, rest);
}

static uint32_t derive_head(struct terms *terms, const struct term *sequence, uint32_t symbol) {
    uint32_t tail = sequence->arguments[1], head = term_derive(terms, sequence->arguments[0], symbol);
    return term_is_counted(terms, tail) ? term_sequence(terms, head, tail) : followed_by(terms, head, tail);
}

static void push_option(struct terms *terms, uint32_t option) {
    if (option != TERM_NOTHING) terms_push(terms, &option, 1);
}

static bool starts_with_nullable(const struct terms *terms, const struct term *term) {
    return term->kind == KIND_SEQUENCE && term_is_nullable(terms, term->arguments[0]);
}

/* For the kinds with more than one child in front. */
static uint32_t derive_branches(struct terms *terms, uint32_t term, uint32_t symbol) {
    size_t height = terms->height;
    const struct term *whole = term_at(terms, term);
    if (whole->kind == KIND_CHOICE) {
        for (uint32_t i = 0, count = term_child_count(terms, term); i < count && !terms_failed(terms); i++)
            push_option(terms, term_derive(terms, term_at(terms, term)->arguments[i], symbol));
    } else if (whole->kind == KIND_SEQUENCE) {
        for (; starts_with_nullable(terms, term_at(terms, term)) && !terms_failed(terms);
             term = term_at(terms, term)->arguments[1])
            push_option(terms, derive_head(terms, term_at(terms, term), symbol));
        push_option(terms, term_derive(terms, term, symbol));
        return term_factored_choice(terms, height); /* such as the keys of many optional properties */
    } else {
        uint32_t kind = whole->kind, b = whole->arguments[1],
                 a = term_derive(terms, whole->arguments[0], symbol);
        return term_combine(terms, kind, a, term_derive(terms, b, symbol));
    }
    return term_choice(terms, height);
}

uint32_t term_derive(struct terms *terms, uint32_t term, uint32_t symbol) {
    if (!terms_spend(terms, 1)) return TERM_NOTHING;
    const struct term *whole = term_at(terms, term);
    if (!may_start_with(terms, whole, symbol)) return TERM_NOTHING;
    switch (whole->kind) {
    case KIND_BYTES:
    case KIND_CALL: return TERM_EMPTY;
    case KIND_WHOLE:
    case KIND_FRACTION: return derive_multiple(terms, whole, symbol);
    case KIND_DISTINCT: return term_derive_distinct(terms, term, symbol);
    case KIND_REPEAT: return derive_repeat(terms, whole, symbol);
    case KIND_SEQUENCE:
        if (!starts_with_nullable(terms, whole)) return derive_head(terms, whole, symbol);
        break;
    default: break;
    }
    /* Terms share children, so without a memory the branches could take exponential time. */
    const struct byte_set *cuts = terms_byte_set(terms, whole->cuts);
    const bool is_byte = symbol < SYMBOL_FIRST_RULE;
    const uint32_t number = is_byte ? byte_set_rank(cuts, symbol) : symbol;
    uint32_t derivative = terms_recall_derivative(terms, term, number);
    if (derivative != POOL_NONE) return derivative;
    derivative = derive_branches(terms, term, is_byte ? byte_set_previous(cuts, symbol) : symbol);
    terms_remember_derivative(terms, term, number, derivative);
    return derivative;
}
