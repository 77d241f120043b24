/* What the flags of speculative decoding come to. */
#pragma once

#include "settings/settings.h"

enum draft_algorithm { DRAFT_NONE, DRAFT_EAGLE, DRAFT_EAGLE3, DRAFT_STANDALONE, DRAFT_NGRAM };

/* The largest tree. Without an algorithm it is its root alone. */
struct draft_shape {
    enum draft_algorithm algorithm;
    int steps; /* its depth */
    int top_k; /* nodes that a model expands at each step, and children of each */
    int nodes; /* that are verified, the root included */
};

/* Without an algorithm, a round of a constrained request is a chain of forced text, at most this deep. */
enum { MAX_FORCED_DEPTH = 15 };

static inline struct draft_shape draft_chain(int depth) {
    return (struct draft_shape){DRAFT_NONE, depth, 0, depth + 1};
}

/* Of settings that speculation_check has passed. */
struct draft_shape speculation_shape(const struct settings *settings);
bool speculation_check(const struct settings *settings, ud_error *error);

static inline bool draft_has_model(struct draft_shape shape) {
    return shape.algorithm != DRAFT_NONE && shape.algorithm != DRAFT_NGRAM;
}

/* The most rows that one sequence has in a pass, of the target or of the draft. */
static inline int draft_rows(struct draft_shape shape) {
    return MAX(shape.nodes, shape.top_k);
}

static inline int draft_depth(struct draft_shape shape) {
    return MIN(shape.steps, shape.nodes - 1);
}

/* Slots from a round's first row on. It verifies in them, and a model then drafts beyond what was accepted:
 * the old root, the accepted nodes, the new root, and top_k slots for each level that is expanded. */
static inline int draft_room(struct draft_shape shape) {
    const int depth = draft_depth(shape);
    return MAX(shape.nodes, draft_has_model(shape) ? 1 + depth + 1 + (depth - 1) * shape.top_k : 0);
}
