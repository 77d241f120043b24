/* Times the operations on one thread, with their data in cache, at the sizes of a small model. */
#include <stdio.h>

#include "base/clock.h"
#include "kernels/formats.h"

enum { DEPTH = 1024, OUTPUTS = 1024, MAX_ROWS = 128, CONTEXT = 1024, HEAD = 64, GROUP = 4, PAGE = 16 };

static const double SECONDS_EACH = 0.25;

enum operation { LINEAR, GATED, ADD_NORM, SPLIT_QKV, ATTENTION };

static const struct timed {
    const char *name;
    enum operation operation;
    enum dtype dtype;
    int rows;
    const char *format; /* of quantized weights, or NULL */
} timings[] = {
    {"linear", LINEAR, DTYPE_BF16, 1, NULL},           {"linear", LINEAR, DTYPE_BF16, 4, NULL},
    {"linear", LINEAR, DTYPE_BF16, 16, NULL},          {"linear", LINEAR, DTYPE_BF16, 128, NULL},
    {"linear", LINEAR, DTYPE_F16, 128, NULL},          {"linear", LINEAR, DTYPE_F32, 128, NULL},
    {"linear + SwiGLU", GATED, DTYPE_BF16, 128, NULL}, {"add_norm", ADD_NORM, DTYPE_F32, 128, NULL},
    {"split_qkv", SPLIT_QKV, DTYPE_F16, 128, NULL},    {"attention", ATTENTION, DTYPE_F16, 1, NULL},
    {"attention", ATTENTION, DTYPE_F16, 128, NULL},    {"attention", ATTENTION, DTYPE_BF16, 128, NULL},
    {"linear", LINEAR, DTYPE_BF16, 1, "Q8_0"},         {"linear", LINEAR, DTYPE_BF16, 128, "Q8_0"},
    {"linear", LINEAR, DTYPE_BF16, 1, "Q4_0"},         {"linear", LINEAR, DTYPE_BF16, 128, "Q4_0"},
    {"linear", LINEAR, DTYPE_BF16, 1, "Q4_K"},         {"linear", LINEAR, DTYPE_BF16, 128, "Q4_K"},
    {"linear", LINEAR, DTYPE_BF16, 1, "Q6_K"},         {"linear", LINEAR, DTYPE_BF16, 128, "Q6_K"},
    {"linear", LINEAR, DTYPE_BF16, 1, "W8A8"},         {"linear", LINEAR, DTYPE_BF16, 128, "W8A8"},
    {"linear", LINEAR, DTYPE_BF16, 1, "MXFP8"},        {"linear", LINEAR, DTYPE_BF16, 128, "MXFP8"},
};

struct bench {
    struct device *device;
    struct device_buffer *in, *delta, *out;
    struct device_matrix *matrix;
    struct device_vector *weight;
    struct batch_sequence sequence;
    struct batch batch;
    struct split_qkv_op split;
    struct attention_op attention;
    int32_t pages[CONTEXT / PAGE], indices[MAX_ROWS];
};

static struct device_buffer *filled_buffer(struct trial *trial, int width) {
    struct device_buffer *buffer = make_buffer(trial, MAX_ROWS, width);
    trial->device->ops->write_rows(trial->device, buffer, MAX_ROWS,
                                   draw_values(trial, (size_t)MAX_ROWS * width, 1, false));
    return buffer;
}

static void prepare(struct bench *bench, struct trial *trial, const struct timed *timed) {
    const struct head_shape shape = {GROUP, 1, HEAD, HEAD, false};
    const struct quant_format *format = trial_formats;
    while (timed->format && strcmp(format->name, timed->format) != 0) format++;
    const struct tensor *half =
        draw_tensor(trial, format, OUTPUTS / 2, DEPTH, timed->dtype, SPREAD_ANY)->source;
    const struct matrix_source source = {
        .weights = {half, half},
        .dtype = timed->dtype,
        .activation = {.kind = timed->operation == GATED ? ACTIVATION_SWIGLU : ACTIVATION_NONE},
        .group_count = 1};
    const struct kv_place place = {
        .cache = make_kv(trial, &(struct kv_layout){1, shape, timed->dtype, PAGE}, CONTEXT / PAGE)};
    *bench = (struct bench){
        .device = trial->device,
        .in = filled_buffer(trial, DEPTH),
        .delta = filled_buffer(trial, DEPTH),
        .out = filled_buffer(trial, OUTPUTS),

        .weight = make_vector(trial, draw_values(trial, DEPTH, 1, false), DEPTH),
        .sequence = {.row_count = timed->rows, .pages = bench->pages},
        .batch = {timed->rows, 1, &bench->sequence, NULL, bench->indices, bench->indices},
        .split = {.shape = shape,
                  .qkv = filled_buffer(trial, (GROUP + 2) * HEAD),
                  .angles = filled_buffer(trial, HEAD),
                  .rotary_size = HEAD,
                  .queries = filled_buffer(trial, GROUP * HEAD),
                  .kv = place},
    };
    bench->attention = (struct attention_op){.shape = shape,
                                             .queries = bench->split.queries,
                                             .kv = place,
                                             .scale = 1,
                                             .out = filled_buffer(trial, GROUP * HEAD)};
    for (int i = 0; i < CONTEXT / PAGE; i++) bench->pages[i] = i;
    for (int i = 0; i < timed->rows; i++) bench->indices[i] = CONTEXT - timed->rows + i;
    load_group(trial, &source, &bench->matrix);
    reserve_steps(trial, MAX_ROWS, shape);
}

/* Returns the arithmetic operations done. */
static double run_once(struct bench *bench, const struct timed *timed) {
    struct device *device = bench->device;
    switch (timed->operation) {
    case ADD_NORM:
        device->ops->add_norm(
            device, timed->rows,
            &(struct add_norm_op){bench->in, bench->delta, 1, bench->weight, 1, 1, bench->out, NULL});
        return 5.0 * timed->rows * DEPTH;
    case SPLIT_QKV:
        device->ops->split_qkv(device, &bench->batch, &bench->split);
        return 3.0 * timed->rows * (GROUP + 1) * HEAD;
    case ATTENTION:
        device->ops->attention(device, &bench->batch, &bench->attention);
        return 4.0 * timed->rows * GROUP * HEAD * (CONTEXT - (timed->rows - 1) / 2.0);
    default:
        device->ops->linear(device, timed->rows, bench->in, bench->matrix, bench->out);
        return 2.0 * timed->rows * DEPTH * OUTPUTS;
    }
}

void time_level(const char *level, struct thread_pool *pool) {
    static double first_seconds[COUNT_OF(timings)];
    printf("\n%-16s %-9s %5s %10s %8s %7s\n", level, "type", "rows", "best us", "GOP/s", "ratio");
    for (size_t i = 0; i < COUNT_OF(timings); i++) {
        struct trial trial = {.device = open_device(level, pool), .timed = true};
        struct bench bench;
        prepare(&bench, &trial, &timings[i]);
        double best = 1e9, operations = 0;
        for (double start = clock_seconds(), stop = start + SECONDS_EACH; start < stop;) {
            operations = run_once(&bench, &timings[i]);
            double end = clock_seconds();
            best = MIN(best, end - start);
            start = end;
        }
        if (first_seconds[i] == 0) first_seconds[i] = best;
        printf("%-16s %-9s %5d %10.1f %8.1f %7.1f\n", timings[i].name,
               timings[i].format ? timings[i].format : dtype_name(timings[i].dtype), timings[i].rows,
               best * 1e6, operations / best / 1e9, first_seconds[i] / best);
        device_close(trial.device);
        arena_free(&trial.memory);
    }
}
