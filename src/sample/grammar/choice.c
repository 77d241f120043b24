/* Choices, in a normal form that keeps a term's derivatives few and small. */
#include <string.h>

#include "sample/grammar/terms.h"

/* An option that is `head body{min,max} tail`. In this order, those that can be merged sort together. */
struct counted {
    uint32_t head, body, tail, min, max;
};

enum { COUNTED_WORDS = sizeof(struct counted) / sizeof(uint32_t) };

/* A repetition, or a sequence that ends in one. */
static bool read_ending(const struct terms *terms, uint32_t term, struct counted *counted) {
    const struct term *whole = term_at(terms, term);
    bool has_head = whole->kind == KIND_SEQUENCE;
    uint32_t last = has_head ? whole->arguments[1] : term;
    if (!term_is_counted(terms, last)) return false;
    const uint32_t *repeat = term_at(terms, last)->arguments;
    *counted = (struct counted){has_head ? whole->arguments[0] : TERM_EMPTY, repeat[0], TERM_EMPTY, repeat[1],
                                repeat[2]};
    return true;
}

static bool read_counted(const struct terms *terms, uint32_t term, struct counted *counted) {
    if (read_ending(terms, term, counted)) return true;
    const struct term *whole = term_at(terms, term);
    if (whole->kind != KIND_SEQUENCE || !read_ending(terms, whole->arguments[0], counted)) return false;
    counted->tail = whole->arguments[1];
    return true;
}

static struct counted counted_at(const struct terms *terms, size_t at) {
    struct counted counted;
    memcpy(&counted, terms->stack + at, sizeof counted);
    return counted;
}

static bool absorb(struct counted *merged, struct counted next) {
    if (next.head != merged->head || next.body != merged->body || next.tail != merged->tail ||
        next.min > (uint64_t)merged->max + 1)
        return false;
    merged->max = MAX(merged->max, next.max);
    return true;
}

/* Joins the options that differ only in their counts. Without this, (\w+ ?){1,1000} would gain an option
 * with every letter, one for each number of words that the text could be. */
static void merge_counts(struct terms *terms, size_t height) {
    size_t end = terms->height, kept = height, count = 0;
    struct counted counted;
    for (size_t i = height; i < end; i++) count += read_counted(terms, terms->stack[i], &counted);
    if (count < 2) return;

    for (size_t i = height; i < end; i++) {
        if (read_counted(terms, terms->stack[i], &counted))
            terms_push(terms, &counted.head, COUNTED_WORDS);
        else
            terms->stack[kept++] = terms->stack[i];
    }
    count = sort_records(terms->stack + end, (terms->height - end) / COUNTED_WORDS, COUNTED_WORDS);
    for (size_t at = end, last = end + count * COUNTED_WORDS; at < last;) {
        counted = counted_at(terms, at);
        while (at < last && absorb(&counted, counted_at(terms, at))) at += COUNTED_WORDS;
        uint32_t repeat = term_repeat(terms, counted.body, counted.min, counted.max);
        uint32_t option = term_sequence(terms, term_sequence(terms, counted.head, repeat), counted.tail);
        terms->stack[kept++] = option;
    }
    terms->height = kept;
}

/* Replaces each choice among the options by its own, and drops those that match nothing. */
static void flatten(struct terms *terms, size_t height) {
    size_t kept = height;
    for (size_t i = height; i < terms->height && terms_spend(terms, 1); i++) {
        uint32_t option = terms->stack[i];
        const struct term *term = term_at(terms, option);
        if (term->kind == KIND_CHOICE) {
            terms_spend(terms, term_child_count(terms, option));
            terms_push(terms, term->arguments, term_child_count(terms, option));
        } else if (option != TERM_NOTHING) {
            terms->stack[kept++] = option;
        }
    }
    terms->height = kept;
}

static uint32_t make_choice(struct terms *terms, size_t height) {
    if (terms->height - height > 1) {
        flatten(terms, height);
        merge_counts(terms, height);
    }
    if (terms->height == height || terms_failed(terms)) return TERM_NOTHING;
    size_t count = sort_records(terms->stack + height, terms->height - height, 1);
    if (count == 1) return terms->stack[height];
    for (size_t i = 0; i < count && terms->stack[height + i] <= TERM_EVERYTHING; i++)
        if (terms->stack[height + i] == TERM_EVERYTHING) return TERM_EVERYTHING;

    terms_push(terms, (uint32_t[]){0}, 1); /* room for the kind */
    if (terms_failed(terms)) return TERM_NOTHING;
    uint32_t *list = terms->stack + height;
    memmove(list + 1, list, count * sizeof *list);
    list[0] = KIND_CHOICE;
    return term_make(terms, list, count + 1);
}

uint32_t term_choice(struct terms *terms, size_t height) {
    uint32_t choice = make_choice(terms, height);
    terms->height = height;
    return choice;
}

uint32_t term_either(struct terms *terms, uint32_t a, uint32_t b) {
    if (a == TERM_NOTHING || b == TERM_NOTHING) return a == TERM_NOTHING ? b : a;
    size_t height = terms->height;
    terms_push(terms, (uint32_t[]){a, b}, 2);
    return term_choice(terms, height);
}

/* ---- Factoring ---- */

enum { MIN_FACTORED_OPTIONS = 16, MAX_FACTORED_LENGTH = 128 };

/* The words of a split option. */
enum { SPLIT_HEAD, SPLIT_TAIL, SPLIT_WHOLE, SPLIT_WORDS };

static void push_split(struct terms *terms, uint32_t option) {
    uint32_t head = option, tail = TERM_EMPTY;
    while (term_at(terms, head)->kind == KIND_SEQUENCE) {
        const uint32_t *parts = term_at(terms, head)->arguments;
        head = parts[0];
        tail = term_sequence(terms, parts[1], tail);
    }
    terms_push(terms, (uint32_t[]){head, tail, option}, SPLIT_WORDS);
}

static uint32_t factor(struct terms *terms, size_t height, int length) {
    flatten(terms, height);
    size_t start = terms->height, kept = height;
    if (start - height < MIN_FACTORED_OPTIONS || length == MAX_FACTORED_LENGTH)
        return term_choice(terms, height);
    for (size_t i = height; i < start && terms_spend(terms, 2); i++) push_split(terms, terms->stack[i]);
    size_t count = sort_records(terms->stack + start, (terms->height - start) / SPLIT_WORDS, SPLIT_WORDS);
    size_t end = terms->height = start + count * SPLIT_WORDS;
    for (size_t at = start; at < end;) {
        uint32_t head = terms->stack[at + SPLIT_HEAD], option = terms->stack[at + SPLIT_WHOLE];
        size_t first = at;
        for (; at < end && terms->stack[at + SPLIT_HEAD] == head; at += SPLIT_WORDS)
            terms_push(terms, (uint32_t[]){terms->stack[at + SPLIT_TAIL]}, 1);
        if (at - first > SPLIT_WORDS) option = term_sequence(terms, head, factor(terms, end, length + 1));
        terms->height = end;
        terms->stack[kept++] = option;
    }
    terms->height = kept;
    return term_choice(terms, height);
}

uint32_t term_factored_choice(struct terms *terms, size_t height) {
    return terms->height - height < MIN_FACTORED_OPTIONS ? term_choice(terms, height)
                                                         : factor(terms, height, 0);
}
