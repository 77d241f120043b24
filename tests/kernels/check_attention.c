#include <math.h>

#include "kernels/trial.h"

enum { LAYERS = 2, MAX_SEQUENCES = 3, MAX_NODES = 20, MAX_VALUE = 2 };

/* A drawn attention operation, with `rows` rows of input in all. */
struct setup {
    struct trial *trial;
    struct split_qkv_op split;
    struct attention_op op;
    struct kv_layout layout;
    struct device_buffer *qkv;
    int width, out_width;
    float *input; /* short values, which every cache type holds exactly */
    float *sinks, *got;

    /* The batch being gathered. */
    struct batch batch;
    struct batch_sequence *sequences;
    int32_t *indices, *slots, *sources; /* per row; the last is its row of `input` */
    float *staged;
};

static void draw_setup_with(struct setup *setup, struct trial *trial, int rows, int group, int key_size) {
    const int kv_heads = draw_between(trial, 1, 2);
    const int value_size = draw_between(trial, 0, 1) ? key_size : DRAW_FROM(trial, 1, 17, 32, 48);
    const struct head_shape shape = {kv_heads * group, kv_heads, key_size, value_size,
                                     value_size <= key_size && draw_between(trial, 0, 2) == 0};
    *setup = (struct setup){.trial = trial, .out_width = shape.heads * shape.value_size};
    setup->width = (shape.heads + kv_heads) * key_size + kv_heads * shape.value_size;
    setup->layout =
        (struct kv_layout){LAYERS, shape, draw_kv_dtype(trial), DRAW_FROM(trial, 16, 16, 48, 128)};
    setup->input = draw_values(trial, (size_t)rows * setup->width, MAX_VALUE, true);
    for (size_t i = 0; setup->layout.dtype == DTYPE_E4M3 && i < (size_t)rows * setup->width; i++)
        setup->input[i] = e4m3_to_f32(f32_to_e4m3(setup->input[i]));
    setup->sinks = draw_between(trial, 0, 2) ? NULL : draw_values(trial, shape.heads, 6, false);
    setup->got = trial_alloc(trial, (size_t)rows * setup->out_width, sizeof(float));
    setup->staged = trial_alloc(trial, (size_t)rows * MAX(setup->width, setup->out_width), sizeof(float));
    setup->sequences = trial_alloc(trial, MAX_SEQUENCES, sizeof *setup->sequences);
    setup->indices = trial_alloc(trial, rows, sizeof(int32_t));
    setup->slots = trial_alloc(trial, rows, sizeof(int32_t));
    setup->sources = trial_alloc(trial, rows, sizeof(int32_t));
    setup->batch =
        (struct batch){.sequences = setup->sequences, .indices = setup->indices, .slots = setup->slots};

    setup->qkv = make_buffer(trial, rows, setup->width);
    setup->split = (struct split_qkv_op){
        .shape = shape, .qkv = setup->qkv, .queries = make_buffer(trial, rows, shape.heads * key_size)};
    setup->op = (struct attention_op){
        .shape = shape,
        .queries = setup->split.queries,
        .scale = (float)DRAW_FROM(trial, 1, 1, 20) / sqrtf((float)key_size),
        .window = DRAW_FROM(trial, 0, 0, 0, 1, 5, 16, 100, 128, 129),
        .sinks = setup->sinks ? make_vector(trial, setup->sinks, shape.heads) : NULL,
        .out = make_buffer(trial, rows, setup->out_width),
    };
    reserve_steps(trial, rows, shape);
    trial_describe(trial, "%d rows, %d/%d heads of %d and %d, %s, pages of %d, window %d%s%s", rows,
                   shape.heads, kv_heads, key_size, shape.value_size, dtype_name(setup->layout.dtype),
                   setup->layout.page_size, setup->op.window, setup->sinks ? ", sinks" : "",
                   shape.value_in_key ? ", values in keys" : "");
}

static void draw_setup(struct setup *setup, struct trial *trial, int rows) {
    const int group = DRAW_FROM(trial, 1, 1, 2, 3, 3, 5, 7, rows < 40 ? 50 : 4);
    draw_setup_with(setup, trial, rows, group, DRAW_FROM(trial, 2, 6, 16, 18, 64, 80, 96));
}

/* Makes a cache whose every slot holds the worst that a past request could have left, and shuffles its pages.
 */
static int32_t *dirty_cache(struct setup *setup, int page_count) {
    struct trial *trial = setup->trial;
    setup->op.kv = setup->split.kv =
        (struct kv_place){.cache = make_kv(trial, &setup->layout, page_count), .layer = LAYERS - 1};
    for (int i = 0; i < setup->width; i++) setup->staged[i] = i % 2 ? NAN : -INFINITY;
    trial->device->ops->write_rows(trial->device, setup->qkv, 1, setup->staged);
    for (int32_t slot = 0; slot < page_count * setup->layout.page_size; slot++)
        trial->device->ops->split_qkv(trial->device, &(struct batch){.row_count = 1, .slots = &slot},
                                      &setup->split);

    int32_t *pages = trial_alloc(trial, page_count, sizeof *pages);
    for (int i = 0; i < page_count; i++) {
        int other = draw_between(trial, 0, i);
        pages[i] = pages[other];
        pages[other] = i;
    }
    return pages;
}

