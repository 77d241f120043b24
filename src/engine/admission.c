#include "engine/admission.h"

#include "engine/vision/queue.h"

enum {
    /* Admission leaves every sequence room for this many more tokens, so that retraction stays rare. */
    HEADROOM_TOKENS = 64,
    /* A prompt waits for another's prefill if that saves it this many rows. */
    WORTH_WAITING_TOKENS = 32,
    /* Matching costs time, so lpm looks this far down the queue. */
    LPM_WINDOW = 128,
};

/* Whether a running sequence is about to publish much more of this one's prefix than the cache has now. */
static bool prefix_is_coming(const struct scheduler *scheduler, const struct sequence *sequence) {
    const struct prefix prefix = reusable_prefix(sequence);
    const struct sequence *other;
    int wanted = -1;
    TAILQ_FOREACH(other, &scheduler->running, link) {
        if (other->known - other->table.published < WORTH_WAITING_TOKENS) continue;
        if (wanted < 0) wanted = kv_pool_match(scheduler->pool, &prefix).tokens + WORTH_WAITING_TOKENS;
        const struct prefix coming = sequence_prefix(other, other->known);
        if (prefixes_agree(&prefix, &coming, wanted)) return true;
    }
    return false;
}

/* A retracted sequence may still have a token on its way, and later samples reuse the first one's prefill. */
static bool is_eligible(const struct sequence *sequence) {
    const ud_generation *generation = sequence->generation;
    return sequence->steps_in_flight == 0 && (sequence->sample == 0 || generation->prompt_computed) &&
           (generation->has_features || generation->request.prompt.picture_count == 0);
}

/* Samples that wait for their prompt lie together in the queue, and are passed in one go. */
static struct sequence *eligible_from(struct sequence *sequence) {
    for (; sequence && !is_eligible(sequence); sequence = TAILQ_NEXT(sequence, link))
        if (!sequence->generation->prompt_computed)
            sequence = &sequence->generation->sequences[sequence_request(sequence)->n - 1];
    return sequence;
}

static int64_t merit(const struct scheduler *scheduler, const struct sequence *sequence) {
    if (scheduler->options.policy == POLICY_PRIORITY) return sequence_request(sequence)->priority;
    const struct prefix prefix = reusable_prefix(sequence);
    return kv_pool_match(scheduler->pool, &prefix).tokens;
}

static struct sequence *choose(const struct scheduler *scheduler) {
    const enum schedule_policy policy = scheduler->options.policy;
    struct sequence *best = NULL;
    int64_t best_merit = INT64_MIN;
    int considered = 0;
    for (struct sequence *sequence = eligible_from(TAILQ_FIRST(&scheduler->waiting)); sequence;
         sequence = eligible_from(TAILQ_NEXT(sequence, link))) {
        if (policy == POLICY_FCFS || sequence->retractions > 0 || sequence->overtaken >= MAX_OVERTAKES)
            return sequence;
        if (policy == POLICY_LPM && ++considered > LPM_WINDOW) break;
        int64_t own_merit = merit(scheduler, sequence);
        if (own_merit > best_merit) {
            best = sequence;
            best_merit = own_merit;
        }
    }
    return best;
}

static int pages_with_headroom(const struct scheduler *scheduler, const struct sequence *sequence) {
    return DIV_UP(MIN(sequence->length + HEADROOM_TOKENS, sequence_max_length(sequence)),
                  scheduler->options.page_size);
}

static bool fits(const struct scheduler *scheduler, const struct sequence *sequence) {
    const struct prefix prefix = reusable_prefix(sequence);
    int64_t needed =
        pages_with_headroom(scheduler, sequence) - kv_pool_match(scheduler->pool, &prefix).held_pages;
    const struct sequence *other;
    TAILQ_FOREACH(other, &scheduler->running, link)
    needed += MAX(pages_with_headroom(scheduler, other) - other->table.count, 0);
    return needed <= kv_pool_available(scheduler->pool);
}

struct sequence *admission_next(struct scheduler *scheduler) {
    if (scheduler->running_count >= scheduler->options.max_running) return NULL;
    struct sequence *chosen = choose(scheduler);
    while (chosen && !encoding_is_complete(scheduler, chosen)) chosen = choose(scheduler);
    if (!chosen || !fits(scheduler, chosen) || prefix_is_coming(scheduler, chosen)) return NULL;
    struct sequence *oldest = eligible_from(TAILQ_FIRST(&scheduler->waiting));
    oldest->overtaken += oldest != chosen;
    return chosen;
}
