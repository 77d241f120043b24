/* /metrics in Prometheus's text format, with SGLang's names and labels. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "server/routes.h"

/* One series. Rows that share a name are adjacent, and only the first has help. */
struct metric {
    const char *name, *labels, *help;
    enum { GAUGE, COUNTER, HISTOGRAM } type;
    double value;
    const struct latency_histogram *histogram;
};

#define RANKS ",tp_rank=\"0\",pp_rank=\"0\",moe_ep_rank=\"0\""
#define WHOLE ",is_streaming=\"false\""
#define STREAMED ",is_streaming=\"true\""

#define GAUGE_OF(number) .type = GAUGE, .value = (double)(number)
#define COUNTER_OF(number) .type = COUNTER, .value = (double)(number)
#define HISTOGRAM_OF(latencies) .type = HISTOGRAM, .histogram = &(latencies)

static void append_label_value(struct buffer *out, const char *text) {
    for (; *text; text++) {
        if (strchr("\\\"\n", *text)) buffer_append_byte(out, '\\');
        buffer_append_byte(out, *text == '\n' ? 'n' : *text);
    }
}

/* Leaves the labels open. */
static void begin_sample(struct buffer *out, const struct metric *metric, const char *suffix,
                         const char *model) {
    buffer_printf(out, "sglang:%s%s{model_name=\"", metric->name, suffix);
    append_label_value(out, model);
    buffer_printf(out, "\",engine_type=\"unified\"%s", metric->labels);
}

static void write_sample(struct buffer *out, const struct metric *metric, const char *suffix,
                         const char *model, double value) {
    begin_sample(out, metric, suffix, model);
    buffer_printf(out, "} %.15g\n", value);
}

static void write_histogram(struct buffer *out, const struct metric *metric, const char *model) {
    uint64_t count = 0;
    for (int i = 0; i <= LATENCY_BUCKETS; i++) {
        count += metric->histogram->counts[i];
        begin_sample(out, metric, "_bucket", model);
        if (i == LATENCY_BUCKETS)
            buffer_append_string(out, ",le=\"+Inf");
        else /* spelled as SGLang's are, since a query matches a bound as text */
            buffer_printf(out, latency_bounds[i] == (int)latency_bounds[i] ? ",le=\"%.1f" : ",le=\"%g",
                          latency_bounds[i]);
        buffer_printf(out, "\"} %" PRIu64 "\n", count);
    }
    write_sample(out, metric, "_sum", model, metric->histogram->sum);
    write_sample(out, metric, "_count", model, (double)count);
}

static void write_metric(struct buffer *out, const struct metric *metric, const char *model) {
    static const char *const types[] = {[GAUGE] = "gauge", [COUNTER] = "counter", [HISTOGRAM] = "histogram"};
    if (metric->help)
        buffer_printf(out, "# HELP sglang:%s %s\n# TYPE sglang:%s %s\n", metric->name, metric->help,
                      metric->name, types[metric->type]);
    if (metric->type == HISTOGRAM)
        write_histogram(out, metric, model);
    else
        write_sample(out, metric, "", model, metric->value);
}

enum { MAX_METRICS = 48 };

