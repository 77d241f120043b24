/* Times one layer of experts at published shapes, on random bfloat16 weights, with even and with skewed
 * routing.
 *
 *     bench_experts [THREADS]
 *
 * The limit is the longer of reading the experts that were chosen and doing the arithmetic. "Busy" is the
 * share of the time that the threads spent inside tasks. */
#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"
#include "engine/kernels/experts.h"

enum { MAX_TOKENS = 512, MAX_CHOICES = 8, MOST_EXPERTS = 128, LAYERS = 4 };

static const double SECONDS_EACH = 1.5;

static const struct shape {
    const char *name;
    int experts, top_k, hidden_size, intermediate_size;
} shapes[] = {{"Qwen3-30B-A3B", 128, 8, 2048, 768}, {"DeepSeek-OCR", 64, 6, 1280, 896}};

/* Layers take turns, as in a model, so that a favoured expert is not still in the cache. */
struct bench {
    const struct shape *shape;
    ud_compute *compute;
    ud_experts *layers[LAYERS];
    struct device_limits limits;
    float *input, *output;
    uint64_t draws;
};

static double draw(struct bench *bench) {
    return random_unit(random_at(0, bench->draws++));
}

/* Skewed, expert e is drawn in proportion to 1 / (e + 1)^2, so nearly every token takes the first few.
 * Returns how many experts were chosen at all. */
static int draw_routes(struct bench *bench, int tokens, bool skewed, int32_t *ids) {
    const struct shape *shape = bench->shape;
    bool used[MOST_EXPERTS] = {0};
    int used_count = 0;
    for (int token = 0; token < tokens; token++) {
        bool taken[MOST_EXPERTS] = {0};
        for (int chosen = 0; chosen < shape->top_k;) {
            int expert = (int)(draw(bench) * shape->experts);
            if (taken[expert] || (skewed && draw(bench) * (expert + 1) * (expert + 1) > 1)) continue;
            used_count += !used[expert];
            taken[expert] = used[expert] = true;
            ids[token * shape->top_k + chosen++] = expert;
        }
    }
    return used_count;
}

static bool measure(struct bench *bench, int tokens, bool skewed, ud_error *error) {
    static int32_t ids[MAX_TOKENS * MAX_CHOICES];
    const struct shape *shape = bench->shape;
    const double values = 3.0 * shape->hidden_size * shape->intermediate_size;
    const double bytes = sizeof(uint16_t) * values * (1 - bench->layers[0]->holder->weight_saving);
    struct thread_pool *pool = bench->compute->pool;
    double seconds = 0, least = 0, busy = 0;
    int runs = -LAYERS; /* a first turn touches the buffers */
    for (; seconds < SECONDS_EACH; runs++) {
        const int used = draw_routes(bench, tokens, skewed, ids);
        const double start = clock_seconds(), busy_before = thread_pool_busy_seconds(pool);
        if (!ud_experts_run(bench->layers[(runs + LAYERS) % LAYERS], tokens, bench->input, shape->top_k, ids,
                            bench->input, bench->output, error))
            return false;
        if (runs < 0) continue;
        seconds += clock_seconds() - start;
        busy += thread_pool_busy_seconds(pool) - busy_before;
        least += MAX(bytes * used / bench->limits.bytes_per_second,
                     2 * values * tokens * shape->top_k / bench->limits.flops);
    }
    printf("| %s | %d | %s | %.1f | %.0f%% | %.0f%% |\n", shape->name, tokens, skewed ? "skewed" : "even",
           1e3 * seconds / runs, 100 * least / seconds, 100 * busy / seconds / thread_pool_size(pool));
    return true;
}

static bool pack_layers(struct bench *bench, ud_error *error) {
    const struct shape *shape = bench->shape;
    const size_t count = (size_t)shape->experts * 2 * shape->intermediate_size * shape->hidden_size;
    uint16_t *values = allocate_zeroed(count, sizeof *values, "the weights", error);
    for (size_t i = 0; values && i < count; i++) values[i] = f32_to_bf16((float)(draw(bench) - 0.5) / 16);
    ud_experts_weights weights = UD_EXPERTS_WEIGHTS_INIT;
    weights.experts = shape->experts;
    weights.hidden_size = shape->hidden_size;
    weights.intermediate_size = shape->intermediate_size;
    weights.dtype = UD_BFLOAT16;
    weights.w13 = weights.w2 = values;
    bool packed = values != NULL;
    for (int i = 0; i < LAYERS; i++)
        packed = packed && (bench->layers[i] = ud_experts_pack(bench->compute, &weights, error));
    free(values);
    return packed;
}

static bool measure_shape(ud_compute *compute, const struct shape *shape, ud_error *error) {
    static const int token_counts[] = {1, 8, 64, MAX_TOKENS};
    const size_t values = (size_t)MAX_TOKENS * shape->hidden_size;
    struct bench bench = {.shape = shape, .compute = compute};
    bool measured = (bench.input = allocate_zeroed(2 * values, sizeof(float), "the tokens", error)) &&
                    pack_layers(&bench, error);
    if (measured) {
        struct device *device = bench.layers[0]->workspace->device;
        bench.output = bench.input + values;
        for (size_t i = 0; i < values; i++) bench.input[i] = (float)draw(&bench) - 0.5f;
        measured = device->ops->measure_limits(device, DTYPE_BF16, &bench.limits, error);
    }
    for (size_t i = 0; measured && i < 2 * COUNT_OF(token_counts); i++)
        measured = measure(&bench, token_counts[i / 2], i % 2, error);
    for (int i = 0; i < LAYERS; i++) ud_experts_free(bench.layers[i]);
    free(bench.input);
    return measured;
}

int main(int count, char **arguments) {
    ud_error error = {UD_ERR_MEMORY, "out of memory"};
    ud_options *options = ud_options_new();
    bool set = options && (count < 2 || ud_options_set(options, "threads", arguments[1], &error));
    ud_compute *compute = set ? ud_compute_open(options, &error) : NULL;
    bool measured = compute != NULL;
    if (measured) {
        thread_pool_start_timing(compute->pool);
        puts(
            "| Shape | Tokens | Routing | ms | Of the limit | Busy |\n| --- | --- | --- | --- | --- | --- |");
    }
    for (size_t i = 0; measured && i < COUNT_OF(shapes); i++)
        measured = measure_shape(compute, &shapes[i], &error);
    if (!measured) fprintf(stderr, "bench_experts: %s\n", error.message);
    ud_compute_close(compute);
    ud_options_free(options);
    return !measured;
}
