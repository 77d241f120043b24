/* Times prefill and decode through the engine, and sets them against the machine's measured limits. */
#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"
#include "cli/command.h"
#include "comm/comm.h"
#include "engine/engine.h"

enum { MAX_RUNS = 1000, MAX_BATCH = 4096, WARM_UP_TOKENS = 16 };

struct bench_options {
    int64_t input_len, output_len, batch_size, runs;
    bool json;
};

#define OPTION(field) FLAG_FIELD(struct bench_options, field)

/* clang-format off */
static const struct flag flags[] = {
    {"input-len", "Benchmark", FLAG_INTEGER, OPTION(input_len), .initial = "512", .min = 1, .max = INT32_MAX,
     .help = "Random tokens in each prompt."},
    {"output-len", "Benchmark", FLAG_INTEGER, OPTION(output_len), .initial = "64", .min = 2, .max = INT32_MAX,
     .help = "Tokens to generate after each prompt."},
    {"batch-size", "Benchmark", FLAG_INTEGER, OPTION(batch_size), .initial = "1", .min = 1, .max = MAX_BATCH,
     .help = "Requests at once."},
    {"runs", "Benchmark", FLAG_INTEGER, OPTION(runs), .initial = "5", .min = 1, .max = MAX_RUNS,
     .help = "Repetitions, of which the median is reported."},
    {"json", "Benchmark", FLAG_SWITCH, OPTION(json), .help = "Print one JSON object instead of a table."},
};
/* clang-format on */

/* Tokens a second in each run, and what one step of that many tokens takes. */
struct phase {
    const char *name;
    double tokens;
    struct engine_work work;
    double rates[MAX_RUNS];
};

struct bench {
    ud_engine *engine;
    struct bench_options options;
    int32_t *prompt;
    struct comm_counters traffic; /* rank 0's, in all the steps of one decode but the first */
    ud_generation *generations[MAX_BATCH];
};

/* The same prompts each time. Each has a salt of its own, so that they share nothing with each other. */
static bool submit_batch(struct bench *bench, int input_len, int output_len, ud_error *error) {
    ud_request request = UD_REQUEST_INIT;
    request.prompt = bench->prompt;
    request.prompt_length = input_len;
    request.max_new_tokens = output_len;
    request.temperature = 0;
    request.ignore_eos = true;
    request.stream_interval = 1;
    for (int i = 0; i < bench->options.batch_size; i++) {
        request.cache_salt = (ud_text){(const char *)&i, sizeof i};
        for (int at = 0; at < input_len; at++)
            bench->prompt[at] =
                (int32_t)(random_at(random_at(0, i), at) % engine_info(bench->engine)->vocab_size);
        if (!(bench->generations[i] = ud_generate(bench->engine, &request, error))) return false;
    }
    return true;
}

/* Reads one output of each request, or all that are left. */
static bool await_batch(struct bench *bench, bool to_the_end, ud_error *error) {
    for (int i = 0; i < bench->options.batch_size; i++) {
        for (const ud_output *output; (output = ud_generation_next(bench->generations[i], UD_WAIT));) {
            if (output->error) return FAIL(error, output->error->status, "%s", output->error->message);
            if (!to_the_end) break;
        }
    }
    return true;
}

static void free_batch(struct bench *bench) {
    for (int i = 0; i < bench->options.batch_size; i++) {
        ud_generation_free(bench->generations[i]);
        bench->generations[i] = NULL;
    }
}

static bool time_prefill(struct bench *bench, int input_len, double *rate, ud_error *error) {
    ud_engine_flush_cache(bench->engine);
    const double start = clock_seconds();
    bool ran = submit_batch(bench, input_len, 1, error) && await_batch(bench, true, error);
    *rate = (double)bench->options.batch_size * input_len / (clock_seconds() - start);
    free_batch(bench);
    return ran;
}

