/* Trials of what touches the KV cache. A cache cannot be read, so they write it by splitting rows, and look
 * at it by attending. Only a split's own trial asks it for norms and rotation. */
#include <math.h>

#include "base/random.h"
#include "device/trial/run.h"

enum {
    LAYERS = 2,
    PAGES = 5,
    SHORT_ROWS = 6,
    TRIAL_WINDOW = 5, /* so small that one key more or less shows */
    REPEATS = 4,
};

/* A long sequence, one that shares its first page, and two short ones. */
static const int32_t long_pages[] = {3, 1}, sharing_pages[] = {3, 0}, short_pages[] = {4},
                     fresh_pages[] = {2};

struct scene {
    struct run *run;
    struct run_batch *batch;
    struct rows source, heads, angles, queries, out; /* `source` is qkv, or the compressed key */
    struct split_qkv_op split;
    struct split_latent_op latent;
    struct attention_op attention;
    int max_rows;
};

static void make_cache(struct scene *scene) {
    struct run *run = scene->run;
    const struct kv_layout layout = {LAYERS, run->op->heads, run->bench->kv_dtype, run->bench->page_size};
    struct kv_place *place = &scene->attention.kv;
    if (run->failed) return;
    run_check(run, (place->cache = run->ops->new_kv(run->device, &layout, PAGES, &run->error)));
    place->layer = LAYERS - 1;
}

static void make_split(struct scene *scene) {
    struct run *run = scene->run;
    const struct op_case *op = run->op;
    const struct head_shape shape = op->heads;
    const int rows = scene->max_rows;
    const int rotary_size = shape.value_in_key ? shape.key_size - shape.value_size : op->rotary_size;
    if (rotary_size) scene->angles = run_rows(run, rows, rotary_size, true);
    if (shape.value_in_key) {
        scene->source = run_rows(run, rows, shape.key_size, false);
        scene->heads = run_rows(run, rows, shape.heads * op->query_head_size, false);
        scene->latent = (struct split_latent_op){.shape = shape,
                                                 .heads = scene->heads.buffer,
                                                 .compressed = scene->source.buffer,
                                                 .norm = run_vector(run, shape.value_size, 0.625f, 0.25f),
                                                 .epsilon = LOUD_EPSILON,
                                                 .angles = scene->angles.buffer,
                                                 .interleaved = op->interleaved,
                                                 .queries = scene->queries.buffer};
        return;
    }
    scene->source = run_rows(
        run, rows, scene->queries.width + shape.kv_heads * (shape.key_size + shape.value_size), false);
    scene->split = (struct split_qkv_op){.shape = shape,
                                         .qkv = scene->source.buffer,
                                         .epsilon = LOUD_EPSILON,
                                         .angles = scene->angles.buffer,
                                         .rotary_size = rotary_size,
                                         .interleaved = op->interleaved,
                                         .queries = scene->queries.buffer};
    if (!op->head_norms) return;
    scene->split.query_norm = run_vector(run, shape.key_size, 0.625f, 0.25f);
    scene->split.key_norm = run_vector(run, shape.key_size, 0.625f, 0.25f);
}

/* The scale is not the usual one, and spreads the logits enough for a wrong key to show. */
static struct scene make_scene(struct run *run, int max_rows) {
    const struct op_case *op = run->op;
    const struct head_shape shape = op->heads;
    struct scene scene = {.run = run, .batch = run_batch_new(run, max_rows), .max_rows = max_rows};
    scene.queries = run_rows(run, max_rows, shape.heads * shape.key_size, false);
    scene.out = run_rows(run, max_rows, shape.heads * shape.value_size, false);
    scene.attention = (struct attention_op){.shape = shape,
                                            .queries = scene.queries.buffer,
                                            .scale = 3 / sqrtf((float)shape.key_size),
                                            .window = MIN(op->window, TRIAL_WINDOW),
                                            .sinks = op->sinks ? run_vector(run, shape.heads, 1, 2) : NULL,
                                            .out = scene.out.buffer};
    make_split(&scene);
    make_cache(&scene);
    return scene;
}

