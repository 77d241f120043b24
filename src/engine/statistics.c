#include "engine/statistics.h"

const double latency_bounds[LATENCY_BUCKETS] = {0.001, 0.002, 0.004, 0.008, 0.015, 0.025, 0.04, 0.06,
                                                0.1,   0.2,   0.4,   0.6,   1,     2,     4,    6,
                                                10,    20,    40,    60,    100,   200,   600,  1800};

static void record(struct latency_histogram *histogram, double seconds) {
    int bucket = 0;
    while (bucket < LATENCY_BUCKETS && seconds > latency_bounds[bucket]) bucket++;
    histogram->counts[bucket]++;
    histogram->sum += seconds;
}

static struct traffic_totals *traffic_of(struct engine_totals *totals, const ud_request *request) {
    return request->stream_interval == INT32_MAX ? &totals->whole : &totals->streamed;
}

void totals_add_admission(struct engine_totals *totals, int prompt_tokens, int cached_tokens, double waited) {
    totals->admitted_tokens += prompt_tokens;
    totals->cached_tokens += cached_tokens;
    record(&totals->queue_latency, waited);
}

void totals_add_token(struct engine_totals *totals, const ud_request *request, bool first, double seconds) {
    struct traffic_totals *traffic = traffic_of(totals, request);
    traffic->generated_tokens++;
    record(first ? &traffic->first_token_latency : &totals->inter_token_latency, seconds);
}

void totals_add_request(struct engine_totals *totals, const ud_request *request, bool aborted,
                        double seconds) {
    struct traffic_totals *traffic = traffic_of(totals, request);
    totals->aborted_requests += aborted;
    traffic->requests++;
    traffic->prompt_tokens += request->prompt_length;
    record(&traffic->request_latency, seconds);
}