static int slot_of(const struct setup *setup, const int32_t *pages, int index) {
    return pages[index / setup->layout.page_size] * setup->layout.page_size + index % setup->layout.page_size;
}

static struct batch_sequence *begin_sequence(struct setup *setup, const int32_t *pages) {
    struct batch_sequence *sequence = &setup->sequences[setup->batch.sequence_count++];
    *sequence = (struct batch_sequence){.first_row = setup->batch.row_count, .pages = pages};
    return sequence;
}

static void add_row(struct setup *setup, int source, int index, int slot) {
    const int row = setup->batch.row_count++;
    setup->sequences[setup->batch.sequence_count - 1].row_count++;
    setup->sources[row] = source;
    setup->indices[row] = index;
    setup->slots[row] = slot;
    memcpy(setup->staged + (size_t)row * setup->width, setup->input + (size_t)source * setup->width,
           setup->width * sizeof(float));
}

static void store_batch(struct setup *setup) {
    struct device *device = setup->trial->device;
    device->ops->write_rows(device, setup->qkv, setup->batch.row_count, setup->staged);
    device->ops->split_qkv(device, &setup->batch, &setup->split);
}

static void run_batch(struct setup *setup) {
    struct device *device = setup->trial->device;
    store_batch(setup);
    device->ops->attention(device, &setup->batch, &setup->op);
    read_back(setup->trial, setup->op.out, setup->batch.row_count, setup->staged);
    for (size_t row = 0, width = setup->out_width; row < (size_t)setup->batch.row_count; row++)
        memcpy(setup->got + setup->sources[row] * width, setup->staged + row * width, width * sizeof(float));
    setup->batch.row_count = setup->batch.sequence_count = 0;
}

/* `history` gives the input row at each index of the row's sequence; it sees those from `begin` to `end`. */
static void report_head(const struct setup *setup, int row, int head, const int32_t *history, int begin,
                        int end) {
    const struct attention_op *op = &setup->op;
    const struct head_shape shape = op->shape;
    const int kv_head = head / (shape.heads / shape.kv_heads);
    const float *query = setup->input + (size_t)row * setup->width + head * shape.key_size;
    double sums[128] = {0}, total = setup->sinks ? exp((double)setup->sinks[head]) : 0, logit_size = 6;
    for (int index = begin; index < end && setup->trial->wants_formula; index++) {
        const float *source = setup->input + (size_t)history[index] * setup->width;
        const float *key = source + (shape.heads + kv_head) * shape.key_size;
        const float *value = shape.value_in_key ? key
                                                : source + (shape.heads + shape.kv_heads) * shape.key_size +
                                                      kv_head * shape.value_size;
        double logit = 0, size = 0;
        for (int i = 0; i < shape.key_size; i++) {
            logit += (double)op->scale * query[i] * key[i];
            size += fabs((double)op->scale * query[i] * key[i]);
        }
        logit_size = fmax(logit_size, size);
        total += exp(logit);
        for (int i = 0; i < shape.value_size; i++) sums[i] += exp(logit) * value[i];
    }
    /* A logit's error changes its weight and the total by as much; then come the two sums, and the merges. */
    const double bound =
        MAX_VALUE * ROUNDING * (2 * (shape.key_size + 4) * logit_size + 2 * (end - begin) + 64);
    for (int i = 0; i < shape.value_size; i++)
        trial_report(setup->trial, setup->got[(size_t)row * setup->out_width + head * shape.value_size + i],
                     total > 0 ? sums[i] / total : 0, bound);
}

static void report_row(const struct setup *setup, const int32_t *history, int index) {
    const int window = setup->op.window, begin = window ? MAX(0, index + 1 - window) : 0;
    for (int head = 0; head < setup->op.shape.heads; head++)
        report_head(setup, history[index], head, history, begin, index + 1);
}

static int32_t *count_from(struct trial *trial, int first, int count) {
    int32_t *numbers = trial_alloc(trial, count, sizeof *numbers);
    for (int i = 0; i < count; i++) numbers[i] = first + i;
    return numbers;
}

/* Moves a sequence's first page to a spare one, in two pieces, as the prefix cache would copy it. */
static void move_first_page(struct setup *setup, int32_t *pages, int32_t spare, int filled) {
    struct device *device = setup->trial->device;
    const int size = setup->layout.page_size, count = MIN(filled, size), part = count / 3;
    device->ops->copy_kv(device, setup->op.kv.cache, pages[0] * size, spare * size, part);
    device->ops->copy_kv(device, setup->op.kv.cache, pages[0] * size + part, spare * size + part,
                         count - part);
    pages[0] = spare;
}

