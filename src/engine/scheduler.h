/* Decides which rows go into each step, and who holds the KV pool. It is used by the engine's thread alone.
 *
 * Every running sequence that is decoding gets its row. Prompts then share a budget of rows, so that a long
 * one is cut into chunks and holds no stream up for more than a step. When the pool runs out, the running
 * sequence that ranks last is retracted: it gives up its pages, and later recomputes what the cache has not
 * kept.
 *
 * In a pipeline, a sequence cannot decode again until its token has come out of the last stage, so the
 * decoding sequences are dealt out among as many steps as there are stages. */
#pragma once

#include "engine/statistics.h"
#include "engine/step.h"

enum schedule_policy { POLICY_FCFS, POLICY_LPM, POLICY_PRIORITY };

struct scheduler_options {
    int pages, page_size;
    int max_running, prefill_rows;
    enum schedule_policy policy;
    bool share_prefixes; /* between requests; the samples of one always do */
    struct draft_shape shape;
    int sequence_pages; /* the most that a step holds for one, which only drafts could pass */
    int stages;         /* that are to be kept busy; 0 is 1 */
    int part;           /* its attention group. All groups' pools are of one size, and lie end to end. */
};

struct scheduler {
    struct scheduler_options options;
    struct kv_pool *pool;
    struct sequence_list waiting; /* in no order */
    struct lineup lineups[LINEUP_KINDS];
    struct sequence_list running; /* by admission */
    int waiting_count, running_count;
    int64_t waiting_tokens;
    uint64_t arrivals;
    struct engine_totals totals;
    ud_generation *to_notify; /* those that were posted to, each with a reference */
    struct buffer text;       /* of the token being delivered */
};

/* scheduler_free is safe either way, and also on a zeroed scheduler. No sequence may be left by then. */
bool scheduler_init(struct scheduler *scheduler, const struct scheduler_options *options, ud_error *error);
void scheduler_free(struct scheduler *scheduler);

/* Takes over a reference to the sequence's generation. */
void scheduler_add(struct scheduler *scheduler, struct sequence *sequence);

/* Adds to a step, after any earlier attention groups. It adds nothing if nothing can run until another step
 * completes. */
void scheduler_plan(struct scheduler *scheduler, struct step *step);

/* Records that the KV of a sequence's first `length` tokens is there, and lets others share it. */
void scheduler_computed(struct scheduler *scheduler, struct sequence *sequence, int length);

/* Records whether a generation has all the features that it needs to start. */
void scheduler_set_has_features(struct scheduler *scheduler, ud_generation *generation, bool has_features);

/* Records that a round gave this many tokens beyond the one that was planned. */
void scheduler_accepted(struct sequence *sequence, int guesses);

/* Takes a sequence off the lists and frees its pages. The reference stays with the caller. */
void scheduler_remove(struct scheduler *scheduler, struct sequence *sequence);

/* After a generation's last sequence has ended: frees what was cached for its samples alone. */
void scheduler_forget(struct scheduler *scheduler, const ud_generation *generation);

bool scheduler_audit(struct scheduler *scheduler, ud_error *error);
