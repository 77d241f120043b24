/* Who holds which KV page. The pool only keeps the books; the pages' contents are the device's.
 *
 * A page is free, held by one or more sequences, or idle: unheld but still in the tree of cached prefixes.
 * Idle pages are evicted, least recently used first, when no page is free. A sequence holds a whole path from
 * the root and lets go of it from the far end, so the oldest idle page is always a leaf.
 *
 * Sequences share full pages only. One that matches part of a page gets a copy, so matches run to the token.
 */
#pragma once

#include "cache/page_tree.h"

struct kv_pool;

/* A sequence's pages, in order. Its owner provides an array that is long enough. */
struct page_table {
    int32_t *pages;
    int count;
    int published; /* leading tokens that the tree has been told of */
};

struct prefix {
    const struct cache_scope *scope;
    const int32_t *tokens;
    int length;
    const int64_t *keys; /* these stand in for the first tokens, where an id does not say what a row holds */
    int key_count;
};

/* Whether both are at least this long, and the same so far. */
bool prefixes_agree(const struct prefix *a, const struct prefix *b, int length);

/* Slots that the device must copy before the sequence's next rows run. */
struct kv_copy {
    int from_slot, to_slot, count;
};

struct kv_pool *kv_pool_new(int pages, int page_size, ud_error *error);
void kv_pool_free(struct kv_pool *pool);

/* Pages that are free or idle, and those that are idle. */
int kv_pool_available(const struct kv_pool *pool);
int kv_pool_idle(const struct kv_pool *pool);

struct prefix_match {
    int tokens;
    int held_pages; /* of the full pages among them, those that taking would not make any less available */
};

struct prefix_match kv_pool_match(const struct kv_pool *pool, const struct prefix *prefix);

/* Fills an empty table with the longest cached run of the prefix, and returns its length. At least one page
 * beyond the full ones must be available. */
int kv_pool_attach(struct kv_pool *pool, struct page_table *table, const struct prefix *prefix,
                   struct kv_copy *copy);

/* Adds pages until the table covers `length` tokens; or returns false, having added none. */
bool kv_pool_grow(struct kv_pool *pool, struct page_table *table, int length);

/* Offers the KV of the table's leading tokens to other sequences. A full page that the tree already has is
 * swapped for that one, which holds the same bits; or, of a draft head's, nearly so. */
void kv_pool_publish(struct kv_pool *pool, struct page_table *table, const struct prefix *computed);

void kv_pool_release(struct kv_pool *pool, struct page_table *table);

/* Frees the idle pages of one scope, or with NULL of all. */
void kv_pool_flush(struct kv_pool *pool, const struct cache_scope *scope);

/* An audit: count in every table that holds pages, then check the books. It takes time linear in the pool. */
void kv_pool_audit_table(struct kv_pool *pool, const struct page_table *table);
bool kv_pool_audit(struct kv_pool *pool, ud_error *error);
