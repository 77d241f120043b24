#include "cache/page_tree.h"

#include <string.h>

#include "base/random.h"

bool page_tree_init(struct page_tree *tree, int pages, int page_size, struct arena *arena, ud_error *error) {
    *tree = (struct page_tree){.page_size = page_size, .roots = NO_PAGE};
    return (tree->nodes = arena_alloc(arena, pages, sizeof *tree->nodes, "the prefix cache", error)) &&
           (tree->keys =
                arena_alloc(arena, pages, page_size * sizeof *tree->keys, "the prefix cache", error));
}

static struct page_key key_of(const struct page_tree *tree, int32_t page) {
    const struct page_node *node = &tree->nodes[page];
    return (struct page_key){
        node->parent,     &node->scope, NULL, node->token_count, tree->keys + (size_t)page * tree->page_size,
        node->token_count};
}

static int64_t key_at(const struct page_key *key, int index) {
    return index < key->key_count || !key->tokens ? key->keys[index] : key->tokens[index];
}

/* Negative if the key sorts before the page, and 0 if they are equal. */
static int compare(const struct page_tree *tree, const struct page_key *key, int32_t page, int *shared) {
    const struct page_key other = key_of(tree, page);
    int order = memcmp(key->scope, other.scope, sizeof *key->scope), at = 0,
        common = MIN(key->count, other.count);
    while (order == 0 && at < common && key_at(key, at) == other.keys[at]) at++;
    *shared = at;
    if (order) return order;
    return at == common ? key->count - other.count : key_at(key, at) < other.keys[at] ? -1 : 1;
}

static uint64_t weight_of(int32_t page) {
    return random_at(0, (uint64_t)page);
}

static int32_t top_child(const struct page_tree *tree, int32_t parent) {
    return parent == NO_PAGE ? tree->roots : tree->nodes[parent].children;
}

int32_t page_tree_closest(const struct page_tree *tree, const struct page_key *key, int *shared) {
    int32_t closest = NO_PAGE;
    *shared = 0;
    for (int32_t page = top_child(tree, key->parent); page != NO_PAGE && *shared < key->count;) {
        int length, order = compare(tree, key, page, &length);
        /* Among equals, a page that the key wholly contains comes first: insertion must find it. */
        if (length > *shared || (length == *shared && length == tree->nodes[page].token_count)) {
            *shared = length;
            closest = page;
        }
        page = order < 0 ? tree->nodes[page].before : tree->nodes[page].after;
    }
    return closest;
}

/* Follows the key down its treap, to the link under which `page` belongs by weight. */
static int32_t *find_link(struct page_tree *tree, const struct page_key *key, int32_t page) {
    int32_t *link = key->parent == NO_PAGE ? &tree->roots : &tree->nodes[key->parent].children;
    for (int shared; *link != NO_PAGE && weight_of(*link) > weight_of(page);)
        link =
            compare(tree, key, *link, &shared) < 0 ? &tree->nodes[*link].before : &tree->nodes[*link].after;
    return link;
}

int32_t page_tree_insert(struct page_tree *tree, int32_t page, const struct page_key *key) {
    int shared;
    int32_t outgrown = page_tree_closest(tree, key, &shared);
    if (outgrown != NO_PAGE && shared < tree->nodes[outgrown].token_count) outgrown = NO_PAGE;
    if (outgrown != NO_PAGE) page_tree_remove(tree, outgrown);

    struct page_node *node = &tree->nodes[page];
    *node = (struct page_node){key->count, key->parent, NO_PAGE, NO_PAGE, NO_PAGE, *key->scope};
    for (int i = 0; i < key->count; i++) tree->keys[(size_t)page * tree->page_size + i] = key_at(key, i);

    /* What hung from the link is parted into the new page's two sides. */
    int32_t *link = find_link(tree, key, page), *before = &node->before, *after = &node->after;
    for (int32_t rest = *link; rest != NO_PAGE;) {
        if (compare(tree, key, rest, &shared) < 0) {
            *after = rest;
            after = &tree->nodes[rest].before;
            rest = *after;
        } else {
            *before = rest;
            before = &tree->nodes[rest].after;
            rest = *before;
        }
    }
    *before = *after = NO_PAGE;
    *link = page;
    return outgrown;
}

void page_tree_remove(struct page_tree *tree, int32_t page) {
    const struct page_key key = key_of(tree, page);
    int32_t *link = find_link(tree, &key, page), before = tree->nodes[page].before,
            after = tree->nodes[page].after;
    while (before != NO_PAGE && after != NO_PAGE) {
        if (weight_of(before) > weight_of(after)) {
            *link = before;
            link = &tree->nodes[before].after;
            before = *link;
        } else {
            *link = after;
            link = &tree->nodes[after].before;
            after = *link;
        }
    }
    *link = before != NO_PAGE ? before : after;
    tree->nodes[page].token_count = 0;
}

struct audit {
    const struct page_tree *tree;
    int pages, reached;
    ud_error *error;
};

/* Walks one treap in order. `*previous` is the sibling before. */
static bool audit_siblings(struct audit *audit, int32_t page, int32_t parent, uint64_t max_weight,
                           int32_t *previous) {
    if (page == NO_PAGE) return true;
    const struct page_tree *tree = audit->tree;
    const struct page_node *node = &tree->nodes[page];
    if (++audit->reached > audit->pages || node->token_count == 0 || node->parent != parent ||
        weight_of(page) > max_weight)
        return FAIL(audit->error, UD_ERR_INTERNAL, "page %d is linked wrongly under page %d", page, parent);
    if (!audit_siblings(audit, node->before, parent, weight_of(page), previous)) return false;
    if (*previous != NO_PAGE) {
        const struct page_key key = key_of(tree, *previous);
        int shared;
        if (compare(tree, &key, page, &shared) >= 0 || shared == key.count)
            return FAIL(audit->error, UD_ERR_INTERNAL,
                        "pages %d and %d are out of order, or one holds the other", *previous, page);
    }
    *previous = page;
    return audit_siblings(audit, node->after, parent, weight_of(page), previous);
}

bool page_tree_audit(const struct page_tree *tree, int pages, int *reached, ud_error *error) {
    struct audit audit = {tree, pages, 0, error};
    for (int32_t parent = NO_PAGE; parent < pages; parent++) {
        if (parent != NO_PAGE && tree->nodes[parent].token_count == 0) continue;
        int32_t top = top_child(tree, parent), previous = NO_PAGE;
        if (parent != NO_PAGE && top != NO_PAGE && tree->nodes[parent].token_count < tree->page_size)
            return FAIL(error, UD_ERR_INTERNAL, "page %d is not full but has children", parent);
        if (!audit_siblings(&audit, top, parent, UINT64_MAX, &previous)) return false;
    }
    *reached = audit.reached;
    return true;
}
