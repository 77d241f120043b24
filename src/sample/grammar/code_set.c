#include "sample/grammar/code_set.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/utf8.h"
#include "sample/grammar/compile.h"

enum { LAST_CASED = 0x1E943, CONTINUATIONS = 64 };

void code_set_add(struct grammar_builder *builder, struct code_set *set, int32_t first, int32_t last) {
    first = MAX(first, 0), last = MIN(last, LAST_CODE);
    if (first > last || !grammar_spend(builder, 2)) return;
    if (ARRAY_RESERVE(set->ranges, set->capacity, set->count + 1))
        set->ranges[set->count++] = (struct code_range){first, last};
    else
        terms_fail_memory(&builder->terms);
}

static void add_but_surrogates(struct grammar_builder *builder, struct code_set *set, int32_t first,
                               int32_t last) {
    code_set_add(builder, set, first, MIN(last, FIRST_SURROGATE - 1));
    code_set_add(builder, set, MAX(first, LAST_SURROGATE + 1), last);
}

static int compare_ranges(const void *a, const void *b) {
    return ((const struct code_range *)a)->first - ((const struct code_range *)b)->first;
}

void code_set_settle(struct grammar_builder *builder, struct code_set *set, bool negated) {
    if (set->count > 1 && !grammar_failed(builder))
        qsort(set->ranges, set->count, sizeof *set->ranges, compare_ranges);
    struct code_set settled = {0};
    int32_t gap = 0;
    for (size_t i = 0; i < set->count;) {
        struct code_range run = set->ranges[i++];
        for (; i < set->count && set->ranges[i].first <= run.last + 1; i++)
            run.last = MAX(run.last, set->ranges[i].last);
        add_but_surrogates(builder, &settled, negated ? gap : run.first, negated ? run.first - 1 : run.last);
        gap = run.last + 1;
    }
    if (negated) add_but_surrogates(builder, &settled, gap, LAST_CODE);
    free(set->ranges);
    *set = settled;
}

void code_set_join(struct grammar_builder *builder, struct code_set *set, const struct code_range *ranges,
                   size_t count, bool negated) {
    struct code_set part = {0};
    for (size_t i = 0; i < count; i++) code_set_add(builder, &part, ranges[i].first, ranges[i].last);
    code_set_settle(builder, &part, negated);
    for (size_t i = 0; i < part.count; i++)
        code_set_add(builder, set, part.ranges[i].first, part.ranges[i].last);
    free(part.ranges);
}

void code_set_add_cases(struct grammar_builder *builder, struct code_set *set) {
    for (size_t i = 0, count = set->count; i < count; i++) {
        struct code_range range = {set->ranges[i].first, MIN(set->ranges[i].last, LAST_CASED)};
        if (range.first > range.last || !grammar_spend(builder, (size_t)(range.last - range.first) / 4))
            continue;
        for (int32_t code = range.first; code <= range.last; code++) {
            int32_t cases[] = {utf8proc_tolower(code), utf8proc_toupper(code)};
            for (size_t j = 0; j < COUNT_OF(cases); j++) {
                /* Dialects disagree on the few pairs that cross out of ASCII, such as k and the kelvin sign.
                 */
                bool is_new = cases[j] < range.first || cases[j] > range.last;
                if (is_new && (cases[j] < 0x80) == (code < 0x80))
                    code_set_add(builder, set, cases[j], cases[j]);
            }
        }
    }
}

/* ---- As UTF-8 ---- */

/* Sibling bytes, grouped by what must follow them. */
struct branches {
    size_t count;
    grammar_expr tails[CONTINUATIONS];
    struct byte_set bytes[CONTINUATIONS];
};

static void add_branch(struct branches *branches, uint32_t byte, grammar_expr tail) {
    if (tail == GRAMMAR_NOTHING) return;
    size_t i = 0;
    while (i < branches->count && branches->tails[i] != tail) i++;
    if (i == branches->count) {
        branches->tails[branches->count++] = tail;
        branches->bytes[i] = (struct byte_set){0};
    }
    byte_set_add(&branches->bytes[i], byte, byte);
}

