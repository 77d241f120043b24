/* What an engine has done since it started. */
#pragma once

#include "updraft/updraft.h"

enum { LATENCY_BUCKETS = 24 };

/* Upper bounds in seconds, ascending. */
extern const double latency_bounds[LATENCY_BUCKETS];

struct latency_histogram {
    uint64_t counts[LATENCY_BUCKETS + 1]; /* not cumulative; the last is beyond every bound */
    double sum;
};

/* Of the requests that are streamed, or of those that are not. */
struct traffic_totals {
    uint64_t requests, prompt_tokens, generated_tokens;
    struct latency_histogram request_latency, first_token_latency;
};

struct engine_totals {
    struct traffic_totals whole, streamed;
    uint64_t aborted_requests, retractions, steps;
    uint64_t overlapped_steps, most_steps_in_flight; /* the first began before an earlier one had ended */
    uint64_t draft_rounds, proposed_drafts, accepted_drafts;
    uint64_t admitted_tokens, cached_tokens; /* of prompts, counted as each starts to run */
    uint64_t encoded_pictures;
    struct latency_histogram queue_latency, inter_token_latency;
};

/* Of constraints, which all dp ranks share. */
struct grammar_totals {
    uint64_t requests, cache_hits, refusals;
    int waiting; /* requests that are compiling theirs, or waiting to */
    struct latency_histogram compile_latency;
};

void latency_record(struct latency_histogram *histogram, double seconds);

/* Of another replica or attention group. */
void totals_add(struct engine_totals *totals, const struct engine_totals *more);

void totals_add_step(struct engine_totals *totals, int in_flight);
void totals_add_admission(struct engine_totals *totals, int prompt_tokens, int cached_tokens, double waited);

/* `seconds` is since the request arrived for a sample's first token, and otherwise since its last. */
void totals_add_token(struct engine_totals *totals, const ud_request *request, bool first, double seconds);
void totals_add_request(struct engine_totals *totals, const ud_request *request, bool aborted,
                        double seconds);

static inline uint64_t totals_generated(const struct engine_totals *totals) {
    return totals->whole.generated_tokens + totals->streamed.generated_tokens;
}

static inline double totals_cache_hit_rate(const struct engine_totals *totals) {
    return totals->admitted_tokens ? (double)totals->cached_tokens / (double)totals->admitted_tokens : 0;
}

/* 0 before the first round. */
static inline double totals_tokens_per_round(const struct engine_totals *totals) {
    return totals->draft_rounds ? 1 + (double)totals->accepted_drafts / (double)totals->draft_rounds : 0;
}
