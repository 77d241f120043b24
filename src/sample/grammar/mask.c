#include "sample/grammar/mask.h"

#include <string.h>

/* Past these, walking a trie is the cheaper way to find out. */
enum { MAX_FRONTIER = 48, MAX_TERMS_SEEN = 64 };

/* A state admits every text of an alphabet up to this many characters. */
struct reach {
    uint32_t length;
    bool is_exact; /* and no plain token of that alphabet that is longer */
};

/* The states that some texts lead to. */
struct frontier {
    grammar_state states[MAX_FRONTIER];
    size_t count;
    bool has_rejected, has_overflowed;
};

static void frontier_clear(struct frontier *frontier) {
    frontier->count = 0;
    frontier->has_rejected = frontier->has_overflowed = false;
}

static void frontier_add(struct frontier *frontier, grammar_state state) {
    for (size_t i = 0; i < frontier->count; i++)
        if (frontier->states[i] == state) return;
    if (frontier->count == MAX_FRONTIER)
        frontier->has_overflowed = true;
    else
        frontier->states[frontier->count++] = state;
}

/* Once some texts are rejected and others are not, there is no more to learn. */
static bool is_mixed(const struct frontier *frontier) {
    return frontier->has_overflowed || (frontier->has_rejected && frontier->count > 0);
}

/* Adds where the form's bytes lead, from number `index` on. */
static void follow_form(struct automaton *automaton, grammar_state state, const struct character_form *form,
                        size_t index, struct frontier *next) {
    grammar_state previous = GRAMMAR_REJECTED;
    for (uint32_t byte = form->ranges[index][0];
         byte <= form->ranges[index][1] && !is_mixed(next) && terms_spend(&automaton->terms, 1);
         byte = automaton_run_end(automaton, state, byte)) {
        grammar_state after = automaton_step(automaton, state, (uint8_t)byte);
        if (after == GRAMMAR_REJECTED)
            next->has_rejected = true;
        else if (index + 1 == form->length)
            frontier_add(next, after);
        else if (after != previous)
            follow_form(automaton, after, form, index + 1, next);
        previous = after;
    }
}

static void follow_alphabet(struct automaton *automaton, const grammar_state *states, size_t count,
                            const struct alphabet *alphabet, struct frontier *next) {
    frontier_clear(next);
    for (size_t i = 0; i < count; i++)
        for (size_t form = 0; form < alphabet->count && !is_mixed(next); form++)
            follow_form(automaton, states[i], &alphabet->forms[form], 0, next);
}

/* ---- Seeing from a term's shape that it admits a slice ---- */

struct inspection {
    struct automaton *automaton;
    const struct alphabet *alphabet;
    int terms_seen;
};

static bool matches_each_character(struct inspection *inspection, uint32_t term) {
    struct automaton *automaton = inspection->automaton;
    grammar_state start = automaton_start(automaton, term);
    struct frontier ends;
    follow_alphabet(automaton, &start, 1, inspection->alphabet, &ends);
    for (size_t i = 0; i < ends.count; i++)
        if (!automaton_accepts(automaton, ends.states[i])) return false;
    return !ends.has_rejected && !ends.has_overflowed;
}

/* Whether its front can repeat any character of the alphabet at least `count` times. */
static bool starts_with_loop(struct inspection *inspection, uint32_t term, uint32_t count) {
    if (++inspection->terms_seen > MAX_TERMS_SEEN) return false;
    const struct terms *terms = &inspection->automaton->terms;
    const struct term *whole = term_at(terms, term);
    if (!whole->calls &&
        !byte_set_has(terms_byte_set(terms, whole->firsts), inspection->alphabet->forms->ranges[0][0]))
        return false;
    uint32_t child_count = term_child_count(terms, term), first = whole->arguments[0];
    switch (whole->kind) {
    case KIND_REPEAT:
        if (whole->arguments[2] >= count && matches_each_character(inspection, first)) return true;
        break;
    case KIND_SEQUENCE: child_count = term_is_nullable(terms, first) ? 2 : 1; break;
    case KIND_EXCEPT: /* a finite set cannot hold all the ways out of an endless loop */
        return !(term_at(terms, whole->arguments[1])->flags & TERM_MAY_BE_INFINITE) &&
               starts_with_loop(inspection, first, TERM_UNBOUNDED);
    case KIND_BOTH:
    case KIND_DISTINCT: return false;
    default: break;
    }
    for (uint32_t i = 0; i < child_count && inspection->terms_seen <= MAX_TERMS_SEEN; i++)
        if (starts_with_loop(inspection, term_at(terms, term)->arguments[i], count)) return true;
    return false;
}

static bool is_in_loop(struct automaton *automaton, grammar_state state, const struct alphabet *alphabet) {
    struct inspection inspection = {automaton, alphabet, 0};
    const struct item *items;
    for (size_t i = 0; i < automaton_items(automaton, state, &items) && i < MAX_TERMS_SEEN; i++)
        if (starts_with_loop(&inspection, items[i].term, SHORT_LENGTH)) return true;
    return false;
}