/* The prompts are cached by now, so the whole batch decodes together. A first token belongs to prefill. */
static bool time_decode(struct bench *bench, double *rate, ud_error *error) {
    const struct bench_options *options = &bench->options;
    double start = clock_seconds();
    bool ran = submit_batch(bench, (int)options->input_len, (int)options->output_len, error) &&
               await_batch(bench, false, error);
    const double all_started = clock_seconds();
    const struct engine_load before = engine_load(bench->engine);
    ran = ran && await_batch(bench, true, error);
    const struct engine_load after = engine_load(bench->engine);
    uint64_t tokens = totals_generated(&after.totals) - totals_generated(&before.totals);
    /* A tiny model can finish before this thread wakes. All its tokens then count, over the whole time. */
    if (tokens) start = all_started;
    *rate = (double)(tokens ? tokens : (uint64_t)(options->batch_size * options->output_len)) /
            (clock_seconds() - start);
    free_batch(bench);
    return ran;
}

static uint64_t less(uint64_t a, uint64_t b) {
    return a > b ? a - b : 0;
}

static struct comm_counters counters_less(struct comm_counters a, struct comm_counters b) {
    return (struct comm_counters){less(a.collectives, b.collectives),
                                  less(a.collective_bytes, b.collective_bytes), less(a.messages, b.messages),
                                  less(a.message_bytes, b.message_bytes)};
}

static bool count_traffic(struct bench *bench, int output_len, struct comm_counters *sent, ud_error *error) {
    struct comm_world *world = engine_world(bench->engine);
    const struct comm_counters before = comm_world_counters(world);
    const bool ran = submit_batch(bench, (int)bench->options.input_len, output_len, error) &&
                     await_batch(bench, true, error);
    *sent = counters_less(comm_world_counters(world), before);
    free_batch(bench);
    return ran;
}

static bool measure_traffic(struct bench *bench, ud_error *error) {
    struct comm_counters first, all;
    if (!count_traffic(bench, 1, &first, error) ||
        !count_traffic(bench, (int)bench->options.output_len, &all, error))
        return false;
    bench->traffic = counters_less(all, first);
    return true;
}

static void print_ranks(const struct bench *bench) {
    const struct engine_info *info = engine_info(bench->engine);
    const bool json = bench->options.json;
    fputs(json ? ", \"rank_weight_bytes\": [" : "\nMB of weights on each rank: ", stdout);
    for (int rank = 0; rank < info->ranks; rank++)
        printf("%s%.0f", rank ? ", " : "", info->rank_weight_bytes[rank] / (json ? 1 : 1e6));
    fputs(json ? "]" : "\n", stdout);
    const double tokens = (double)(bench->options.batch_size * (bench->options.output_len - 1));
    const struct comm_counters *sent = &bench->traffic;
    printf(
        json
            ? ", \"sent_per_token\": {\"collectives\": %.2f, \"collective_bytes\": %.2f, \"messages\": %.2f, "
              "\"message_bytes\": %.2f}"
            : "rank 0 sends, for each decoded token: %.1f collectives of %.0f bytes in all, and %.1f "
              "messages "
              "of %.0f\n",
        (double)sent->collectives / tokens, (double)sent->collective_bytes / tokens,
        (double)sent->messages / tokens, (double)sent->message_bytes / tokens);
}

