#include "cache/kv_pool.h"

#include <stdlib.h>
#include <string.h>

struct page_state {
    int32_t holders;
    int32_t older, newer; /* neighbours in the idle list; `older` also links the free list */
    int32_t audited_holders;
};

struct kv_pool {
    struct arena arena;
    struct page_tree tree;
    struct page_state *states;
    int pages, page_size;

    /* Freed pages are reused before fresh ones, so that no more memory is touched than was ever needed. */
    int32_t last_freed, first_fresh;
    int32_t oldest_idle, newest_idle;
    int free_count, idle_count;
};

struct kv_pool *kv_pool_new(int pages, int page_size, ud_error *error) {
    struct kv_pool *pool = allocate_zeroed(1, sizeof *pool, "the KV pool", error);
    if (!pool) return NULL;
    *pool = (struct kv_pool){.pages = pages,
                             .page_size = page_size,
                             .last_freed = NO_PAGE,
                             .oldest_idle = NO_PAGE,
                             .newest_idle = NO_PAGE,
                             .free_count = pages};
    pool->states = arena_alloc(&pool->arena, pages, sizeof *pool->states, "the KV pool", error);
    if (pool->states && page_tree_init(&pool->tree, pages, page_size, &pool->arena, error)) return pool;
    kv_pool_free(pool);
    return NULL;
}

void kv_pool_free(struct kv_pool *pool) {
    if (pool) arena_free(&pool->arena);
    free(pool);
}

int kv_pool_available(const struct kv_pool *pool) {
    return pool->free_count + pool->idle_count;
}

int kv_pool_idle(const struct kv_pool *pool) {
    return pool->idle_count;
}

static bool in_tree(const struct kv_pool *pool, int32_t page) {
    return pool->tree.nodes[page].token_count > 0;
}

static void make_idle(struct kv_pool *pool, int32_t page) {
    pool->states[page].older = pool->newest_idle;
    pool->states[page].newer = NO_PAGE;
    *(pool->newest_idle == NO_PAGE ? &pool->oldest_idle : &pool->states[pool->newest_idle].newer) = page;
    pool->newest_idle = page;
    pool->idle_count++;
}

static void end_idleness(struct kv_pool *pool, int32_t page) {
    const struct page_state *state = &pool->states[page];
    *(state->older == NO_PAGE ? &pool->oldest_idle : &pool->states[state->older].newer) = state->newer;
    *(state->newer == NO_PAGE ? &pool->newest_idle : &pool->states[state->newer].older) = state->older;
    pool->idle_count--;
}

static void make_free(struct kv_pool *pool, int32_t page) {
    if (in_tree(pool, page)) page_tree_remove(&pool->tree, page);
    pool->states[page].older = pool->last_freed;
    pool->last_freed = page;
    pool->free_count++;
}

static void evict(struct kv_pool *pool, int32_t page) {
    end_idleness(pool, page);
    make_free(pool, page);
}

static void hold(struct kv_pool *pool, int32_t page) {
    if (pool->states[page].holders++ == 0) end_idleness(pool, page);
}

static void let_go(struct kv_pool *pool, int32_t page) {
    if (--pool->states[page].holders > 0) return;
    (in_tree(pool, page) ? make_idle : make_free)(pool, page);
}

static int32_t take_page(struct kv_pool *pool) {
    if (pool->free_count == 0) evict(pool, pool->oldest_idle);
    int32_t page = pool->last_freed;
    if (page == NO_PAGE)
        page = pool->first_fresh++;
    else
        pool->last_freed = pool->states[page].older;
    pool->free_count--;
    pool->states[page].holders = 1;
    return page;
}

/* The part of the prefix that would lie in the page which starts at `first`. */
static struct page_key key_at(const struct kv_pool *pool, const struct prefix *prefix, int first,
                              int32_t parent) {
    const int keyed = MAX(prefix->key_count - first, 0);
    return (struct page_key){parent,
                             prefix->scope,
                             prefix->tokens + first,
                             MIN(pool->page_size, prefix->length - first),
                             keyed ? prefix->keys + first : NULL,
                             keyed};
}

static int64_t prefix_key(const struct prefix *prefix, int index) {
    return index < prefix->key_count ? prefix->keys[index] : prefix->tokens[index];
}

bool prefixes_agree(const struct prefix *a, const struct prefix *b, int length) {
    if (length > MIN(a->length, b->length) || memcmp(a->scope, b->scope, sizeof *a->scope) != 0) return false;
    int at = 0;
    while (at < length && prefix_key(a, at) == prefix_key(b, at)) at++;
    return at == length;
}

/* One step down the tree: moves `*page` to its closest child, and returns the tokens that match there. */
static int descend(const struct kv_pool *pool, const struct prefix *prefix, int first, int32_t *page) {
    const struct page_key key = key_at(pool, prefix, first, *page);
    int shared;
    *page = page_tree_closest(&pool->tree, &key, &shared);
    return shared;
}

struct prefix_match kv_pool_match(const struct kv_pool *pool, const struct prefix *prefix) {
    struct prefix_match match = {0};
    int32_t page = NO_PAGE;
    int shared;
    for (; (shared = descend(pool, prefix, match.tokens, &page)) == pool->page_size; match.tokens += shared)
        match.held_pages += pool->states[page].holders > 0;
    match.tokens += shared;
    return match;
}

