/* Checks every instruction level of the CPU device over awkward shapes. Each result must lie within a derived
 * bound of portable C's and of a double-precision formula, and have the same bits however its rows are
 * batched and on any number of threads. It needs only libc, so that it can be cross-built and emulated.
 *
 *     checker [--cases N] [--seed N] [--check NAME] [--only LEVEL] [--skip LEVEL] [--best LEVEL] [--time]
 *
 * --check and --only take the start of a name. --best fails unless that is the highest level that the
 * processor has. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>

#include "base/random.h"
#include "device/cpu/levels.h"
#include "kernels/formats.h"

enum { THREAD_COUNTS = 3 };

static const struct check {
    const char *name;
    void (*run)(struct trial *trial);
    int share;         /* of --cases, in percent */
    bool every_format; /* it has a case for each, if --cases allows */
    bool own_formula;  /* which differs by level, so that portable C is no guide */
} checks[] = {
    {"linear", check_linear, 100, false, false},
    {"grouped linear", check_grouped_linear, 30, false, false},
    {"compact panels", check_compact_panels, 25, false, false},
    {"quantized linear", check_quantized_linear, 55, true, false},
    {"any format", check_any_format, 25, false, false},
    {"quantized embedding", check_quantized_embedding, 0, true, false},
    {"packed size", check_packed_size, 0, true, false},
    {"spoiled rows", check_spoiled_rows, 0, true, false},
    {"activation x format x group list", check_mlp_grid, 0, true, true},
    {"large MLP", check_large_mlp, 5, false, true},
    {"routing", check_routing, 50, false, false},
    {"embedding", check_embedding, 10, false, false},
    {"add_norm", check_add_norm, 25, false, false},
    {"split_qkv", check_split_qkv, 40, false, false},
    {"narrowing", check_narrowing, 10, false, false},
    {"paged attention", check_paged_attention, 30, false, false},
    {"long attention", check_long_attention, 2, false, false},
    {"tree attention", check_tree_attention, 15, false, false},
    {"vision: layer norm", check_layer_norm, 10, false, false},
    {"vision: GELU", check_gelu, 10, false, false},
    {"vision: rotating and placing", check_patch_rows, 5, false, false},
    {"vision: rounded linear", check_rounded_linear, 25, false, false},
    {"vision: attention", check_patch_attention, 15, false, false},
};

/* The first is what the others must equal. */
static const struct {
    const char *name;
    enum feeding feeding;
    int threads;
} ways[] = {
    {"at once", ALL_AT_ONCE, 1},
    {"row by row on 2 threads", ONE_BY_ONE, 2},
    {"in chunks on 3 threads of 2 nodes", IN_CHUNKS, 3},
};

struct options {
    int cases;
    uint64_t seed;
    const char *check, *only, *skip, *best;
    bool time;
};

static struct thread_pool *pools[THREAD_COUNTS + 1];

static struct trial run_trial(const struct check *check, uint64_t seed, int number, const char *level,
                              size_t way, bool wants_formula) {
    struct trial trial = {.device = open_device(level, pools[ways[way].threads]),
                          .level = level,
                          .feeding = ways[way].feeding,
                          .wants_formula = wants_formula,
                          .number = number,
                          .seed = random_at(seed, number)};
    check->run(&trial);
    device_close(trial.device);
    arena_free(&trial.memory);
    return trial;
}

/* `portable` carries the formula, and `first` is this level's first way. Returns what is wrong, or NULL. */
static const char *find_fault(const struct trial *trial, const struct trial *portable,
                              const struct trial *first, char *detail, size_t detail_size) {
    const struct outcome *got = (const struct outcome *)trial->outcomes.data;
    const struct outcome *plain = (const struct outcome *)portable->outcomes.data;
    const struct outcome *same = (const struct outcome *)first->outcomes.data;
    if (!got || trial->outcomes.length != portable->outcomes.length) return "gave another number of values";
    for (size_t i = 0; i < trial->outcomes.length / sizeof *got; i++) {
        const char *fault =
            !(fabs(got[i].value - plain[i].expected) <= plain[i].bound)     ? "is far from the formula"
            : !(fabsf(got[i].value - plain[i].value) <= 2 * plain[i].bound) ? "is far from portable C"
            : f32_to_bits(got[i].value) != f32_to_bits(same[i].value) ? "changed with the batch or threads"
                                                                      : NULL;
        if (!fault) continue;
        snprintf(detail, detail_size,
                 "value %zu is %.9g; at once %.9g, portable %.9g, formula %.9g within %.3g", i, got[i].value,
                 same[i].value, plain[i].value, plain[i].expected, plain[i].bound);
        return fault;
    }
    return NULL;
}

