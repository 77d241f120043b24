/* A long prompt in two chunks, a crowd of short sequences, decodes alone and together, and a large tree. */
#include <math.h>

#include "cuda/large.h"

enum {
    SEQUENCES = 150,
    LONG_ROWS = 700,
    SHORT_ROWS = 3,
    NODES = 40,
    MOST_ROWS = LONG_ROWS + SEQUENCES * SHORT_ROWS,
    LONGEST = 2 * LONG_ROWS + 2 * NODES,
    GRID_SIDE = 21,
};

struct scene {
    struct run *run;
    struct run_batch *rows;
    struct batch_sequence sequences[SEQUENCES];
    struct batch batch;
    int32_t *pages[SEQUENCES];
    int lengths[SEQUENCES];
    struct rows source, heads, angles, queries, out;
    const struct device_vector *norm;
    struct attention_op op;
};

/* The long sequence's pages run backwards. Returns how many there are. */
static int deal_pages(struct scene *scene) {
    int dealt = 0;
    for (int i = 0; i < SEQUENCES; i++) {
        const int count = i ? 1 : DIV_UP(LONGEST, scene->run->bench->page_size);
        scene->pages[i] = run_alloc(scene->run, count, sizeof(int32_t));
        for (int page = count - 1; scene->pages[i] && page >= 0; page--) scene->pages[i][page] = dealt++;
    }
    return dealt;
}

static bool open_scene(struct scene *scene, struct run *run) {
    const struct op_case *op = run->op;
    const struct head_shape shape = op->heads;
    const int keys = shape.kv_heads * shape.key_size, values = shape.kv_heads * shape.value_size;
    *scene = (struct scene){.run = run, .rows = run_batch_new(run, MOST_ROWS)};
    scene->queries = run_rows(run, MOST_ROWS, shape.heads * shape.key_size, false);
    scene->out = run_rows(run, MOST_ROWS, shape.heads * shape.value_size, false);
    scene->source =
        run_rows(run, MOST_ROWS, shape.value_in_key ? keys : scene->queries.width + keys + values, false);
    if (op->rotary_size) scene->angles = run_rows(run, MOST_ROWS, op->rotary_size, true);
    if (shape.value_in_key) scene->heads = run_rows(run, MOST_ROWS, shape.heads * op->query_head_size, false);
    if (shape.value_in_key || op->head_norms) scene->norm = run_vector(run, shape.value_size, 0.625f, 0.25f);
    /* The scale makes a few keys outweigh a long context, so that each counts. */
    scene->op = (struct attention_op){.shape = shape,
                                      .queries = scene->queries.buffer,
                                      .scale = 8 / sqrtf((float)shape.key_size),
                                      .window = op->window,
                                      .sinks = op->sinks ? run_vector(run, shape.heads, 4, 4) : NULL,
                                      .out = scene->out.buffer};
    const struct kv_layout layout = {1, shape, run->bench->kv_dtype, run->bench->page_size};
    const int pages = deal_pages(scene);
    if (!run->failed)
        run_check(run, (scene->op.kv.cache = run->ops->new_kv(run->device, &layout, pages, &run->error)));
    if (!run_reserve(run, MOST_ROWS, shape)) return false;
    scene->batch = scene->rows->batch;
    scene->batch.sequences = scene->sequences;
    return true;
}

static struct batch_sequence *add(struct scene *scene, int number, int count) {
    struct batch_sequence *sequence = &scene->sequences[scene->batch.sequence_count++];
    *sequence = (struct batch_sequence){scene->batch.row_count, count, scene->pages[number], NULL, 0};
    for (int i = 0; i < count; i++) {
        const int row = scene->batch.row_count++,
                  index = scene->rows->indices[row] = scene->lengths[number]++;
        scene->rows->slots[row] = slot_in_pages(sequence->pages, scene->run->bench->page_size, index);
    }
    return sequence;
}

static void attend(struct scene *scene) {
    struct run *run = scene->run;
    const struct attention_op *op = &scene->op;
    const struct rows *inputs[] = {&scene->source, &scene->heads, &scene->angles, &scene->queries};
    if (run->ops->begin_step) run->ops->begin_step(run->device, &scene->batch);
    for (size_t i = 0; i < COUNT_OF(inputs); i++)
        if (inputs[i]->buffer) run_write(run, inputs[i], scene->batch.row_count);
    if (scene->heads.buffer)
        run->ops->split_latent(run->device, &scene->batch,
                               &(struct split_latent_op){op->shape, scene->heads.buffer, scene->source.buffer,
                                                         scene->norm, LOUD_EPSILON, scene->angles.buffer,
                                                         run->op->interleaved, scene->queries.buffer,
                                                         op->kv});
    else
        run->ops->split_qkv(run->device, &scene->batch,
                            &(struct split_qkv_op){op->shape, scene->source.buffer, scene->norm, scene->norm,
                                                   LOUD_EPSILON, scene->angles.buffer, run->op->rotary_size,
                                                   run->op->interleaved, scene->queries.buffer, op->kv});
    run->ops->attention(run->device, &scene->batch, op);
    run_record(run, &scene->out, scene->batch.row_count, false);
    scene->batch.row_count = scene->batch.sequence_count = 0;
}

static void attend_tree(struct scene *scene) {
    int32_t paths[NODES][NODES];
    const int32_t *path_of[NODES];
    const int start = scene->lengths[0];
    add(scene, 1, 1);
    struct batch_sequence *tree = add(scene, 0, NODES);
    int32_t *indices = scene->rows->indices + tree->first_row;
    for (int node = 0; node < NODES; node++) {
        const int parent = node ? node - 1 - (int)(run_draw(scene->run) % MIN(node, 4)) : 0;
        const int depth = node ? indices[parent] - start + 1 : 0;
        if (node) memcpy(paths[node], paths[parent], depth * sizeof(int32_t));
        paths[node][depth] = scene->rows->slots[tree->first_row + node];
        indices[node] = start + depth;
        path_of[node] = paths[node];
    }
    tree->paths = path_of;
    tree->tree_start = start;
    attend(scene);
}

void try_long_attention(struct run *run) {
    struct scene scene;
    if (!open_scene(&scene, run)) return;
    add(&scene, 0, LONG_ROWS);
    attend(&scene);
    for (int i = SEQUENCES - 1; i >= 0; i--) add(&scene, i, i ? 1 + i % SHORT_ROWS : LONG_ROWS);
    attend(&scene);
    for (int crowd = 1; crowd <= SEQUENCES; crowd = 12 * crowd) {
        for (int i = 0; i < crowd; i++) add(&scene, i, 1);
        attend(&scene);
    }
    attend_tree(&scene);
}

void try_many_patches(struct run *run) {
    try_patches_on_grid(run, GRID_SIDE);
}
