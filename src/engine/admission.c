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

/* A retracted sequence may still have a token on its way. */
static struct sequence *next_eligible(const struct scheduler *scheduler, enum lineup_kind kind,
                                      const struct sequence *previous) {
    struct sequence *next = lineup_next(&scheduler->lineups[kind], previous);
    while (next && next->steps_in_flight > 0) next = lineup_next(&scheduler->lineups[kind], next);
    return next;
}

static struct sequence *longest_match(const struct scheduler *scheduler, struct sequence *sequence) {
    struct sequence *best = NULL;
    int most_tokens = -1;
    for (int i = 0; sequence && i < LPM_WINDOW;
         i++, sequence = next_eligible(scheduler, READY_BY_ARRIVAL, sequence)) {
        if (sequence->retractions > 0) return sequence;
        const struct prefix prefix = reusable_prefix(sequence);
        const int tokens = kv_pool_match(scheduler->pool, &prefix).tokens;
        if (tokens > most_tokens) {
            best = sequence;
            most_tokens = tokens;
        }
    }
    return best;
}

static struct sequence *choose(const struct scheduler *scheduler) {
    const enum schedule_policy policy = scheduler->options.policy;
    struct sequence *oldest = next_eligible(scheduler, READY_BY_ARRIVAL, NULL);
    if (!oldest || policy == POLICY_FCFS || oldest->overtaken >= MAX_OVERTAKES) return oldest;
    return policy == POLICY_LPM ? longest_match(scheduler, oldest)
                                : next_eligible(scheduler, READY_BY_PRIORITY, NULL);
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
    struct sequence *oldest = next_eligible(scheduler, READY_BY_ARRIVAL, NULL);
    oldest->overtaken += oldest != chosen;
    return chosen;
}
