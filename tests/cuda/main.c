/* Checks every operation on an NVIDIA card against the CPU: the cases of `updraft doctor`, and large ones.
 *
 *     cuda_checker [bfloat16|float16] [WORDS]
 *
 * WORDS keeps to the cases whose description has them. It needs no library but CUDA's. */
#include <stdio.h>

#include "base/machine.h"
#include "cuda/large.h"
#include "device/cpu/cpu.h"
#include "device/cuda/cuda.h"

#define HEADS(heads_, kv_heads, size) .heads = {heads_, kv_heads, size, size, false}
#define LATENT(heads_) .heads = {heads_, 1, 576, 512, true}, .query_head_size = 192, .rotary_size = 64
#define ROUTING(...) .routing = {__VA_ARGS__}

static const struct large_case {
    trial_script *script;
    struct op_case op;
    bool other_caches; /* it also runs with each type of cache */
} large_cases[] = {
    {try_long_attention, {OP_ATTENTION, HEADS(8, 2, 128), .rotary_size = 128, .head_norms = true}, false},
    {try_long_attention, {OP_ATTENTION, HEADS(7, 1, 64), .window = 100, .sinks = true}, true},
    {try_long_attention, {OP_ATTENTION, HEADS(3, 3, 80), .rotary_size = 20, .interleaved = true}, false},
    {try_long_attention, {OP_ATTENTION, HEADS(9, 3, 6), .window = 7}, true},
    {try_long_attention, {OP_ATTENTION, HEADS(72, 1, 16), .sinks = true}, false},
    {try_long_attention, {OP_ATTENTION, HEADS(2, 1, 256), .rotary_size = 256}, false},
    {try_long_attention, {OP_ATTENTION, HEADS(2, 2, 130), .rotary_size = 130}, false},
    {try_long_attention, {OP_ATTENTION, .heads = {4, 2, 192, 128, false}}, false},
    {try_long_attention, {OP_ATTENTION, LATENT(5), .interleaved = true}, false},
    {try_many_patches, {OP_VISION, HEADS(3, 3, 72), .vision = VISION_ATTEND}, false},
    {try_many_patches, {OP_VISION, HEADS(3, 3, 21), .vision = VISION_ATTEND}, false},
    {try_many_patches, {OP_VISION, HEADS(2, 2, 64), .vision = VISION_ATTEND_GRID}, false},
    {try_many_patches, {OP_VISION, HEADS(2, 2, 64), .vision = VISION_ATTEND_WINDOWS}, false},
    {try_many_routes, {OP_ROUTE, ROUTING(128, 8, SCORING_SOFTMAX, 1, 1, 1, true, 1)}, false},
    {try_many_routes, {OP_ROUTE, ROUTING(160, 6, SCORING_SOFTMAX, 8, 3, 1, false, 16)}, false},
    {try_many_routes,
     {OP_ROUTE, ROUTING(256, 8, SCORING_SIGMOID, 8, 4, 2, true, 2.5f), .biased = true},
     false},
    {try_many_routes, {OP_ROUTE, ROUTING(MAX_EXPERTS, 40, SCORING_SQRT_SOFTPLUS, 64, 33, 1, true, 1)}, false},
    {try_many_routes, {OP_ROUTE, ROUTING(3, 3, SCORING_SIGMOID, 1, 1, 1, false, 1)}, false},
    {try_many_experts, {OP_PERMUTE, ROUTING(.experts = 128, .top_k = 8), .width = 136}, false},
    {try_many_experts, {OP_PERMUTE, ROUTING(.experts = 300, .top_k = 3), .width = 37}, false},
    {try_many_experts, {OP_PERMUTE, ROUTING(.experts = 2, .top_k = 1), .width = 2100}, false},
    {try_wide_rows, {OP_ADD_NORM, .width = 7171}, false},
    {try_wide_rows, {OP_ADD_NORM, .width = 20}, false},
    {try_many_draws, {OP_PICK_TOKENS, .width = 151936}, false},
    {try_many_draws, {OP_PICK_TOKENS, .width = 1003}, false},
    {try_many_draws, {OP_PICK_TOKENS, .width = 5}, false},
};

