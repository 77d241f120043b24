#include "speculate/tree.h"

void tree_reset(struct draft_tree *tree, int32_t token) {
    tree->nodes[0] = (struct draft_node){
        .token = token, .parent = -1, .confidence = 1, .chance = 1, .output = -1, .slot = -1};
    tree->count = 1;
}

int tree_child(const struct draft_tree *tree, int node, int32_t token) {
    for (int child = node + 1; child < tree->count; child++)
        if (tree->nodes[child].parent == node && tree->nodes[child].token == token) return child;
    return -1;
}

bool tree_is_chain(const struct draft_tree *tree) {
    for (int node = 1; node < tree->count; node++)
        if (tree->nodes[node].parent != node - 1) return false;
    return true;
}

/* Always a leaf. */
static int least_likely(const struct draft_tree *tree) {
    int least = tree->count - 1;
    for (int node = least - 1; node > 0; node--)
        if (tree->nodes[node].chance < tree->nodes[least].chance) least = node;
    return least;
}

static void remove_leaf(struct draft_tree *tree, int leaf) {
    tree->count--;
    for (int node = leaf; node < tree->count; node++) {
        tree->nodes[node] = tree->nodes[node + 1];
        tree->nodes[node].parent -= tree->nodes[node].parent > leaf;
    }
}

void tree_offer(struct draft_tree *tree, int capacity, struct draft_node node) {
    if (tree->count == capacity) {
        const int least = least_likely(tree);
        if (!(node.chance > tree->nodes[least].chance)) return;
        remove_leaf(tree, least);
        node.parent -= node.parent > least;
    }
    tree->nodes[tree->count++] = node;
}

static void copy_branch(const struct draft_tree *tree, int node, int new_parent, struct tree_limits limits,
                        struct draft_tree *out) {
    const int copy = out->count++;
    out->nodes[copy] = tree->nodes[node];
    out->nodes[copy].parent = new_parent;
    for (int child = node + 1; child < tree->count; child++) {
        const struct draft_node *guess = &tree->nodes[child];
        if (guess->parent == node && guess->depth <= limits.depth && guess->chance >= limits.least_chance)
            copy_branch(tree, child, copy, limits, out);
    }
}

void tree_select(const struct draft_tree *tree, struct tree_limits limits, struct draft_tree *out) {
    out->count = 0;
    copy_branch(tree, 0, -1, limits, out);
    while (out->count > limits.nodes) remove_leaf(out, least_likely(out));
}
