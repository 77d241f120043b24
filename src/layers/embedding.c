#include "layers/embedding.h"

#include <assert.h>

size_t embedding_row_bytes(const struct embedding *embedding, int hidden_size) {
    return embedding_is_cut(embedding) ? 2 * sizeof(float) * hidden_size : 0;
}

bool embedding_reserve(struct embedding *embedding, struct pass *pass, int max_rows, ud_error *error) {
    const int hidden = pass->config->hidden_size;
    const struct buffer_plan plans[] = {{&embedding->own_rows, hidden}, {&embedding->rows_by_rank, hidden}};
    return !embedding_is_cut(embedding) ||
           (mesh_make_buffers(&pass->mesh, plans, COUNT_OF(plans), max_rows, error) &&
            (embedding->own_tokens = arena_alloc(&pass->arena, max_rows, sizeof(int32_t), "a step", error)) &&
            (embedding->places = arena_alloc(&pass->arena, max_rows, sizeof(int32_t), "a step", error)));
}

const struct batch *embedding_prepare(struct embedding *embedding, const struct pass *pass,
                                      const struct batch *batch) {
    if (!embedding_is_cut(embedding)) return batch;
    const int own = pass->ranks.rank % embedding->tokens.ways;
    memset(embedding->own_tokens, 0, batch->row_count * sizeof *embedding->own_tokens);
    for (int rank = 0, place = 0; rank < embedding->tokens.ways; embedding->edges[++rank] = place) {
        const struct share share = cut_share(embedding->tokens, rank);
        for (int row = 0; row < batch->row_count; row++) {
            const int32_t token = batch->tokens[row] - share.first;
            if (token < 0 || token >= share.count) continue;
            if (rank == own) embedding->own_tokens[place - embedding->edges[own]] = token;
            embedding->places[row] = place++;
        }
    }
    assert(embedding->edges[embedding->tokens.ways] == batch->row_count); /* a pick needs the whole table */
    embedding->batch = *batch;
    embedding->batch.tokens = embedding->own_tokens;
    return &embedding->batch;
}

void embedding_run(const struct embedding *embedding, const struct pass *pass, float scale,
                   struct device_buffer *out) {
    struct device *device = pass->device;
    if (!embedding_is_cut(embedding)) {
        device->ops->embed(device, pass->batch, embedding->table, scale, out);
        return;
    }
    /* Nothing passes between attention groups, so it does not matter how the others' rows are spread. */
    const int team = embedding->tokens.ways, own_group = pass->ranks.rank / team;
    int edges[MAX_STAGE_RANKS + 1];
    for (int rank = 0; rank <= pass->ranks.size; rank++)
        edges[rank] =
            pass->group_edges[rank / team] + (rank / team == own_group ? embedding->edges[rank % team] : 0);
    const struct cut whole = uncut(pass->config->hidden_size);
    const struct move move = {.in = embedding->own_rows,
                              .from = {edges, 1, whole},
                              .out = embedding->rows_by_rank,
                              .to = pass_by_group(pass, whole)};
    device->ops->embed(device, pass->batch, embedding->table, scale, embedding->own_rows);
    device->ops->gather_rows(device, mesh_move(&pass->mesh, &move), embedding->places, pass->rows, out);
}
