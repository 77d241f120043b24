#include "device/trial.h"

#include <math.h>
#include <stdio.h>

#include "base/clock.h"
#include "device/trial/run.h"

/* A row this narrow may be small by chance, so it is measured against the whole trial's outputs. */
enum { NARROW_ROW = 16 };

enum { LARGE_PAGE = 128 };

/* One rounding to bfloat16 is up to 0.004, and a composed operation has several. */
static const struct {
    trial_script *script;
    double tolerance;
} trials[OP_KIND_COUNT] = {
    [OP_EMBED] = {try_embed, 0.02},         [OP_GATHER_ROWS] = {try_gather_rows, 0},
    [OP_ADD_NORM] = {try_add_norm, 0.02},   [OP_LINEAR] = {try_linear, 0.02},
    [OP_ATTENTION] = {try_attention, 0.03}, [OP_SPLIT_QKV] = {try_split, 0.03},
    [OP_SPLIT_LATENT] = {try_split, 0.03},  [OP_COPY_KV] = {try_copy_kv, 0.03},
    [OP_ROUTE] = {try_route, 0.02},         [OP_PERMUTE] = {try_permute, 0.02},
    [OP_PICK_TOKENS] = {try_picks, 0},      [OP_FUSED_MLP] = {try_fused_mlp, 0.03},
    [OP_REPLAY] = {try_replay, 0.03},       [OP_COPY_COLUMNS] = {try_copy_columns, 0},
    [OP_VISION] = {try_vision, 0.03},
};

struct trial_bench trial_bench_of(struct device *device, struct device *reference,
                                  const struct kv_layout *layout, const struct device_options *options) {
    const int multiple = MAX(device->page_multiple, reference->page_multiple);
    return (struct trial_bench){device, reference, layout->dtype,
                                ROUND_UP(MIN(layout->page_size, LARGE_PAGE), multiple),
                                options->max_graph_rows};
}

static double tolerance_of(const struct op_case *op) {
    const struct matrix_case *matrix = &op->matrix;
    double tolerance = trials[op->kind].tolerance;
    if (matrix->precise) return 0.001;
    if (matrix->activation.kind != ACTIVATION_NONE) tolerance += 0.01;
    /* Rounding a row to int8 costs about as much again. */
    if (matrix_case_is_quantized(matrix) && op->kind != OP_EMBED) tolerance += 0.02;
    /* Gated rows cannot be chosen to suit a type with three bits of fraction. */
    if (op->kind == OP_FUSED_MLP && may_take_mxfp8(matrix)) tolerance += 0.06;
    return tolerance;
}

static float largest_magnitude(const float *values, size_t count) {
    float largest = 0;
    for (size_t i = 0; i < count; i++) largest = fmaxf(largest, fabsf(values[i]));
    return largest;
}

/* A NaN, or a difference where there must be none, is infinitely wrong. */
static double compare(const struct run *tried, const struct run *reference) {
    const float *got = (const float *)tried->values.data, *wanted = (const float *)reference->values.data;
    const struct recorded_row *rows = (const struct recorded_row *)reference->rows.data;
    const float overall = largest_magnitude(wanted, reference->values.length / sizeof(float));
    double worst = 0;
    for (size_t i = 0; i < reference->rows.length / sizeof *rows; i++) {
        const int width = rows[i].width;
        const double scale = rows[i].exact        ? 0
                             : width < NARROW_ROW ? overall
                                                  : largest_magnitude(wanted, width);
        for (int k = 0; k < width; k++, got++, wanted++) {
            const double difference = fabs((double)*got - *wanted);
            if (difference != 0)
                worst = isnan(difference) || scale == 0 ? INFINITY : fmax(worst, difference / scale);
        }
    }
    return worst;
}

/* Returns the time taken. */
static double perform(struct run *run, trial_script *script, const struct trial_bench *bench,
                      const struct op_case *op, struct device *device) {
    *run = (struct run){.bench = bench,
                        .op = op,
                        .device = device,
                        .ops = device->ops,
                        .started = clock_seconds(),
                        .matrix_share = 1};
    script(run);
    const double seconds = clock_seconds() - run->started;
    if (!run->failed && (run->values.failed || run->rows.failed))
        run_check(run, FAIL_MEMORY(&run->error, "a trial"));
    const struct work_report earlier = run->work;
    if (device->ops->report_work) device->ops->report_work(device, &run->work);
    if (run->detour_closed) memcpy(run->work.detour, earlier.detour, sizeof earlier.detour);
    device->ops->clear(device);
    arena_free(&run->arena);
    return seconds;
}

static void judge(const struct run *tried, const struct run *reference, struct trial_result *result) {
    const double tolerance = tolerance_of(tried->op);
    result->error = compare(tried, reference);
    if (result->error <= tolerance) {
        result->verdict = tried->op->kind == OP_REPLAY && !tried->replayed ? VERDICT_ABSENT : VERDICT_AGREES;
        return;
    }
    result->verdict = VERDICT_DISAGREES;
    if (isinf(result->error))
        snprintf(result->reason, sizeof result->reason, "it disagrees with the CPU");
    else
        snprintf(result->reason, sizeof result->reason,
                 "it disagrees with the CPU by up to %.2g, where %.2g is allowed", result->error, tolerance);
}

bool trial_run(const struct trial_bench *bench, const struct op_case *op, struct trial_result *result,
               ud_error *error) {
    return run_trial(trials[op->kind].script, bench, op, result, error);
}

bool run_trial(trial_script *script, const struct trial_bench *bench, const struct op_case *op,
               struct trial_result *result, ud_error *error) {
    struct run tried, reference = {0};
    const struct run *broken = NULL;
    *result = (struct trial_result){.seconds = perform(&tried, script, bench, op, bench->device)};
    result->work = tried.work;
    result->work.matrix_bytes /= tried.matrix_share;
    if (tried.absent) {
        result->verdict = VERDICT_ABSENT;
    } else if (tried.failed && tried.error.status == UD_ERR_UNSUPPORTED) {
        result->verdict = VERDICT_REFUSED;
        snprintf(result->reason, sizeof result->reason, "%.*s", (int)sizeof result->reason - 1,
                 tried.error.message);
    } else if (tried.failed) {
        broken = &tried;
    } else {
        perform(&reference, script, bench, op, bench->reference);
        if (reference.failed)
            broken = &reference;
        else
            judge(&tried, &reference, result);
    }
    struct buffer *outputs[] = {&tried.values, &tried.rows, &reference.values, &reference.rows};
    for (size_t i = 0; i < COUNT_OF(outputs); i++) buffer_free(outputs[i]);
    if (!broken) return true;

    char text[CASE_TEXT_SIZE];
    case_describe(op, text);
    *error = broken->error;
    return FAIL_IN(error, "the self-test of %s on %s", text, broken->device->name);
}

bool trial_find_culprit(const struct trial_bench *bench, const struct op_case *op,
                        const struct trial_result *failed, const char **culprit, struct trial_result *cured,
                        ud_error *error) {
    struct device *device = bench->device;
    *culprit = NULL;
    /* Replay is not worth an operator that is right without it. */
    for (int i = 0; op->kind != OP_REPLAY && i < failed->work.operator_count && !*culprit; i++) {
        const char *name = failed->work.operators[i];
        device->ops->avoid_operator(device, name, true);
        const bool ran = trial_run(bench, op, cured, error);
        if (ran && cured->verdict == VERDICT_AGREES)
            *culprit = name;
        else
            device->ops->avoid_operator(device, name, false);
        if (!ran) return false;
    }
    return true;
}