int kv_pool_attach(struct kv_pool *pool, struct page_table *table, const struct prefix *prefix,
                   struct kv_copy *copy) {
    int32_t page = NO_PAGE;
    int shared;
    for (; (shared = descend(pool, prefix, table->published, &page)) == pool->page_size;
         table->published += shared) {
        hold(pool, page);
        table->pages[table->count++] = page;
    }
    *copy = (struct kv_copy){0};
    if (shared == 0) return table->published;

    /* This counts as a use of the source. If it is all that can be evicted, it becomes its own copy. */
    hold(pool, page);
    let_go(pool, page);
    int32_t own = table->pages[table->count++] = take_page(pool);
    if (own != page) *copy = (struct kv_copy){page * pool->page_size, own * pool->page_size, shared};
    return table->published + shared;
}

bool kv_pool_grow(struct kv_pool *pool, struct page_table *table, int length) {
    int needed = DIV_UP(length, pool->page_size);
    if (needed - table->count > kv_pool_available(pool)) return false;
    while (table->count < needed) table->pages[table->count++] = take_page(pool);
    return true;
}

static void publish_page(struct kv_pool *pool, int32_t *own, const struct page_key *key) {
    if (in_tree(pool, *own)) page_tree_remove(&pool->tree, *own); /* it has grown since */
    int shared;
    int32_t twin = page_tree_closest(&pool->tree, key, &shared);
    if (shared == pool->page_size) {
        hold(pool, twin);
        let_go(pool, *own);
        *own = twin;
    } else if (shared < key->count) {
        int32_t outgrown = page_tree_insert(&pool->tree, *own, key);
        if (outgrown != NO_PAGE && pool->states[outgrown].holders == 0) evict(pool, outgrown);
    }
}

void kv_pool_publish(struct kv_pool *pool, struct page_table *table, const struct prefix *computed) {
    if (computed->length <= table->published) return;
    for (int i = table->published / pool->page_size; i * pool->page_size < computed->length; i++) {
        const struct page_key key =
            key_at(pool, computed, i * pool->page_size, i ? table->pages[i - 1] : NO_PAGE);
        publish_page(pool, &table->pages[i], &key);
    }
    table->published = computed->length;
}

void kv_pool_release(struct kv_pool *pool, struct page_table *table) {
    while (table->count > 0) let_go(pool, table->pages[--table->count]);
    table->published = 0;
}

void kv_pool_flush(struct kv_pool *pool, const struct cache_scope *scope) {
    for (int32_t page = pool->oldest_idle, newer; page != NO_PAGE; page = newer) {
        newer = pool->states[page].newer;
        if (!scope || memcmp(scope, &pool->tree.nodes[page].scope, sizeof *scope) == 0) evict(pool, page);
    }
}

void kv_pool_audit_table(struct kv_pool *pool, const struct page_table *table) {
    for (int i = 0; i < table->count; i++) pool->states[table->pages[i]].audited_holders++;
}

static bool audit_holders(struct kv_pool *pool, int *held, int *cached, ud_error *error) {
    bool sound = true;
    for (int32_t page = 0; page < pool->first_fresh; page++) {
        struct page_state *state = &pool->states[page];
        int32_t parent = in_tree(pool, page) ? pool->tree.nodes[page].parent : NO_PAGE;
        if (state->holders != state->audited_holders)
            sound = FAIL(error, UD_ERR_INTERNAL, "page %d counts %d holders but has %d", page, state->holders,
                         state->audited_holders);
        if (state->holders > 1 && pool->tree.nodes[page].token_count < pool->page_size)
            sound = FAIL(error, UD_ERR_INTERNAL, "page %d is shared but not full", page);
        if (parent != NO_PAGE && pool->states[parent].holders < state->holders)
            sound = FAIL(error, UD_ERR_INTERNAL, "page %d is held without its parent %d", page, parent);
        *held += state->holders > 0;
        *cached += in_tree(pool, page);
        state->audited_holders = 0;
    }
    return sound;
}

/* The length of a list of unheld pages, or -1 if it holds any that do not belong. */
static int audit_list(const struct kv_pool *pool, int32_t page, bool cached) {
    int count = 0;
    for (; page != NO_PAGE; page = pool->states[page].older)
        if (pool->states[page].holders != 0 || in_tree(pool, page) != cached || ++count > pool->pages)
            return -1;
    return count;
}

bool kv_pool_audit(struct kv_pool *pool, ud_error *error) {
    int held = 0, cached = 0, reached;
    if (!audit_holders(pool, &held, &cached, error) ||
        !page_tree_audit(&pool->tree, pool->first_fresh, &reached, error))
        return false;
    if (reached != cached)
        return FAIL(error, UD_ERR_INTERNAL, "%d pages are cached but %d are in the tree", cached, reached);
    int idle = audit_list(pool, pool->newest_idle, true);
    int unused = audit_list(pool, pool->last_freed, false) + pool->pages - pool->first_fresh;
    if (idle != pool->idle_count || unused != pool->free_count || held + idle + unused != pool->pages)
        return FAIL(error, UD_ERR_INTERNAL, "%d held, %d idle and %d free pages do not make a pool of %d",
                    held, idle, unused, pool->pages);
    return true;
}