static grammar_expr join_branches(struct grammar_builder *builder, struct branches *branches) {
    for (size_t i = 0; i < branches->count; i++)
        branches->tails[i] =
            term_sequence(&builder->terms, builder_bytes(builder, branches->bytes[i]), branches->tails[i]);
    return grammar_choice(builder, branches->tails, branches->count);
}

/* Goes through a settled set in the order of its codes. */
struct encoder {
    struct grammar_builder *builder;
    const struct code_range *next, *end;
    int32_t lowest;      /* that the present length of encoding may spell */
    grammar_expr any[4]; /* so many continuation bytes, once made */
};

/* The `length` continuation bytes that complete a member, after bytes that lead to `first` and up. */
static grammar_expr encode_tail(struct encoder *encoder, int32_t first, int length) {
    int32_t last = first + (1 << 6 * length) - 1, from = MAX(first, encoder->lowest);
    while (encoder->next < encoder->end && encoder->next->last < from) encoder->next++;
    if (from > last || encoder->next == encoder->end || encoder->next->first > last) return GRAMMAR_NOTHING;
    if (length == 0) return GRAMMAR_EMPTY;
    bool is_full = from == first && encoder->next->first <= first && encoder->next->last >= last;
    if (is_full && encoder->any[length]) return encoder->any[length];

    struct branches branches;
    branches.count = 0;
    grammar_spend(encoder->builder, CONTINUATIONS / 8);
    for (int32_t i = 0; i < CONTINUATIONS; i++)
        add_branch(&branches, 0x80 + i, encode_tail(encoder, first + (i << 6 * (length - 1)), length - 1));
    grammar_expr tail = join_branches(encoder->builder, &branches);
    if (is_full) encoder->any[length] = tail;
    return tail;
}

static grammar_expr encode(struct grammar_builder *builder, const struct code_set *set) {
    static const struct {
        int32_t lowest, first_lead, lead_count;
    } lengths[] = {{0, 0, 128}, {0x80, 0xC0, 32}, {0x800, 0xE0, 16}, {0x10000, 0xF0, 5}};
    if (set->count == 0 || !grammar_spend(builder, 16)) return GRAMMAR_NOTHING;
    struct encoder encoder = {builder, set->ranges, set->ranges + set->count, 0, {0}};
    struct branches branches;
    branches.count = 0;
    for (int length = 0; length < 4; length++) {
        encoder.lowest = lengths[length].lowest;
        for (int32_t i = 0; i < lengths[length].lead_count && encoder.next < encoder.end; i++)
            add_branch(&branches, lengths[length].first_lead + i,
                       encode_tail(&encoder, i << 6 * length, length));
    }
    return join_branches(builder, &branches);
}

grammar_expr grammar_class(struct grammar_builder *builder, const struct code_range *ranges, size_t count,
                           bool negated) {
    if (count == 1 && !negated && ranges->first == ranges->last && ranges->first >= 0 &&
        ranges->first < FIRST_SURROGATE) {
        char bytes[4];
        return grammar_text(builder, (ud_text){bytes, utf8_encode(ranges->first, bytes)});
    }
    struct code_set set = {0};
    code_set_join(builder, &set, ranges, count, negated);
    grammar_expr class = encode(builder, &set);
    free(set.ranges);
    return class;
}

grammar_expr grammar_range(struct grammar_builder *builder, int32_t first, int32_t last) {
    return grammar_class(builder, &(struct code_range){first, last}, 1, false);
}

void code_set_add_word_characters(struct grammar_builder *builder, struct code_set *set, bool negated) {
    static const struct code_range ranges[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    code_set_join(builder, set, ranges, COUNT_OF(ranges), negated);
}