static bool open_scene(struct scene *scene, struct run *run, int max_rows) {
    *scene = make_scene(run, max_rows);
    return run_reserve(run, max_rows, run->op->heads);
}

static void add(const struct scene *scene, const int32_t *pages, int start, int count) {
    run_batch_add(scene->run, scene->batch, pages, start, count);
}

static void write_angles(const struct scene *scene, int rows) {
    const int pairs = scene->angles.width / 2;
    for (int i = 0; i < rows * pairs; i++) {
        const float angle = (float)(2 * M_PI * random_unit(run_draw(scene->run)));
        float *cosine = scene->angles.values + i / pairs * 2 * pairs + i % pairs;
        cosine[0] = bf16_to_f32(f32_to_bf16(cosf(angle)));
        cosine[pairs] = bf16_to_f32(f32_to_bf16(sinf(angle)));
    }
    run_send(scene->run, &scene->angles, rows);
}

static void begin(const struct scene *scene) {
    struct run *run = scene->run;
    const int rows = scene->batch->batch.row_count;
    run_begin_step(run, scene->batch);
    run_write(run, &scene->source, rows);
    if (scene->angles.buffer) write_angles(scene, rows);
    if (!scene->heads.buffer) return;
    run_write(run, &scene->heads, rows);
    run_write(run, &scene->queries, rows);
}

static void split(struct scene *scene) {
    const struct run *run = scene->run;
    scene->split.kv = scene->latent.kv = scene->attention.kv;
    if (scene->heads.buffer)
        run->ops->split_latent(run->device, &scene->batch->batch, &scene->latent);
    else
        run->ops->split_qkv(run->device, &scene->batch->batch, &scene->split);
}

/* These two end the batch. */
static void store(struct scene *scene) {
    begin(scene);
    split(scene);
    run_batch_clear(scene->batch);
}

static void attend(struct scene *scene) {
    struct run *run = scene->run;
    begin(scene);
    split(scene);
    run->ops->attention(run->device, &scene->batch->batch, &scene->attention);
    run_record(run, &scene->out, scene->batch->batch.row_count, false);
    run_batch_clear(scene->batch);
}

/* Stops the long sequence `room` short of its first page's end. Returns its length. */
static int store_prefixes(struct scene *scene, int room) {
    const int length = scene->run->bench->page_size - room;
    add(scene, long_pages, 0, length);
    add(scene, short_pages, 0, SHORT_ROWS);
    store(scene);
    return length;
}

static void try_paged(struct scene *scene) {
    const int length = store_prefixes(scene, 2);
    add(scene, short_pages, SHORT_ROWS, 1);
    add(scene, long_pages, length, 4);
    add(scene, fresh_pages, 0, 3);
    attend(scene);

    add(scene, long_pages, length + 4, 1);
    add(scene, fresh_pages, 3, 1);
    add(scene, sharing_pages, length + 2, 1);
    add(scene, short_pages, SHORT_ROWS + 1, 1);
    attend(scene);
}

/* One tree crosses a page's end, and one follows so few keys that a sibling among them shows. */
static void try_tree(struct scene *scene) {
    enum { NODES = 5, TREES = 2 };
    static const int parents[NODES] = {-1, 0, 0, 2, 1};
    int32_t paths[TREES][NODES][NODES];
    const int32_t *path_of[TREES][NODES];
    const int starts[TREES] = {store_prefixes(scene, 2), SHORT_ROWS};
    struct run_batch *batch = scene->batch;
    for (int tree = 0; tree < TREES; tree++) {
        int32_t *indices = batch->indices + tree * NODES;
        add(scene, tree ? short_pages : long_pages, starts[tree], NODES);
        for (int node = 0; node < NODES; node++) {
            const int depth = node ? indices[parents[node]] - starts[tree] + 1 : 0;
            if (node) memcpy(paths[tree][node], paths[tree][parents[node]], depth * sizeof(int32_t));
            paths[tree][node][depth] = batch->slots[tree * NODES + node];
            indices[node] = starts[tree] + depth;
            path_of[tree][node] = paths[tree][node];
        }
        batch->sequences[tree].paths = path_of[tree];
        batch->sequences[tree].tree_start = starts[tree];
    }
    add(scene, fresh_pages, 0, 2);
    attend(scene);
}

