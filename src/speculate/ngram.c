/* The text is a ring of entries, each linked to its neighbours in its own sequence, and as in LZ77 to the
 * last entry that ended the same few tokens. A draft walks those chains for the longest matches, and merges
 * what followed them. */
#include "speculate/ngram.h"

#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/random.h"
#include "settings/settings.h"

enum { CHAINS = 3, ENTRIES_SEARCHED = 24, MAX_MATCHES = 8, LEAST_ENTRIES = 256 };

/* Tokens of context that each chain keys on, beyond the least that must match. */
static const int extra_context[CHAINS] = {5, 1, 0};

/* Under BFS, what a match weighs beside the next more recent. */
static const float RECENCY = 0.5f;

/* Entries are numbered from 1, for ever. A link is a distance, and 0 is none. */
struct entry {
    uint64_t scope;
    int32_t token;
    uint32_t before, after, alike[CHAINS];
};

struct match {
    uint64_t end; /* the entry of its last token */
    int length, continuation_length;
    float weight;
    int32_t continuation[MAX_DRAFT_NODES];
};

/* A node that may be added, and the matches that lead to it. */
struct branch {
    struct draft_node node;
    unsigned matches;
};

struct ngram_corpus {
    struct ngram_options options;
    struct arena arena;
    struct entry *entries;
    uint64_t *latest; /* [CHAINS][size], by hash */
    uint64_t size, oldest, next;

    struct match matches[MAX_MATCHES];
    int match_count;
    struct branch branches[MAX_DRAFT_NODES * MAX_MATCHES];
    int branch_count;
};

/* SGLang's capacity counts the nodes of a trie, which has up to one for each token and length of match. */
struct ngram_corpus *ngram_new(const struct ngram_options *options, ud_error *error) {
    struct ngram_corpus *corpus = allocate_zeroed(1, sizeof *corpus, "n-grams", error);
    if (!corpus) return NULL;
    corpus->options = *options;
    corpus->size = MAX(options->capacity / options->max_match, LEAST_ENTRIES);
    corpus->oldest = corpus->next = 1;
    if ((corpus->entries =
             arena_alloc(&corpus->arena, corpus->size, sizeof *corpus->entries, "n-grams", error)) &&
        (corpus->latest =
             arena_alloc(&corpus->arena, corpus->size, CHAINS * sizeof *corpus->latest, "n-grams", error)))
        return corpus;
    ngram_free(corpus);
    return NULL;
}

void ngram_free(struct ngram_corpus *corpus) {
    if (corpus) arena_free(&corpus->arena);
    free(corpus);
}

void ngram_forget_all(struct ngram_corpus *corpus) {
    corpus->oldest = corpus->next;
}

/* NULL once it is forgotten. */
static struct entry *entry_at(const struct ngram_corpus *corpus, uint64_t number) {
    return number >= corpus->oldest ? &corpus->entries[number % corpus->size] : NULL;
}

static uint32_t distance_to(const struct ngram_corpus *corpus, uint64_t number) {
    return entry_at(corpus, number) ? (uint32_t)(corpus->next - number) : 0;
}

static void learn_token(struct ngram_corpus *corpus, struct ngram_reader *reader, uint64_t scope,
                        const int32_t *tokens) {
    const int index = reader->learned++;
    if (corpus->next - corpus->oldest == corpus->size) corpus->oldest++;
    struct entry entry = {scope, tokens[index], distance_to(corpus, reader->last_entry), 0, {0}};
    if (entry.before) entry_at(corpus, reader->last_entry)->after = entry.before;
    uint64_t hash = scope;
    for (int chain = CHAINS - 1, hashed = 0; chain >= 0; chain--) {
        const int context = MIN(corpus->options.min_match + extra_context[chain], corpus->options.max_match);
        if (context > index + 1) break;
        for (; hashed < context; hashed++) hash = random_at(hash, (uint64_t)tokens[index - hashed]);
        uint64_t *latest = &corpus->latest[chain * corpus->size + hash % corpus->size];
        entry.alike[chain] = distance_to(corpus, *latest);
        *latest = corpus->next;
    }
    reader->last_entry = corpus->next++;
    *entry_at(corpus, reader->last_entry) = entry;
}

static int match_length(const struct ngram_corpus *corpus, uint64_t end, uint64_t scope,
                        const int32_t *tokens, int length) {
    int matched = 0;
    for (const struct entry *entry;
         matched < MIN(length, corpus->options.max_match) && (entry = entry_at(corpus, end)) &&
         entry->scope == scope && entry->token == tokens[length - 1 - matched];
         matched++)
        end = entry->before ? end - entry->before : 0;
    return matched;
}

/* Keeps the longest, and of equals the most recent. */
static void add_match(struct ngram_corpus *corpus, uint64_t end, int length) {
    struct match *shortest = corpus->matches;
    for (struct match *match = corpus->matches; match < corpus->matches + corpus->match_count; match++)
        if (match->length < shortest->length ||
            (match->length == shortest->length && match->end < shortest->end))
            shortest = match;
    struct match *place = corpus->match_count < MAX_MATCHES ? &corpus->matches[corpus->match_count++]
                          : shortest->length < length       ? shortest
                                                            : NULL;
    if (!place) return;
    place->end = end;
    place->length = length;
}