enum { MOST_THREADS = 4 }; /* since several checkers run at once */

struct checker {
    struct trial_bench bench;
    const char *words;
    int passed, failed;
    ud_error error;
};

/* With no script, the case's own. Nothing may be refused or absent. Returns false if the card cannot go on.
 */
static bool check(struct checker *checker, trial_script *script, const struct op_case *op) {
    char text[CASE_TEXT_SIZE], line[2 * CASE_TEXT_SIZE];
    case_describe(op, text);
    snprintf(line, sizeof line, "%s %s", script ? "large" : "small", text);
    if (op->kind == OP_FUSED_MLP || !strstr(line, checker->words))
        return true; /* a card does its two products */
    printf("%-9s %-110s ", dtype_name(checker->bench.kv_dtype), line);
    fflush(stdout);
    struct trial_result result;
    if (!(script ? run_trial(script, &checker->bench, op, &result, &checker->error)
                 : trial_run(&checker->bench, op, &result, &checker->error)))
        return false;
    const bool agrees = result.verdict == VERDICT_AGREES;
    printf("%7.1e %s%s\n", result.error,
           agrees ? "ok" : "FAILED: ", result.verdict == VERDICT_ABSENT ? "absent" : result.reason);
    checker->passed += agrees;
    checker->failed += !agrees;
    return true;
}

/* Each of the survey's products at its own size, and at one that no panel, chunk or block divides. */
static bool check_survey(struct checker *checker, enum dtype dtype) {
    struct case_list cases = {0};
    bool ran = case_list_add_survey(&cases, dtype, &checker->error);
    for (size_t i = 0; ran && i < cases.count; i++) {
        struct op_case op = cases.cases[i];
        ran = check(checker, NULL, &op);
        if (op.kind != OP_LINEAR) continue;
        ran = ran && check(checker, try_many_rows, &op);
        op.matrix.columns = op.matrix.use == MATRIX_LINEAR ? 2598 : 203;
        for (int part = 0; part < MAX_MATRIX_PARTS && op.matrix.part_rows[part]; part++)
            op.matrix.part_rows[part] = 139;
        ran = ran && check(checker, try_many_rows, &op);
    }
    case_list_free(&cases);
    return ran;
}

static bool check_dtype(struct checker *checker, enum dtype dtype) {
    struct trial_bench *bench = &checker->bench;
    bench->kv_dtype = dtype;
    bool ran = bench->device->ops->set_dtype(bench->device, dtype, true, &checker->error) &&
               check_survey(checker, dtype);
    for (const struct large_case *at = large_cases; at < large_cases + COUNT_OF(large_cases); at++)
        for (bench->kv_dtype = 0; ran && bench->kv_dtype < KV_DTYPE_END; bench->kv_dtype++)
            if (bench->kv_dtype == dtype || (at->other_caches && bench->kv_dtype != DTYPE_COUNT))
                ran = check(checker, at->script, &at->op);
    return ran;
}

int main(int argc, char **argv) {
    struct checker checker = {.bench = {.page_size = 48, .max_graph_rows = 2},
                              .words = argc > 2 ? argv[2] : ""};
    struct device_options options = {.max_graph_rows = checker.bench.max_graph_rows};
    bool ran = (options.pool = thread_pool_new(MIN(machine_cores(""), MOST_THREADS), &checker.error)) &&
               (checker.bench.device = cuda_open(&options, &checker.error)) &&
               (checker.bench.reference = cpu_open(&options, &checker.error));
    for (enum dtype dtype = DTYPE_BF16; ran && dtype >= DTYPE_F16; dtype--)
        if (argc < 2 || strcmp(argv[1], dtype_name(dtype)) == 0) ran = check_dtype(&checker, dtype);
    if (!ran) printf("\n%s\n", checker.error.message);
    printf("%d passed, %d failed\n", checker.passed, checker.failed + !ran);
    device_close(checker.bench.reference);
    device_close(checker.bench.device);
    thread_pool_free(options.pool);
    return !ran || checker.failed || !checker.passed;
}