static int compare_rates(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* A step takes at least as long as its reads, and as its arithmetic. */
static void print_phase(const struct bench_options *options, struct engine_limits per_second,
                        struct phase *phase) {
    const size_t runs = options->runs;
    qsort(phase->rates, runs, sizeof *phase->rates, compare_rates);
    const double median = (phase->rates[(runs - 1) / 2] + phase->rates[runs / 2]) / 2;
    const double limit =
        phase->tokens / MAX(phase->work.bytes / per_second.bytes, phase->work.flops / per_second.flops);
    printf(options->json ? ", \"%s\": {\"tokens_per_second\": %.2f, \"min\": %.2f, \"max\": %.2f, \"limit\": "
                           "%.2f, \"percent\": %.1f"
                         : "%-8s %9.1f %9.1f %9.1f %9.1f %8.0f%%\n",
           phase->name, median, phase->rates[0], phase->rates[runs - 1], limit, 100 * median / limit);
    if (options->json) printf(", \"bytes\": %.0f, \"flops\": %.0f}", phase->work.bytes, phase->work.flops);
}

static void print_report(const struct bench *bench, struct engine_limits per_second, struct phase phases[2]) {
    const struct bench_options *options = &bench->options;
    const struct engine_info *info = engine_info(bench->engine);
    if (options->json) {
        const double growth =
            engine_step_work(bench->engine, 1, 1, 1).bytes - engine_step_work(bench->engine, 1, 0, 1).bytes;
        printf("{\"device\": \"%s (%s)\", \"bytes_per_second\": %.0f, \"flops\": %.0f, "
               "\"sustained_bytes_per_second\": %.0f, \"kv_bytes_per_token\": %.0f",
               info->device, info->device_details, per_second.bytes, per_second.flops,
               per_second.sustained_bytes, growth);
    } else {
        printf("%s in %s, on %s (%s)\n", info->architecture, info->dtype, info->device, info->device_details);
        printf("limits: %.1f GB/s of reading (%.1f sustained), %.0f GOP/s of arithmetic\n",
               per_second.bytes / 1e9, per_second.sustained_bytes / 1e9, per_second.flops / 1e9);
        printf("%d x (%d tokens in, %d out), %d runs\n\n", (int)options->batch_size, (int)options->input_len,
               (int)options->output_len, (int)options->runs);
        printf("%-8s %9s %9s %9s %9s %9s\n", "tokens/s", "median", "min", "max", "limit", "share");
    }
    for (int i = 0; i < 2; i++) print_phase(options, per_second, &phases[i]);
    if (info->ranks > 1) print_ranks(bench);
    if (options->json) puts("}");
}

static bool check_fit(const struct bench *bench, ud_error *error) {
    const struct engine_info *info = engine_info(bench->engine);
    const int64_t length = bench->options.input_len + bench->options.output_len,
                  batch = bench->options.batch_size;
    if (length > info->context_length)
        return FAIL(error, UD_ERR_INVALID,
                    "--input-len and --output-len come to %lld tokens, but the context length is %d",
                    (long long)length, info->context_length);
    if (batch > info->max_running_requests ||
        batch * ROUND_UP(length, info->page_size) > info->max_total_tokens)
        return FAIL(error, UD_ERR_INVALID,
                    "--batch-size %d of %lld tokens cannot run at once; raise --max-running-requests "
                    "(%d) or --max-total-tokens (%lld)",
                    (int)batch, (long long)length, info->max_running_requests,
                    (long long)info->max_total_tokens);
    return true;
}

static bool measure(struct bench *bench, ud_error *error) {
    const struct bench_options *options = &bench->options;
    const int batch = (int)options->batch_size, input_len = (int)options->input_len;
    struct phase phases[2] = {
        {"prefill", (double)batch * input_len, engine_step_work(bench->engine, batch, 0, input_len), {0}},
        {"decode",
         batch,
         engine_step_work(bench->engine, batch, input_len + (int)options->output_len / 2 - 1, 1),
         {0}},
    };
    struct engine_limits per_second;
    bench->prompt = allocate_zeroed(input_len, sizeof *bench->prompt, "the prompt", error);
    bool ran = bench->prompt && engine_measure_limits(bench->engine, &per_second, error) &&
               time_prefill(bench, MIN(input_len, WARM_UP_TOKENS), phases[0].rates, error);
    for (int run = 0; ran && run < options->runs; run++)
        ran = time_prefill(bench, input_len, &phases[0].rates[run], error) &&
              time_decode(bench, &phases[1].rates[run], error);
    ran = ran && (engine_info(bench->engine)->ranks == 1 || measure_traffic(bench, error));
    if (ran) print_report(bench, per_second, phases);
    return ran;
}

static bool run(const struct invocation *invocation, ud_error *error) {
    struct bench bench = {.engine = engine_open(&invocation->settings, error),
                          .options = *(const struct bench_options *)invocation->options};
    bool measured = bench.engine && check_fit(&bench, error) && measure(&bench, error);
    free(bench.prompt);
    ud_engine_close(bench.engine);
    return measured;
}

const struct command bench_command = {
    .name = "bench",
    .summary = "Measure prefill and decode against this machine's limits.",
    .usage = "[MODEL] [FLAGS]",
    .flags = flags,
    .flag_count = COUNT_OF(flags),
    .options_size = sizeof(struct bench_options),
    .run = run,
};