/* Ragged batches of several sequences, each at its own stage. */
void check_paged_attention(struct trial *trial) {
    const int sequences = draw_between(trial, 1, MAX_SEQUENCES);
    int starts[MAX_SEQUENCES + 1] = {0}, done[MAX_SEQUENCES] = {0};
    for (int i = 0; i < sequences; i++)
        starts[i + 1] = starts[i] + (i ? draw_between(trial, 1, 40)
                                       : DRAW_FROM(trial, 1, 15, 17, 127, 128, 129, 200, 290));
    struct setup setup;
    draw_setup(&setup, trial, starts[sequences]);
    const int page_size = setup.layout.page_size, each = DIV_UP(MAX(starts[1], 40), page_size);
    int32_t *pages = dirty_cache(&setup, sequences * each + 1);

    for (int fed = 0; fed < starts[sequences];) {
        for (int i = 0; i < sequences; i++) {
            const int count = trial_chunk(trial, starts[i + 1] - starts[i] - done[i]);
            if (count) begin_sequence(&setup, pages + i * each);
            for (int end = done[i] + count; done[i] < end; done[i]++)
                add_row(&setup, starts[i] + done[i], done[i], slot_of(&setup, pages + i * each, done[i]));
        }
        const bool first = fed == 0;
        fed += setup.batch.row_count;
        run_batch(&setup);
        if (first) move_first_page(&setup, pages, pages[sequences * each], done[0]);
    }
    for (int i = 0; i < sequences; i++) {
        const int32_t *history = count_from(trial, starts[i], done[i]);
        for (int index = 0; index < done[i]; index++) report_row(&setup, history, index);
    }
}

/* Two decodes, so long and with so many heads that threads must take their blocks in several waves. The
 * longer one's tiles go on after the other's have ended. */
void check_long_attention(struct trial *trial) {
    const int length = draw_between(trial, 2100, 2300), shorter = length / DRAW_FROM(trial, 2, 40);
    struct setup setup;
    draw_setup_with(&setup, trial, length, 200, 2);
    setup.op.window = 0;
    const int32_t *pages = dirty_cache(&setup, DIV_UP(length, setup.layout.page_size));
    begin_sequence(&setup, pages);
    for (int index = 0; index < length; index++) add_row(&setup, index, index, slot_of(&setup, pages, index));
    store_batch(&setup);

    setup.batch.row_count = setup.batch.sequence_count = 0;
    const int last[] = {shorter - 1, length - 1};
    for (size_t i = 0; i < COUNT_OF(last); i++) {
        begin_sequence(&setup, pages);
        add_row(&setup, last[i], last[i], slot_of(&setup, pages, last[i]));
    }
    run_batch(&setup);
    for (size_t i = 0; i < COUNT_OF(last); i++) report_row(&setup, count_from(trial, 0, length), last[i]);
}

/* Fed at once or in chunks, the nodes run as a tree. One by one, each node's path runs as if it had been
 * accepted, which must give the same bits. */
void check_tree_attention(struct trial *trial) {
    const int prefix = DRAW_FROM(trial, 0, 5, 16, 120, 127, 128, 250),
              nodes = draw_between(trial, 1, MAX_NODES);
    struct setup setup;
    draw_setup(&setup, trial, prefix + nodes);
    const int32_t *pages = dirty_cache(&setup, DIV_UP(prefix + nodes, setup.layout.page_size));
    int32_t **histories = trial_alloc(trial, nodes, sizeof *histories), path_slots[MAX_NODES][MAX_NODES];
    const int32_t **paths = trial_alloc(trial, nodes, sizeof *paths);
    int depths[MAX_NODES] = {0};
    for (int node = 0; node < nodes; node++) {
        const int parent = node ? draw_between(trial, MAX(0, node - 3), node - 1) : 0;
        histories[node] = count_from(trial, 0, prefix + nodes);
        if (node) memcpy(histories[node], histories[parent], (prefix + nodes) * sizeof(int32_t));
        depths[node] = node ? depths[parent] + 1 : 0;
        histories[node][prefix + depths[node]] = prefix + node;
        for (int depth = 0; depth <= depths[node]; depth++)
            path_slots[node][depth] = slot_of(&setup, pages, histories[node][prefix + depth]);
        paths[node] = path_slots[node];
    }

    begin_sequence(&setup, pages);
    for (int index = 0; index < prefix; index++) add_row(&setup, index, index, slot_of(&setup, pages, index));
    run_batch(&setup);
    for (int first = 0, count;
         (count = MIN(trial_chunk(trial, nodes - first), trial->feeding == IN_CHUNKS ? 7 : nodes));
         first += count) {
        struct batch_sequence *sequence = begin_sequence(&setup, pages);
        if (trial->feeding == ONE_BY_ONE) {
            for (int index = prefix; index <= prefix + depths[first]; index++)
                add_row(&setup, histories[first][index], index, slot_of(&setup, pages, index));
        } else {
            sequence->paths = paths + first;
            sequence->tree_start = prefix;
            for (int node = first; node < first + count; node++)
                add_row(&setup, prefix + node, prefix + depths[node], paths[node][depths[node]]);
        }
        run_batch(&setup);
    }
    for (int node = 0; node < nodes; node++) report_row(&setup, histories[node], prefix + depths[node]);
}
