/* One forward pass as the scheduler plans it and the runner fills it in. A step owns copies of its page
 * tables, so the scheduler may move pages around while it runs. Steps run in the order planned, so a page
 * that was released can go into the next plan at once. */
#pragma once

#include "engine/generation.h"

/* The logits of row `index` score the next prompt token, or draw a new one. */
struct step_output {
    int index;
    struct token_scores scores;
    bool failed;
};

/* Consecutive rows of one sequence. */
struct step_entry {
    struct sequence *sequence;
    int start, count;
    int32_t *pages;
    int page_count;
    struct kv_copy copy;
    struct step_output *outputs; /* those of its last rows */
    int output_count;

    /* A round of speculation is planned as one row, with outputs for the deepest tree. The runner then sets
     * the start, and both counts, to what was accepted. */
    bool speculates;
    int depth;   /* of that tree */
    int guesses; /* that it verified */

    /* The runner's. */
    bool skipped;                              /* the sequence was over before the step began */
    struct round *round;                       /* with a drafter, or if it speculates */
    int first_number, next_number, end_number; /* of its outputs, among the batch's */
};

struct step {
    struct step_entry *entries;
    struct step_output *outputs;
    int entry_count, output_count, row_count;

    /* What the entries and outputs point into, and how much of each is taken. */
    int32_t *pages, *top_tokens;
    float *logprobs;
    size_t page_count, top_count, logprob_count;

    bool cache_flushed; /* since the step before */

    struct encoding_task *tasks; /* one for each image encoder; see vision/queue.h */
    bool encodes;                /* some of them are set, so the step may have no entries */

    /* The runner's. */
    struct round *rounds;
    struct draft_node *nodes; /* of their trees: one for each row */
    int round_count, node_count;
    int computed_count; /* outputs of the batch */
    bool launched;      /* some entry was not skipped */
    bool picked;        /* it gives tokens, and not logits */
    int in_flight;      /* steps that were launched and not finished, once this one was launched */

    bool failed; /* as a whole */
    ud_error error;
};

struct step_bounds {
    int sequences, rows;
    int page_size, sequence_pages;
    int pages; /* in the pool */
};

/* Of a step that serves this many pools, each with the given bounds. */
struct step_bounds step_bounds_times(struct step_bounds bounds, int pools);

bool step_reserve(struct step *step, const struct step_bounds *bounds, struct arena *arena, ud_error *error);
void step_clear(struct step *step);

/* Plans the sequence's next `count` rows, for which it has the pages. With a draft of some depth, a decode is
 * a round. */
void step_add(struct step *step, struct sequence *sequence, int count, int draft_depth, struct kv_copy copy);

/* Renumbers the pages of the entries from `first_entry` on, whose pool is not the step's first. */
void step_shift_pages(struct step *step, int first_entry, int pages, int page_size);

/* Whether an output draws a token, rather than scoring one of the prompt. */
static inline bool output_draws(const struct step_output *output, const struct sequence *sequence) {
    return output->index + 1 >= (int)sequence_request(sequence)->prompt_length;
}