static void find_matches(struct ngram_corpus *corpus, uint64_t last, const int32_t *tokens, int length) {
    const uint64_t scope = entry_at(corpus, last)->scope;
    corpus->match_count = 0;
    for (int chain = 0; chain < CHAINS && corpus->match_count == 0; chain++) {
        uint64_t end = last;
        for (int searched = 0; searched < ENTRIES_SEARCHED; searched++) {
            const uint32_t distance = entry_at(corpus, end)->alike[chain];
            if (!distance || !entry_at(corpus, end -= distance)) break;
            const int matched =
                entry_at(corpus, end)->after ? match_length(corpus, end, scope, tokens, length) : 0;
            if (matched >= corpus->options.min_match) add_match(corpus, end, matched);
        }
    }
}

/* A match that runs into the sequence's own end is a repeating pattern, and starts again. */
static void follow_match(const struct ngram_corpus *corpus, struct match *match, uint64_t last,
                         int max_depth) {
    match->continuation_length = 0;
    for (uint64_t at = match->end; match->continuation_length < max_depth && entry_at(corpus, at)->after;) {
        at += entry_at(corpus, at)->after;
        match->continuation[match->continuation_length++] = entry_at(corpus, at)->token;
        if (at == last) at = match->end;
    }
    match->weight = (float)(match->length * match->length);
    for (int i = 0; !corpus->options.by_frequency && i < corpus->match_count; i++)
        if (corpus->matches[i].end > match->end && corpus->matches[i].length >= match->length)
            match->weight *= RECENCY;
}

struct support {
    unsigned matches;
    float weight;
    int length; /* of the longest, with the path so far */
};

/* Of those among `matches` that go on at this depth with this token, or with -1 with any. */
static struct support support_of(const struct ngram_corpus *corpus, unsigned matches, int depth,
                                 int32_t token) {
    struct support support = {0};
    for (int i = 0; i < corpus->match_count; i++) {
        const struct match *match = &corpus->matches[i];
        if (!(matches >> i & 1) || depth >= match->continuation_length ||
            (token >= 0 && match->continuation[depth] != token))
            continue;
        support =
            (struct support){support.matches | 1U << i, support.weight + match->weight,
                             MIN(MAX(support.length, match->length + depth), corpus->options.max_match)};
    }
    return support;
}

static int breadth_after(const struct ngram_options *options, int length) {
    return options->min_breadth + (options->max_breadth - options->min_breadth) *
                                      (length - options->min_match) /
                                      MAX(options->max_match - options->min_match, 1);
}

static void add_branches(struct ngram_corpus *corpus, const struct draft_tree *tree, int parent,
                         unsigned matches) {
    const struct draft_node *from = &tree->nodes[parent];
    const struct support all = support_of(corpus, matches, from->depth, -1);
    unsigned left = all.matches;
    for (int room = breadth_after(&corpus->options, all.length); left && room > 0; room--) {
        struct support best = {0};
        int32_t token = 0;
        for (int i = 0; i < corpus->match_count; i++) {
            const int32_t own = left >> i & 1 ? corpus->matches[i].continuation[from->depth] : -1;
            const struct support support = own >= 0 ? support_of(corpus, left, from->depth, own) : best;
            if (support.weight > best.weight) best = support, token = own;
        }
        const float confidence = best.weight / all.weight * (float)best.length / (float)(best.length + 2);
        corpus->branches[corpus->branch_count++] = (struct branch){
            {token, parent, from->depth + 1, confidence, from->chance * confidence, -1, -1}, best.matches};
        left &= ~best.matches;
    }
}

void ngram_draft(struct ngram_corpus *corpus, struct ngram_reader *reader, const struct cache_scope *scope,
                 const int32_t *tokens, int length, int max_nodes, int max_depth, struct draft_tree *tree) {
    uint64_t key;
    memcpy(&key, scope->digest, sizeof key);
    while (reader->learned < length) learn_token(corpus, reader, key, tokens);
    if (!entry_at(corpus, reader->last_entry)) return;
    find_matches(corpus, reader->last_entry, tokens, length);
    for (int i = 0; i < corpus->match_count; i++)
        follow_match(corpus, &corpus->matches[i], reader->last_entry, max_depth);

    corpus->branch_count = 0;
    add_branches(corpus, tree, 0, ~0U);
    while (tree->count < max_nodes && corpus->branch_count > 0) {
        struct branch *best = corpus->branches;
        for (struct branch *branch = best; branch < corpus->branches + corpus->branch_count; branch++)
            if (branch->node.chance > best->node.chance) best = branch;
        const unsigned matches = best->matches;
        tree->nodes[tree->count++] = best->node;
        *best = corpus->branches[--corpus->branch_count];
        add_branches(corpus, tree, tree->count - 1, matches);
    }
}