/* ---- Masks ---- */

static bool are_equal(const struct frontier *a, const struct frontier *b) {
    return a->count == b->count && memcmp(a->states, b->states, a->count * sizeof *a->states) == 0;
}

static struct reach find_reach(struct automaton *automaton, grammar_state state,
                               const struct alphabet *alphabet) {
    if (alphabet->after_space) state = automaton_step(automaton, state, ' ');
    if (state == GRAMMAR_REJECTED) return (struct reach){0, true};
    if (is_in_loop(automaton, state, alphabet)) return (struct reach){SHORT_LENGTH, true};
    struct frontier frontiers[2], *now = &frontiers[0], *next = &frontiers[1];
    frontier_clear(now);
    frontier_add(now, state);
    for (uint32_t length = alphabet->after_space; length < SHORT_LENGTH; length++) {
        follow_alphabet(automaton, now->states, now->count, alphabet, next);
        if (next->has_rejected || next->has_overflowed) return (struct reach){length, next->count == 0};
        if (are_equal(now, next)) break;
        struct frontier *spare = now;
        now = next, next = spare;
    }
    return (struct reach){SHORT_LENGTH, true};
}

/* Skips the tokens of up to `known` characters where it can. */
static size_t walk(struct automaton *automaton, const struct trie *trie, uint32_t known, grammar_state *path,
                   uint32_t *mask) {
    size_t visited = 0;
    const struct trie_node *nodes = trie->nodes;
    for (uint32_t at = 0, count = trie->count; at < count; visited++) {
        struct trie_node node = nodes[at];
        grammar_state next =
            node.longest > known ? automaton_step(automaton, path[node.depth], node.byte) : GRAMMAR_REJECTED;
        if (next == GRAMMAR_REJECTED) {
            at = node.end;
            continue;
        }
        path[node.depth + 1] = next;
        uint32_t has_token = node.token >= 0, token = has_token ? (uint32_t)node.token : 0;
        mask[token / 32] |= has_token << token % 32;
        at++;
    }
    return visited;
}

static void add_common(uint32_t *restrict mask, const uint32_t *restrict a, const uint32_t *restrict b,
                       size_t words) {
    for (size_t i = 0; i < words; i++) mask[i] |= a[i] & b[i];
}

size_t mask_compute(struct automaton *automaton, grammar_state state, grammar_state *path, uint32_t *mask) {
    const struct grammar_vocabulary *vocabulary = automaton->grammar->vocabulary;
    size_t words = vocabulary->mask_words, visited = 0;
    struct reach plain = find_reach(automaton, state, &slice_alphabets[SLICE_COUNT - 1]);
    if (plain.length > 0)
        memcpy(mask, vocabulary->length_masks + plain.length * words, words * sizeof *mask);
    else
        memset(mask, 0, words * sizeof *mask);
    path[0] = state;
    for (size_t slice = 0; slice < SLICE_COUNT && !plain.is_exact; slice++) {
        struct reach reach =
            slice + 1 < SLICE_COUNT ? find_reach(automaton, state, &slice_alphabets[slice]) : plain;
        /* A slice has so few tokens of one or two characters that they are quicker to walk. */
        if (reach.length > MAX(plain.length, 2u))
            add_common(mask, vocabulary->slice_masks + slice * words,
                       vocabulary->length_masks + reach.length * words, words);
        else
            reach = (struct reach){plain.length, reach.is_exact && reach.length <= plain.length};
        if (!reach.is_exact) visited += walk(automaton, &vocabulary->tries[slice], reach.length, path, mask);
    }
    for (size_t trie = SLICE_COUNT; trie < TRIE_COUNT; trie++)
        visited += walk(automaton, &vocabulary->tries[trie], 0, path, mask);
    return visited;
}

void mask_redo_long(struct automaton *automaton, grammar_state state, grammar_state *path, uint32_t *mask) {
    const struct grammar_vocabulary *vocabulary = automaton->grammar->vocabulary;
    for (size_t i = 0; i < vocabulary->long_tokens.count; i++)
        mask_remove(mask, vocabulary->long_tokens.ids[i]);
    path[0] = state;
    walk(automaton, &vocabulary->tries[TRIE_LONG], 0, path, mask);
}

size_t mask_compute_opening(struct automaton *automaton, grammar_state state, grammar_state *path,
                            uint32_t *mask) {
    const struct grammar_vocabulary *vocabulary = automaton->grammar->vocabulary;
    memset(mask, 0, vocabulary->mask_words * sizeof *mask);
    for (size_t i = 0; i < vocabulary->blank_openings.count; i++)
        mask_add(mask, vocabulary->blank_openings.ids[i]);
    path[0] = state;
    return walk(automaton, &vocabulary->openings, 0, path, mask);
}
