/* One sequence's part in a step, as speculation sees it. */
#pragma once

#include "device/batch.h"
#include "speculate/ngram.h"
#include "speculate/odds.h"

/* What lasts from one step to the next. It is the runner thread's. */
struct draft_state {
    struct draft_tree tree; /* with room for the largest */
    int root_index;         /* in the sequence; the tree is stale unless the next round starts there */
    int rounds;             /* so far */
    struct sequence_odds odds;
    struct ngram_reader reader;
};

struct round {
    struct draft_state *state;
    struct constraint *constraint; /* or NULL */
    const struct cache_scope *scope;
    const int32_t *tokens, *pages;
    int capacity;   /* indices that the pages cover */
    int max_length; /* of the sequence */
    int start;      /* the index of its first row */
    bool decodes;   /* that row is the sequence's last token, and the root of `verified` */
    struct draft_tree verified;
    int first_forced; /* the nodes from here on are the grammar's, and not the drafter's */

    /* Filled in by the runner. */
    int first_row; /* in the target's batch */
    int kept;      /* rows from `start` whose KV stays, and whose next token is known */
    int leaf;      /* the last node that was accepted */
    bool goes_on;  /* it will decode in the next step */
};

/* What its pages and its sequence's length leave room to verify. */
static inline struct tree_limits round_limits(const struct round *round, float least_chance) {
    return (struct tree_limits){round->capacity - round->start, round->max_length - round->start - 2,
                                least_chance};
}

/* The index of the last token, which no model has seen yet. */
static inline int round_end(const struct round *round) {
    return round->start + round->kept;
}
