/* Intersections and differences. One becomes a term only once it is known to match something, which takes a
 * search through the pairs of its operands' derivatives. */
#include <stdlib.h>

#include "base/buffer.h"
#include "sample/grammar/terms.h"

enum { MAX_PAIRS = 1 << 18 };

/* A pair is a term's list: kind, a, b. */
struct search {
    struct terms *terms;
    struct pool pairs; /* each with the pair that it came from as its note */
    uint64_t *heap;    /* those to visit: a guess at the distance to a match, and below it the pair */
    size_t heap_count, heap_capacity;
};

/* The pair's term, or POOL_NONE if that takes a search. */
static uint32_t settle(struct terms *terms, const uint32_t pair[3]) {
    uint32_t a = pair[1], b = pair[2];
    bool is_both = pair[0] == KIND_BOTH;
    if (a == TERM_NOTHING || terms_failed(terms)) return TERM_NOTHING;
    if (b == a || b == TERM_EVERYTHING) return is_both ? a : TERM_NOTHING;
    if (b == TERM_NOTHING) return is_both ? TERM_NOTHING : a;
    if (a == TERM_EVERYTHING && is_both) return b;
    if (term_is_nullable(terms, a) && term_is_nullable(terms, b) == is_both) return term_make(terms, pair, 3);
    return terms_recall_pair(terms, pair);
}

static bool heap_push(struct search *search, uint64_t entry) {
    if (!ARRAY_RESERVE(search->heap, search->heap_capacity, search->heap_count + 1)) return false;
    size_t at = search->heap_count++;
    for (; at > 0 && search->heap[(at - 1) / 2] > entry; at = (at - 1) / 2)
        search->heap[at] = search->heap[(at - 1) / 2];
    search->heap[at] = entry;
    return true;
}

static uint32_t heap_pop(struct search *search) {
    uint64_t *heap = search->heap, lowest = heap[0], last = heap[--search->heap_count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < search->heap_count; at = child) {
        child += child + 1 < search->heap_count && heap[child + 1] < heap[child];
        if (heap[child] >= last) break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return (uint32_t)lowest;
}

static void discover(struct search *search, const uint32_t pair[3], uint32_t parent) {
    struct terms *terms = search->terms;
    bool is_new;
    uint32_t id = pool_add(&search->pairs, pair, 3, &is_new);
    if (id == POOL_NONE) terms_fail_memory(terms);
    if (!terms_spend(terms, 2) || !is_new) return;
    *pool_notes(&search->pairs, id) = parent;
    uint64_t distance = term_at(terms, pair[1])->shortest;
    if (pair[0] == KIND_BOTH) distance += term_at(terms, pair[2])->shortest;
    if (!heap_push(search, MIN(distance, UINT32_MAX) << 32 | id)) terms_fail_memory(terms);
    if (id >= MAX_PAIRS && !terms_failed(terms))
        error_set(&terms->error, UD_ERR_INVALID,
                  "the grammar is too complex: finding a text that meets two conditions at once, such as a "
                  "pattern and a length, takes more than the limit of %d states; simplify one of them",
                  MAX_PAIRS);
}

/* Whether some byte takes this pair to one that is known to match. */
static bool visit(struct search *search, uint32_t id) {
    struct terms *terms = search->terms;
    const uint32_t *pair = pool_list(&search->pairs, id);
    uint32_t kind = pair[0], a = pair[1], b = pair[2];
    struct byte_set bytes = *terms_byte_set(terms, term_at(terms, a)->cuts);
    byte_set_join(&bytes, terms_byte_set(terms, term_at(terms, b)->cuts));
    byte_set_keep(&bytes, terms_byte_set(terms, term_at(terms, a)->firsts));
    if (kind == KIND_BOTH) byte_set_keep(&bytes, terms_byte_set(terms, term_at(terms, b)->firsts));
    for (uint32_t byte = byte_set_next(&bytes, 0); byte < 256; byte = byte_set_next(&bytes, byte + 1)) {
        uint32_t next[3] = {kind, term_derive(terms, a, byte)};
        next[2] = term_derive(terms, b, byte);
        uint32_t term = settle(terms, next);
        if (term == POOL_NONE)
            discover(search, next, id);
        else if (term != TERM_NOTHING)
            return true;
    }
    return false;
}

/* What the search learns is kept, since the text is likely to pass through the same pairs. */
static uint32_t run(struct search *search) {
    struct terms *terms = search->terms;
    while (search->heap_count > 0 && !terms_failed(terms)) {
        uint32_t id = heap_pop(search), term = TERM_NOTHING;
        if (!visit(search, id)) continue;
        for (; id != POOL_NONE; id = *pool_notes(&search->pairs, id))
            term = term_make(terms, pool_list(&search->pairs, id), 3);
        return term;
    }
    for (uint32_t id = 0; id < search->pairs.end; id++)
        terms_remember_empty_pair(terms, pool_list(&search->pairs, id));
    return TERM_NOTHING;
}

uint32_t term_combine(struct terms *terms, enum term_kind kind, uint32_t a, uint32_t b) {
    uint32_t pair[] = {kind, a, b}, term = settle(terms, pair);
    if (term != POOL_NONE) return term;
    struct search search = {.terms = terms, .pairs.note_words = 1};
    terms_spend(terms, 8); /* its allocations */
    discover(&search, pair, POOL_NONE);
    term = run(&search);
    pool_free(&search.pairs);
    free(search.heap);
    return term;
}
