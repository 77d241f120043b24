#include "engine/balance.h"

#include <string.h>

#include "base/random.h"
#include "settings/settings.h"

enum {
    BLOCK_TOKENS = 32,
    /* Sharing steps with one more sample is as bad as computing this many more prompt tokens. */
    SAMPLE_COST_TOKENS = 256,
    MOST_MARKS = 1 << 20,
};

enum balance_method balance_method_of(const char *name, bool share_prefixes) {
    if (strcmp(name, "round_robin") == 0) return BALANCE_ROUND_ROBIN;
    if (strcmp(name, "total_tokens") == 0) return BALANCE_TOKENS;
    return strcmp(name, "total_requests") == 0 || !share_prefixes ? BALANCE_REQUESTS : BALANCE_AFFINITY;
}

bool balance_init(struct balance *balance, enum balance_method method, int ranks, int64_t pool_tokens,
                  struct arena *arena, ud_error *error) {
    *balance = (struct balance){.method = method, .ranks = ranks};
    if (method != BALANCE_AFFINITY || ranks == 1) return true;
    /* A mark then lasts about as long as its block does in the cache. */
    balance->marks_each = MIN(2 * DIV_UP(pool_tokens, BLOCK_TOKENS), MOST_MARKS);
    balance->marks = arena_alloc(arena, ranks, balance->marks_each * sizeof(uint32_t), "the balance", error);
    return balance->marks != NULL;
}

/* Steps through the hashes of a prompt's prefixes, a block longer each time. */
struct walk {
    const struct prefix *prompt;
    int length;
    uint64_t hash;
};

static bool walk_on(struct walk *walk) {
    const struct prefix *prompt = walk->prompt;
    if (walk->length + BLOCK_TOKENS > prompt->length) return false;
    if (walk->length == 0) memcpy(&walk->hash, prompt->scope->digest, sizeof walk->hash);
    for (int i = walk->length; i < walk->length + BLOCK_TOKENS; i++)
        walk->hash = random_at(walk->hash, i < prompt->key_count ? prompt->keys[i] : prompt->tokens[i]);
    walk->length += BLOCK_TOKENS;
    return true;
}

static uint32_t *mark_place(const struct balance *balance, int rank, uint64_t hash) {
    return &balance->marks[rank * balance->marks_each + (hash >> 32) % balance->marks_each];
}

static uint32_t mark_of(uint64_t hash) {
    return (uint32_t)hash | 1;
}

/* A hash covers all that comes before it, so a mark that was overwritten on the way does no harm. */
static void find_matches(const struct balance *balance, const struct prefix *prompt, int *matched) {
    for (struct walk walk = {.prompt = prompt}; balance->marks && walk_on(&walk);)
        for (int rank = 0; rank < balance->ranks; rank++)
            if (*mark_place(balance, rank, walk.hash) == mark_of(walk.hash)) matched[rank] = walk.length;
}

static int64_t cost_of(enum balance_method method, const struct burden *burden, int matched) {
    switch (method) {
    case BALANCE_AFFINITY:
        return burden->waiting_tokens + (int64_t)burden->samples * SAMPLE_COST_TOKENS - matched;
    case BALANCE_REQUESTS: return burden->samples;
    case BALANCE_TOKENS: return burden->used_tokens + burden->waiting_tokens;
    default: return 0;
    }
}

/* Ties go in turn. */
int balance_choose(const struct balance *balance, const struct burden *burdens, const struct prefix *prompt) {
    int matched[MAX_RANKS] = {0}, best = balance->turn;
    int64_t least = INT64_MAX;
    find_matches(balance, prompt, matched);
    for (int i = 0; i < balance->ranks; i++) {
        const int rank = (balance->turn + i) % balance->ranks;
        if (burdens[rank].queue_room <= 0) continue;
        const int64_t cost = cost_of(balance->method, &burdens[rank], matched[rank]);
        if (cost < least) best = rank;
        least = MIN(least, cost);
    }
    return best;
}

void balance_note(struct balance *balance, int rank, const struct prefix *prompt) {
    if (rank == balance->turn) balance->turn = (rank + 1) % balance->ranks;
    for (struct walk walk = {.prompt = prompt}; balance->marks && walk_on(&walk);)
        *mark_place(balance, rank, walk.hash) = mark_of(walk.hash);
}

void balance_forget(struct balance *balance) {
    if (balance->marks) memset(balance->marks, 0, balance->ranks * balance->marks_each * sizeof(uint32_t));
}