void try_attention(struct run *run) {
    struct scene scene;
    if (!open_scene(&scene, run, run->bench->page_size + SHORT_ROWS)) return;
    if (run->op->tree)
        try_tree(&scene);
    else
        try_paged(&scene);
}

void try_split(struct run *run) {
    struct scene scene;
    if (!open_scene(&scene, run, SEVERAL_ROWS)) return;
    add(&scene, short_pages, 0, SEVERAL_ROWS - 2);
    add(&scene, fresh_pages, 0, 2);
    store(&scene);
    run_record(run, &scene.queries, SEVERAL_ROWS, false);
    add(&scene, fresh_pages, 2, 1);
    store(&scene);
    run_record(run, &scene.queries, 1, false);
    run_close_detour(run);

    add(&scene, fresh_pages, 3, 1);
    add(&scene, short_pages, SEVERAL_ROWS - 2, 1);
    attend(&scene);
}

/* A prefix goes to another page, and then one later slot to another offset. */
void try_copy_kv(struct run *run) {
    const int from = short_pages[0] * run->bench->page_size, to = fresh_pages[0] * run->bench->page_size;
    struct scene scene;
    if (!open_scene(&scene, run, SHORT_ROWS)) return;
    struct kv_place *place = &scene.attention.kv;
    for (place->layer = 0; place->layer < LAYERS; place->layer++) {
        add(&scene, short_pages, 0, SHORT_ROWS);
        store(&scene);
    }
    run->ops->copy_kv(run->device, place->cache, from, to, 3);
    run->ops->copy_kv(run->device, place->cache, from + SHORT_ROWS - 1, to + 3, 1);
    run_read(run, &scene.queries, 0);
    run_close_detour(run);
    for (place->layer = 0; place->layer < LAYERS; place->layer++) {
        add(&scene, fresh_pages, 4, 1);
        add(&scene, short_pages, SHORT_ROWS, 1);
        attend(&scene);
    }
}

static void decode(struct scene *scene, const struct device_matrix *table, struct device_buffer *embedded) {
    const struct run *run = scene->run;
    run->ops->embed(run->device, &scene->batch->batch, table, 1, embedded);
    split(scene);
    run->ops->attention(run->device, &scene->batch->batch, &scene->attention);
}

/* Each time brings new tokens, rows, lengths and slots. In the last, the long sequence enters a new page. */
void try_replay(struct run *run) {
    const int rows = MIN(run->bench->max_graph_rows, 2);
    run->absent = rows == 0 || !run->bench->device->ops->begin_repeat;
    if (run->absent) return;
    const struct device_matrix *matrix = run_small_table(run);
    const struct rows embedded = run_rows(run, rows, SMALL_TABLE, false);
    struct scene scene;
    if (!open_scene(&scene, run, run->bench->page_size + SHORT_ROWS)) return;

    const struct batch *batch = &scene.batch->batch;
    const int length = store_prefixes(&scene, REPEATS - 1);
    for (int i = 0; i < REPEATS && !run->failed; i++) {
        add(&scene, long_pages, length + i, 1);
        if (rows > 1) add(&scene, short_pages, SHORT_ROWS + i, 1);
        for (int row = 0; row < rows; row++) scene.batch->tokens[row] = 1 + 2 * i + row;
        begin(&scene);
        const bool replayed = run->ops->begin_repeat && run->ops->begin_repeat(run->device, batch);
        if (!replayed) decode(&scene, matrix, embedded.buffer);
        if (!replayed && run->ops->end_repeat && !run->ops->end_repeat(run->device))
            decode(&scene, matrix, embedded.buffer);
        run->replayed |= replayed;
        run_record(run, &embedded, rows, false);
        run_record(run, &scene.out, rows, false);
        run_batch_clear(scene.batch);
    }
}
