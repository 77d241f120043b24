/* Times prefill and decode through the engine, and sets them against the machine's measured limits. */
#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"
#include "cli/command.h"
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

/* Tokens a second in each run, and the most that the machine's limits allow. */
struct phase {
    const char *name;
    double rates[MAX_RUNS];
    double limit;
};

struct bench {
    ud_engine *engine;
    struct bench_options options;
    int32_t *prompt;
    uint64_t draws;
    ud_generation *generations[MAX_BATCH];
};

static bool submit_batch(struct bench *bench, int input_len, int output_len, ud_error *error) {
    ud_request request = UD_REQUEST_INIT;
    request.prompt = bench->prompt;
    request.prompt_length = input_len;
    request.max_new_tokens = output_len;
    request.temperature = 0;
    request.ignore_eos = true;
    request.stream_interval = 1;
    request.cache_salt =
        (ud_text){(const char *)&bench->draws, sizeof bench->draws}; /* so nothing is cached */
    for (int i = 0; i < bench->options.batch_size; i++) {
        for (int at = 0; at < input_len; at++)
            bench->prompt[at] =
                (int32_t)(random_at(0, bench->draws++) % engine_info(bench->engine)->vocab_size);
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

/* Prefill lasts until every request has its first token. Decode is what is generated after that. */
static bool run_once(struct bench *bench, int input_len, int output_len, double *prefill, double *decode,
                     ud_error *error) {
    const double start = clock_seconds();
    bool ran = submit_batch(bench, input_len, output_len, error) && await_batch(bench, false, error);
    const double middle = clock_seconds();
    const struct engine_load before = engine_load(bench->engine);
    ran = ran && await_batch(bench, true, error);
    const struct engine_load after = engine_load(bench->engine);
    *prefill = (double)bench->options.batch_size * input_len / (middle - start);
    *decode = (double)(totals_generated(&after.totals) - totals_generated(&before.totals)) /
              (clock_seconds() - middle);
    for (int i = 0; i < bench->options.batch_size; i++) {
        ud_generation_free(bench->generations[i]);
        bench->generations[i] = NULL;
    }
    return ran;
}

/* A piece of work takes at least as long as its reads, and as its arithmetic. */
static void set_limits(const struct bench_options *options, const struct engine_limits *limits,
                       struct phase *prefill, struct phase *decode) {
    const double batch = (double)options->batch_size, input = (double)options->input_len;
    const double context = input + (double)options->output_len / 2;
    const double prompt_flops =
        input * (limits->flops_per_token + limits->flops_per_pair * (input + 1) / 2) + limits->head_flops;
    const double token_flops =
        limits->flops_per_token + limits->flops_per_pair * context + limits->head_flops;
    const double step_bytes = limits->weight_bytes + batch * context * limits->kv_bytes_per_token;
    prefill->limit =
        batch * input /
        MAX(batch * prompt_flops / limits->flops, limits->weight_bytes / limits->bytes_per_second);
    decode->limit = batch / MAX(batch * token_flops / limits->flops, step_bytes / limits->bytes_per_second);
}

static int compare_rates(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void print_phase(const struct bench_options *options, struct phase *phase) {
    const size_t runs = options->runs;
    qsort(phase->rates, runs, sizeof *phase->rates, compare_rates);
    const double median = (phase->rates[(runs - 1) / 2] + phase->rates[runs / 2]) / 2;
    printf(options->json ? ", \"%s\": {\"tokens_per_second\": %.2f, \"min\": %.2f, \"max\": %.2f, \"limit\": "
                           "%.2f, \"percent\": %.1f}"
                         : "%-8s %9.1f %9.1f %9.1f %9.1f %8.0f%%\n",
           phase->name, median, phase->rates[0], phase->rates[runs - 1], phase->limit,
           100 * median / phase->limit);
}

static void print_report(const struct bench *bench, const struct engine_limits *limits,
                         struct phase phases[2]) {
    const struct bench_options *options = &bench->options;
    const struct engine_info *info = engine_info(bench->engine);
    if (options->json) {
        printf(
            "{\"device\": \"%s (%s)\", \"bytes_per_second\": %.0f, \"flops\": %.0f, \"weight_bytes\": %.0f, "
            "\"kv_bytes_per_token\": %.0f",
            info->device, info->device_details, limits->bytes_per_second, limits->flops, limits->weight_bytes,
            limits->kv_bytes_per_token);
    } else {
        printf("%s, reading %.0f MB of %s a token, on %s (%s)\n", info->architecture,
               limits->weight_bytes / 1e6, info->dtype, info->device, info->device_details);
        printf("limits: %.1f GB/s of reading, %.0f GFLOP/s\n", limits->bytes_per_second / 1e9,
               limits->flops / 1e9);
        printf("%d x (%d tokens in, %d out), %d runs\n\n", (int)options->batch_size, (int)options->input_len,
               (int)options->output_len, (int)options->runs);
        printf("%-8s %9s %9s %9s %9s %9s\n", "tokens/s", "median", "min", "max", "limit", "share");
    }
    for (int i = 0; i < 2; i++) print_phase(options, &phases[i]);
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
    struct phase phases[2] = {{.name = "prefill"}, {.name = "decode"}};
    struct engine_limits limits;
    bench->prompt = allocate_zeroed(options->input_len, sizeof *bench->prompt, "the prompt", error);
    if (!bench->prompt || !engine_measure_limits(bench->engine, &limits, error) ||
        !run_once(bench, (int)MIN(options->input_len, WARM_UP_TOKENS), 2, phases[0].rates, phases[1].rates,
                  error))
        return false;
    for (int run = 0; run < options->runs; run++) {
        engine_flush_cache(bench->engine);
        if (!run_once(bench, (int)options->input_len, (int)options->output_len, &phases[0].rates[run],
                      &phases[1].rates[run], error))
            return false;
    }
    set_limits(options, &limits, &phases[0], &phases[1]);
    print_report(bench, &limits, phases);
    return true;
}

static bool run(const struct invocation *invocation, ud_error *error) {
    struct bench bench = {engine_open(&invocation->settings, error),
                          *(const struct bench_options *)invocation->options,
                          NULL,
                          0,
                          {0}};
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