static bool check_level(const struct check *check, uint64_t seed, int number, const struct trial *portable,
                        const char *level) {
    struct trial first = run_trial(check, seed, number, level, 0, check->own_formula);
    const char *fault = NULL;
    for (size_t way = 0; way < COUNT_OF(ways) && !fault; way++) {
        struct trial trial = way ? run_trial(check, seed, number, level, way, false) : first;
        char detail[256] = "";
        fault = find_fault(&trial, check->own_formula ? &first : portable, &first, detail, sizeof detail);
        if (fault)
            printf("FAILED: %s at %s, %s, %s\n  %s\n  %s\n", check->name, level, ways[way].name, fault,
                   trial.description, detail);
        if (way) buffer_free(&trial.outcomes);
    }
    buffer_free(&first.outcomes);
    return !fault;
}

static bool matches(const char *name, const char *start) {
    return !start || strncmp(name, start, strlen(start)) == 0;
}

static bool is_chosen(const struct options *options, int level) {
    const char *name = cpu_levels[level].name;
    return matches(name, options->only) && !(options->skip && strcmp(name, options->skip) == 0);
}

static bool run_check(const struct check *check, const struct options *options, int levels) {
    const int cases = MAX(check->every_format ? MIN(trial_format_count, options->cases) : 1,
                          options->cases * check->share / 100);
    bool passed = true;
    for (int number = 0; number < cases && passed; number++) {
        struct trial portable = check->own_formula
                                    ? (struct trial){0}
                                    : run_trial(check, options->seed, number, "portable", 0, true);
        for (int level = 0; level < levels; level++)
            if (is_chosen(options, level))
                passed &= check_level(check, options->seed, number, &portable, cpu_levels[level].name);
        buffer_free(&portable.outcomes);
    }
    if (passed) printf("ok: %s, %d cases\n", check->name, cases);
    return passed;
}

/* The largest is on two made-up NUMA nodes, whose processors are too high for a thread to be bound to. */
static struct thread_pool *new_pool(int threads, ud_error *error) {
    struct machine_topology topology = {.node[CPU_SETSIZE - 1] = 1};
    CPU_SET(CPU_SETSIZE - 2, &topology.allowed);
    CPU_SET(CPU_SETSIZE - 1, &topology.allowed);
    return threads == THREAD_COUNTS ? thread_pool_new_on(&topology, threads, error)
                                    : thread_pool_new(threads, error);
}

static bool parse_options(int count, char **arguments, struct options *options) {
    for (int i = 1; i < count; i++) {
        const char *flag = arguments[i], *value = i + 1 < count ? arguments[i + 1] : NULL;
        if (strcmp(flag, "--time") == 0) {
            options->time = true;
            continue;
        }
        if (!value) return false;
        if (strcmp(flag, "--cases") == 0)
            options->cases = (int)strtol(value, NULL, 10);
        else if (strcmp(flag, "--seed") == 0)
            options->seed = strtoull(value, NULL, 10);
        else if (strcmp(flag, "--check") == 0)
            options->check = value;
        else if (strcmp(flag, "--only") == 0)
            options->only = value;
        else if (strcmp(flag, "--skip") == 0)
            options->skip = value;
        else if (strcmp(flag, "--best") == 0)
            options->best = value;
        else
            return false;
        i++;
    }
    return true;
}

int main(int count, char **arguments) {
    struct options options = {.cases = 200};
    if (!parse_options(count, arguments, &options)) {
        fputs("usage: checker [--cases N] [--seed N] [--check NAME] [--only LEVEL] [--skip LEVEL] [--best "
              "LEVEL] [--time]\n",
              stderr);
        return 2;
    }
    ud_error error;
    int levels = 1;
    while (levels < cpu_level_count && (!cpu_levels[levels].present || cpu_levels[levels].present()))
        levels++;
    const struct cpu_level *best = &cpu_levels[levels - 1];
    for (int level = 0; level < cpu_level_count; level++)
        if (is_chosen(&options, level))
            printf("%s: %s\n", cpu_levels[level].name,
                   level < levels ? "checking" : "skipped, as this processor lacks it");
    if (options.best && strcmp(options.best, best->name) != 0) {
        printf("FAILED: the best level is %s, not %s\n", best->name, options.best);
        return 1;
    }

    /* Clearing a huge page for each tiny device would take longer than its trial. */
    if (!options.time) prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    for (int threads = 1; threads <= THREAD_COUNTS; threads++)
        pools[threads] = must(new_pool(threads, &error), &error);
    bool passed = true;
    for (size_t i = 0; i < COUNT_OF(checks); i++)
        if (matches(checks[i].name, options.check)) passed &= run_check(&checks[i], &options, levels);
    for (int level = 0; options.time && level < levels; level++)
        if (is_chosen(&options, level)) time_level(cpu_levels[level].name, pools[1]);
    for (int threads = 1; threads <= THREAD_COUNTS; threads++) thread_pool_free(pools[threads]);
    return passed ? 0 : 1;
}
