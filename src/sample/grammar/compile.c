/* From what a front end built to a grammar. Parts that match nothing are dropped, rules that do not recur are
 * replaced by their bodies, and the call of a rule that matches "" becomes optional. */
#include "sample/grammar/compile.h"

#include <stdlib.h>

static const struct term_limits limits = {"compiling it", .work = 20000000, .bytes = 64 << 20, .depth = 1000};

enum { MAX_INLINED_NESTING = 100 };

enum property { REACHED = 1, MATCHES_SOMETHING = 2, MATCHES_EMPTY = 4, RECURS_NOWHERE = 8 };

/* The builder's terms as a graph, in which a call's one child is the rule's body. Arrays are by term. */
struct analysis {
    const struct grammar_builder *builder;
    uint32_t count;
    uint32_t *properties;
    uint32_t *parents, *parent_starts; /* a term is there once for each time that it has the child */
    uint32_t *missing;                 /* children that must still gain a property for the term to gain it */
    uint32_t *order, found;            /* the terms that gained the last property, children first */
    uint32_t *nesting, *copies;
};

static uint32_t children_of(const struct analysis *analysis, uint32_t term, const uint32_t **children) {
    const struct terms *terms = &analysis->builder->terms;
    const struct term *whole = term_at(terms, term);
    *children = whole->kind == KIND_CALL ? &analysis->builder->bodies[whole->arguments[0]] : whole->arguments;
    return whole->kind == KIND_CALL ? 1 : term_child_count(terms, term);
}

static void gain(struct analysis *analysis, uint32_t term, enum property property) {
    if (analysis->properties[term] & property) return;
    analysis->properties[term] |= property;
    analysis->order[analysis->found++] = term;
}

static bool link_parents(struct analysis *analysis, uint32_t root) {
    const uint32_t *children;
    uint32_t *starts = analysis->parent_starts;
    gain(analysis, root, REACHED);
    for (uint32_t at = 0; at < analysis->found; at++)
        for (uint32_t i = children_of(analysis, analysis->order[at], &children); i-- > 0;) {
            gain(analysis, children[i], REACHED);
            starts[children[i]]++;
        }
    for (uint32_t term = 0; term < analysis->count; term++) starts[term + 1] += starts[term];
    if (!(analysis->parents = calloc(starts[analysis->count] + 1, sizeof(uint32_t)))) return false;
    for (uint32_t at = 0; at < analysis->found; at++)
        for (uint32_t i = children_of(analysis, analysis->order[at], &children); i-- > 0;)
            analysis->parents[--starts[children[i]]] = analysis->order[at];
    return true;
}

/* How many of a term's children must have the property for the term to have it. */
static uint32_t children_needed(const struct analysis *analysis, uint32_t term, enum property property) {
    const uint32_t *children, all = children_of(analysis, term, &children), never = all + 1;
    const struct term *whole = term_at(&analysis->builder->terms, term);
    if (property == RECURS_NOWHERE) return all;
    if (whole->flags & TERM_NULLABLE) return 0;
    if (whole->flags & TERM_HAS_CALL) return whole->kind == KIND_CHOICE ? 1 : all;
    return property == MATCHES_SOMETHING && term != TERM_NOTHING ? 0 : never;
}

/* The least fixed point, in time linear in the graph. */
static void spread(struct analysis *analysis, enum property property) {
    analysis->found = 0;
    for (uint32_t term = 0; term < analysis->count; term++)
        if (analysis->properties[term] & REACHED &&
            (analysis->missing[term] = children_needed(analysis, term, property)) == 0)
            gain(analysis, term, property);
    for (uint32_t at = 0; at < analysis->found; at++) {
        const uint32_t *starts = analysis->parent_starts + analysis->order[at];
        for (uint32_t i = starts[0]; i < starts[1]; i++)
            if (--analysis->missing[analysis->parents[i]] == 0)
                gain(analysis, analysis->parents[i], property);
    }
}

static void measure_nesting(struct analysis *analysis, uint32_t term) {
    const uint32_t *children;
    bool is_sequence = term_at(&analysis->builder->terms, term)->kind == KIND_SEQUENCE;
    for (uint32_t i = children_of(analysis, term, &children); i-- > 0;)
        analysis->nesting[term] =
            MAX(analysis->nesting[term], analysis->nesting[children[i]] + !(is_sequence && i == 1));
}

static uint32_t copy_term(struct analysis *analysis, struct terms *terms, uint32_t term) {
    const struct terms *from = &analysis->builder->terms;
    const struct term *whole = term_at(from, term);
    uint32_t properties = analysis->properties[term];
    if (!(properties & MATCHES_SOMETHING)) return TERM_NOTHING;
    measure_nesting(analysis, term);
    if (whole->kind != KIND_CALL) return term_copy(terms, from, term, analysis->copies);
    if (properties & RECURS_NOWHERE && analysis->nesting[term] <= MAX_INLINED_NESTING)
        return analysis->copies[analysis->builder->bodies[whole->arguments[0]]];
    analysis->nesting[term] = 0;
    return term_repeat(terms, term_call(terms, whole->arguments[0]), !(properties & MATCHES_EMPTY), 1);
}

