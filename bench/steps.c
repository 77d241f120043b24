/* Times the model's step over a few tokens of one sequence, with logits for each, which is what verifying a
 * draft costs. The sizes take turns, so that a machine whose speed drifts treats them alike.
 *
 *     bench_steps MODEL CONTEXT ROUNDS TOKENS...
 *
 * It prints a line of JSON for each size, with the median, the fastest, and the time that the limits allow.
 */
#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"
#include "engine/internal.h"

enum { MAX_SIZES = 16, MAX_ROUNDS = 1000, MAX_CONTEXT = 1 << 20, FIRST_SIZE_ARGUMENT = 4 };

struct bench {
    ud_engine *engine;
    int context, rounds, size_count, sizes[MAX_SIZES];
    int32_t *ascending; /* serves as indices, slots and page table */
    float *logits;
    uint64_t draws;
    double seconds[MAX_SIZES][MAX_ROUNDS];
};

static bool run_step(struct bench *bench, int first, int rows, ud_error *error) {
    int32_t tokens[LOGIT_SLICE_ROWS];
    for (int row = 0; row < rows; row++)
        tokens[row] = (int32_t)(random_at(0, bench->draws++) % bench->engine->info.vocab_size);
    const int32_t *indices = bench->ascending + first;
    const struct batch_sequence sequence = {.row_count = rows, .pages = bench->ascending};
    model_forward(bench->engine->model,
                  &(struct model_input){.batch = {rows, 1, &sequence, tokens, indices, indices, NULL},
                                        .positions = indices,
                                        .output_rows = bench->ascending,
                                        .output_count = rows});
    return model_read_logits(bench->engine->model, 0, rows, bench->logits, error);
}

/* Copies of a few real keys and values take as long to read as a real context. */
static bool fill_context(struct bench *bench, ud_error *error) {
    enum { RUN = 16 };
    if (!run_step(bench, 0, RUN, error)) return false;
    for (int slot = RUN; slot < bench->context; slot += RUN)
        model_copy_kv(bench->engine->model, 0, slot, RUN);
    return true;
}

static int compare_seconds(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static bool measure(struct bench *bench, ud_error *error) {
    const struct engine_info *info = engine_info(bench->engine);
    const int length = bench->context + LOGIT_SLICE_ROWS;
    if (length > MIN(info->context_length, info->max_total_tokens))
        return FAIL(error, UD_ERR_INVALID, "a context of %d tokens does not fit", bench->context);
    if (!(bench->ascending = allocate_zeroed(length, sizeof(int32_t), "the context", error)) ||
        !(bench->logits =
              allocate_zeroed(LOGIT_SLICE_ROWS, info->vocab_size * sizeof(float), "logits", error)))
        return false;
    for (int i = 0; i < length; i++) bench->ascending[i] = i;
    struct engine_limits limits;
    if (!engine_measure_limits(bench->engine, &limits, error) || !fill_context(bench, error)) return false;

    for (int round = 0; round < bench->rounds; round++) {
        for (int i = 0; i < bench->size_count; i++) {
            const double start = clock_seconds();
            if (!run_step(bench, bench->context, bench->sizes[i], error)) return false;
            bench->seconds[i][round] = clock_seconds() - start;
        }
    }
    for (int i = 0; i < bench->size_count; i++) {
        const struct engine_work work = engine_step_work(bench->engine, 1, bench->context, bench->sizes[i]);
        const double flops =
            work.flops + (bench->sizes[i] - 1) * model_facts(bench->engine->model)->head_flops;
        qsort(bench->seconds[i], bench->rounds, sizeof(double), compare_seconds);
        printf("{\"tokens\": %d, \"ms\": %.2f, \"fastest_ms\": %.2f, \"limit_ms\": %.2f}\n", bench->sizes[i],
               1e3 * bench->seconds[i][bench->rounds / 2], 1e3 * bench->seconds[i][0],
               1e3 * MAX(work.bytes / limits.bytes, flops / limits.flops));
    }
    return true;
}

static bool read_count(const char *text, int most, int *count, ud_error *error) {
    char *end;
    const long number = strtol(text, &end, 10);
    *count = (int)number;
    return (!*end && number >= 1 && number <= most) ||
           FAIL(error, UD_ERR_INVALID, "'%s' must be a number from 1 to %d", text, most);
}

static bool read_arguments(struct bench *bench, int count, char **arguments, ud_error *error) {
    bench->size_count = count - FIRST_SIZE_ARGUMENT;
    if (bench->size_count < 1 || bench->size_count > MAX_SIZES)
        return FAIL(error, UD_ERR_INVALID, "usage: bench_steps MODEL CONTEXT ROUNDS TOKENS...");
    for (int i = 0; i < bench->size_count; i++)
        if (!read_count(arguments[FIRST_SIZE_ARGUMENT + i], LOGIT_SLICE_ROWS, &bench->sizes[i], error))
            return false;
    return read_count(arguments[2], MAX_CONTEXT, &bench->context, error) &&
           read_count(arguments[3], MAX_ROUNDS, &bench->rounds, error);
}

int main(int count, char **arguments, char **environment) {
    static struct bench bench;
    ud_error error = {UD_ERR_MEMORY, "out of memory"};
    ud_options *options = ud_options_new();
    const bool measured = options && read_arguments(&bench, count, arguments, &error) &&
                          ud_options_read_environment(options, environment, &error) &&
                          ud_options_set(options, "model-path", arguments[1], &error) &&
                          ud_options_set(options, "device", "cpu", &error) &&
                          (bench.engine = ud_engine_open(options, &error)) && measure(&bench, &error);
    if (!measured) fprintf(stderr, "bench_steps: %s\n", error.message);
    free(bench.ascending);
    free(bench.logits);
    ud_engine_close(bench.engine);
    ud_options_free(options);
    return !measured;
}
