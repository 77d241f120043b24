#include "engine/throughput.h"

static const double RATE_SECONDS = 1;

static double rate_between(struct throughput_mark then, struct throughput_mark now) {
    return (double)(now.generated - then.generated) / (now.time - then.time);
}

static void log_load(const struct throughput *throughput, const struct engine_load *load, int64_t pool_tokens,
                     struct throughput_mark now) {
    const struct throughput_mark then = throughput->log_mark;
    log_line(
        throughput->logger, LOG_INFO,
        "%s%.1f tokens/s generated; %d running, %d queued; KV pool %.1f%% in use, %.1f%% cached; %llu of "
        "%llu new "
        "prompt tokens were cached",
        throughput->label, rate_between(then, now), load->running, load->waiting,
        100.0 * (double)load->used_tokens / (double)pool_tokens,
        100.0 * (double)load->idle_tokens / (double)pool_tokens,
        (unsigned long long)(now.cached - then.cached), (unsigned long long)(now.admitted - then.admitted));
}

void throughput_update(struct throughput *throughput, struct engine_load *load, int64_t pool_tokens,
                       double now) {
    const struct engine_totals *totals = &load->totals;
    const struct throughput_mark mark = {now, totals_generated(totals), totals->admitted_tokens,
                                         totals->cached_tokens};
    if (!throughput->busy) {
        /* Idle time does not count against the rates. */
        throughput->log_mark.time += now - throughput->rate_mark.time;
        throughput->rate_mark = mark;
    }
    throughput->busy = load->running + load->waiting > 0;

    if (now - throughput->rate_mark.time >= RATE_SECONDS || !throughput->busy) {
        throughput->tokens_per_second = throughput->busy ? rate_between(throughput->rate_mark, mark) : 0;
        throughput->rate_mark = mark;
    }
    if (now - throughput->log_mark.time >= throughput->log_interval) {
        log_load(throughput, load, pool_tokens, mark);
        throughput->log_mark = mark;
    }
    load->tokens_per_second = throughput->tokens_per_second;
}