/* Returns how many there are. */
static size_t list_metrics(const struct engine_info *info, const struct engine_load *load,
                           const struct grammar_totals *grammars, struct metric *list) {
    const struct engine_totals *totals = &load->totals;
    const struct traffic_totals *whole = &totals->whole, *streamed = &totals->streamed;
    const struct metric metrics[] = {
        {"num_running_reqs", RANKS, "Samples that are running.", GAUGE_OF(load->running)},
        {"num_queue_reqs", RANKS, "Samples that are waiting.", GAUGE_OF(load->waiting)},
        {"gen_throughput", RANKS, "Tokens generated a second, lately.", GAUGE_OF(load->tokens_per_second)},
        {"cache_hit_rate", RANKS, "Share of all prompt tokens that were cached.",
         GAUGE_OF(totals_cache_hit_rate(totals))},
        {"token_usage", RANKS, "Share of the KV pool that running samples hold.",
         GAUGE_OF((double)load->used_tokens / (double)info->max_total_tokens)},
        {"num_used_tokens", RANKS, "KV tokens that running samples hold.", GAUGE_OF(load->used_tokens)},
        {"kv_evictable_tokens", RANKS, "KV tokens that only the cache holds.", GAUGE_OF(load->idle_tokens)},
        {"kv_available_tokens", RANKS, "KV tokens that are free.",
         GAUGE_OF(info->max_total_tokens - load->used_tokens - load->idle_tokens)},
        {"max_total_num_tokens", RANKS, "Size of the KV pool in tokens.", GAUGE_OF(info->max_total_tokens)},

        {"spec_accept_length", RANKS, "Tokens for each round of speculation so far.",
         GAUGE_OF(totals_tokens_per_round(totals))},
        {"spec_accept_rate", RANKS, "Share of all verified guesses that were accepted.",
         GAUGE_OF((double)totals->accepted_drafts / (double)MAX(totals->proposed_drafts, 1))},

        {"spec_verify_calls_total", "", "Rounds of speculation.", COUNTER_OF(totals->draft_rounds)},
        {"spec_proposed_drafts_total", "", "Guesses that were verified.",
         COUNTER_OF(totals->proposed_drafts)},
        {"spec_correct_drafts_total", "", "Guesses that were accepted.", COUNTER_OF(totals->accepted_drafts)},
        {"encoded_pictures_total", "", "Images and pairs of frames that an encoder has run on.",
         COUNTER_OF(totals->encoded_pictures)},
        {"steps_total", "", "Forward passes of the target.", COUNTER_OF(totals->steps)},
        {"overlapped_steps_total", "", "Those that began before an earlier one had ended.",
         COUNTER_OF(totals->overlapped_steps)},
        {"max_steps_in_flight", "", "The most that were under way at once in one replica.",
         GAUGE_OF(totals->most_steps_in_flight)},
        {"num_requests_total", WHOLE, "Requests that have ended.", COUNTER_OF(whole->requests)},
        {"num_requests_total", STREAMED, COUNTER_OF(streamed->requests)},
        {"prompt_tokens_total", WHOLE, "Prompt tokens of ended requests.", COUNTER_OF(whole->prompt_tokens)},
        {"prompt_tokens_total", STREAMED, COUNTER_OF(streamed->prompt_tokens)},
        {"generation_tokens_total", WHOLE, "Tokens generated.", COUNTER_OF(whole->generated_tokens)},
        {"generation_tokens_total", STREAMED, COUNTER_OF(streamed->generated_tokens)},
        {"cached_tokens_total", ",cache_source=\"device\"", "Prompt tokens that were cached.",
         COUNTER_OF(totals->cached_tokens)},
        {"num_aborted_requests_total", "", "Requests aborted or abandoned.",
         COUNTER_OF(totals->aborted_requests)},
        {"num_retracted_requests_total", RANKS, "Times that a sample gave up its KV pages.",
         COUNTER_OF(totals->retractions)},

        {"num_grammar_total", "", "Requests with a constraint.", COUNTER_OF(grammars->requests)},
        {"num_grammar_cache_hit_total", "", "Those that did not compile it.",
         COUNTER_OF(grammars->cache_hits)},
        {"num_grammar_aborted_total", "", "Those whose constraint did not compile.",
         COUNTER_OF(grammars->refusals)},
        {"num_grammar_queue_reqs", "", "Requests that wait for a grammar.", GAUGE_OF(grammars->waiting)},
        {"grammar_compilation_time_seconds", "", "To compile a grammar.",
         HISTOGRAM_OF(grammars->compile_latency)},

        {"e2e_request_latency_seconds", WHOLE, "From arrival to the end.",
         HISTOGRAM_OF(whole->request_latency)},
        {"e2e_request_latency_seconds", STREAMED, HISTOGRAM_OF(streamed->request_latency)},
        {"time_to_first_token_seconds", WHOLE, "From arrival to a sample's first token.",
         HISTOGRAM_OF(whole->first_token_latency)},
        {"time_to_first_token_seconds", STREAMED, HISTOGRAM_OF(streamed->first_token_latency)},
        {"inter_token_latency_seconds", "", "Between a sample's tokens.",
         HISTOGRAM_OF(totals->inter_token_latency)},
        {"queue_time_seconds", RANKS, "From arrival to admission.", HISTOGRAM_OF(totals->queue_latency)},
    };
    _Static_assert(COUNT_OF(metrics) <= MAX_METRICS, "the list has room");
    memcpy(list, metrics, sizeof metrics);
    return COUNT_OF(metrics);
}

/* As in SGLang, a series that is labelled with ranks comes once for each dp rank. */
static void write_for_each_dp_rank(struct buffer *out, const struct service *service, size_t number) {
    const struct engine_info *info = engine_info(service->engine);
    for (int dp_rank = 0; dp_rank < info->dp_ranks; dp_rank++) {
        const struct engine_load load = engine_load_of(service->engine, dp_rank);
        struct metric metrics[MAX_METRICS], *metric = &metrics[number];
        char labels[sizeof RANKS + 24];
        list_metrics(info, &load, &(struct grammar_totals){0}, metrics);
        snprintf(labels, sizeof labels, RANKS ",dp_rank=\"%d\"", dp_rank);
        metric->labels = labels;
        if (dp_rank > 0) metric->help = NULL;
        write_metric(out, metric, service->model_name);
    }
}

static void write_metrics(struct buffer *out, const struct service *service) {
    const struct engine_info *info = engine_info(service->engine);
    const struct engine_load load = engine_load(service->engine);
    struct metric metrics[MAX_METRICS];
    const struct grammar_totals grammars = engine_grammar_totals(service->engine);
    const size_t count = list_metrics(info, &load, &grammars, metrics);
    for (size_t i = 0; i < count; i++)
        if (info->dp_ranks > 1 && strcmp(metrics[i].labels, RANKS) == 0)
            write_for_each_dp_rank(out, service, i);
        else
            write_metric(out, &metrics[i], service->model_name);
}

void route_metrics(const struct service *service, struct exchange *exchange) {
    if (!service->settings->enable_metrics) {
        exchange_fail(exchange, HTTP_NOTFOUND, "there is no route /metrics without --enable-metrics");
        return;
    }
    struct buffer body = {0};
    write_metrics(&body, service);
    exchange_reply_as(exchange, HTTP_OK, "text/plain; version=0.0.4; charset=utf-8", &body);
    buffer_free(&body);
}