static void copy_reached(struct analysis *analysis, struct grammar *grammar, uint32_t root) {
    spread(analysis, MATCHES_SOMETHING);
    spread(analysis, MATCHES_EMPTY);
    spread(analysis, RECURS_NOWHERE);
    for (uint32_t term = 0; term < analysis->count; term++)
        if ((analysis->properties[term] & (REACHED | RECURS_NOWHERE)) == REACHED)
            analysis->order[analysis->found++] = term;
    for (uint32_t at = 0; at < analysis->found; at++)
        analysis->copies[analysis->order[at]] = copy_term(analysis, &grammar->terms, analysis->order[at]);
    for (size_t rule = 0; rule < grammar->rule_count; rule++)
        grammar->bodies[rule] = analysis->copies[analysis->builder->bodies[rule]];
    grammar->root = analysis->copies[root];
}

static void translate(const struct grammar_builder *builder, uint32_t root, struct grammar *grammar) {
    struct analysis analysis = {.builder = builder, .count = builder->terms.pool.end};
    uint32_t **arrays[] = {&analysis.properties, &analysis.parent_starts, &analysis.missing,
                           &analysis.order,      &analysis.nesting,       &analysis.copies};
    size_t length = (size_t)analysis.count + 1;
    uint32_t *memory = calloc(COUNT_OF(arrays) * length, sizeof *memory);
    for (size_t i = 0; memory && i < COUNT_OF(arrays); i++) *arrays[i] = memory + i * length;
    grammar->rule_count = builder->rule_count;
    grammar->bodies = calloc(builder->rule_count + 1, sizeof *grammar->bodies);
    if (memory && grammar->bodies && link_parents(&analysis, root))
        copy_reached(&analysis, grammar, root);
    else
        terms_fail_memory(&grammar->terms);
    free(analysis.parents);
    free(memory);
}

static bool compile(struct grammar *grammar, grammar_front_end *front_end, ud_text source,
                    const void *context, ud_error *error) {
    if (source.length > MAX_GRAMMAR_SOURCE_BYTES)
        return FAIL(error, UD_ERR_INVALID, "the grammar is too large: it has %zu bytes, and the limit is %d",
                    source.length, MAX_GRAMMAR_SOURCE_BYTES);
    struct grammar_builder builder = {
        .vocabulary = grammar->vocabulary, .context = context, .properties.note_words = 1};
    terms_init(&builder.terms, NULL, &limits);
    terms_init(&grammar->terms, NULL, &limits);
    uint32_t root = grammar_failed(&builder) ? TERM_NOTHING : front_end(&builder, source);
    if (grammar_failed(&builder)) grammar->terms.error = builder.terms.error;
    if (!terms_failed(&grammar->terms)) translate(&builder, root, grammar);
    terms_free(&builder.terms);
    pool_free(&builder.properties);
    pool_free(&builder.property_ranges);
    free(builder.bodies);
    if (terms_failed(&grammar->terms)) {
        *error = grammar->terms.error;
        return false;
    }
    return grammar->root != TERM_NOTHING ||
           FAIL(error, UD_ERR_INVALID, "the grammar matches no text that the model's tokens can spell");
}

struct grammar *grammar_compile(const struct grammar_vocabulary *vocabulary, grammar_front_end *front_end,
                                ud_text source, const void *context, ud_error *error) {
    struct grammar *grammar = allocate_zeroed(1, sizeof *grammar, "the grammar", error);
    if (!grammar) return NULL;
    grammar->vocabulary = vocabulary;
    atomic_init(&grammar->references, 1);
    if (compile(grammar, front_end, source.data ? source : (ud_text){"", 0}, context, error)) return grammar;
    grammar_release(grammar);
    return NULL;
}

struct grammar *grammar_retain(struct grammar *grammar) {
    atomic_fetch_add(&grammar->references, 1);
    return grammar;
}

void grammar_release(struct grammar *grammar) {
    if (!grammar || atomic_fetch_sub(&grammar->references, 1) > 1) return;
    terms_free(&grammar->terms);
    free(grammar->bodies);
    free(grammar);
}

size_t grammar_bytes(const struct grammar *grammar) {
    const struct terms *terms = &grammar->terms;
    return sizeof *grammar + (grammar->rule_count + terms->stack_capacity) * sizeof(uint32_t) +
           pool_bytes(&terms->pool) + pool_bytes(&terms->byte_sets) + pool_bytes(&terms->rule_sets);
}
