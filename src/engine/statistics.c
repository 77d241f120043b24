#include "engine/statistics.h"

#include "base/macros.h"

const double latency_bounds[LATENCY_BUCKETS] = {0.001, 0.002, 0.004, 0.008, 0.015, 0.025, 0.04, 0.06,
                                                0.1,   0.2,   0.4,   0.6,   1,     2,     4,    6,
                                                10,    20,    40,    60,    100,   200,   600,  1800};

void latency_record(struct latency_histogram *histogram, double seconds) {
    int bucket = 0;
    while (bucket < LATENCY_BUCKETS && seconds > latency_bounds[bucket]) bucket++;
    histogram->counts[bucket]++;
    histogram->sum += seconds;
}

static void add_histogram(struct latency_histogram *histogram, const struct latency_histogram *more) {
    for (size_t i = 0; i < COUNT_OF(more->counts); i++) histogram->counts[i] += more->counts[i];
    histogram->sum += more->sum;
}

static void add_traffic(struct traffic_totals *traffic, const struct traffic_totals *more) {
    traffic->requests += more->requests;
    traffic->prompt_tokens += more->prompt_tokens;
    traffic->generated_tokens += more->generated_tokens;
    add_histogram(&traffic->request_latency, &more->request_latency);
    add_histogram(&traffic->first_token_latency, &more->first_token_latency);
}

void totals_add(struct engine_totals *totals, const struct engine_totals *more) {
    add_traffic(&totals->whole, &more->whole);
    add_traffic(&totals->streamed, &more->streamed);
    totals->aborted_requests += more->aborted_requests;
    totals->retractions += more->retractions;
    totals->steps += more->steps;
    totals->overlapped_steps += more->overlapped_steps;
    totals->most_steps_in_flight = MAX(totals->most_steps_in_flight, more->most_steps_in_flight);
    totals->draft_rounds += more->draft_rounds;
    totals->proposed_drafts += more->proposed_drafts;
    totals->accepted_drafts += more->accepted_drafts;
    totals->admitted_tokens += more->admitted_tokens;
    totals->cached_tokens += more->cached_tokens;
    totals->encoded_pictures += more->encoded_pictures;
    add_histogram(&totals->queue_latency, &more->queue_latency);
    add_histogram(&totals->inter_token_latency, &more->inter_token_latency);
}

void totals_add_step(struct engine_totals *totals, int in_flight) {
    totals->steps++;
    totals->overlapped_steps += in_flight > 1;
    totals->most_steps_in_flight = MAX(totals->most_steps_in_flight, (uint64_t)in_flight);
}

static struct traffic_totals *traffic_of(struct engine_totals *totals, const ud_request *request) {
    return request->stream_interval == INT32_MAX ? &totals->whole : &totals->streamed;
}

void totals_add_admission(struct engine_totals *totals, int prompt_tokens, int cached_tokens, double waited) {
    totals->admitted_tokens += prompt_tokens;
    totals->cached_tokens += cached_tokens;
    latency_record(&totals->queue_latency, waited);
}

void totals_add_token(struct engine_totals *totals, const ud_request *request, bool first, double seconds) {
    struct traffic_totals *traffic = traffic_of(totals, request);
    traffic->generated_tokens++;
    latency_record(first ? &traffic->first_token_latency : &totals->inter_token_latency, seconds);
}

void totals_add_request(struct engine_totals *totals, const ud_request *request, bool aborted,
                        double seconds) {
    struct traffic_totals *traffic = traffic_of(totals, request);
    totals->aborted_requests += aborted;
    traffic->requests++;
    traffic->prompt_tokens += request->prompt_length;
    latency_record(&traffic->request_latency, seconds);
}
