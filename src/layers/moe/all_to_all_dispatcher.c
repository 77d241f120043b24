/* Each rank routes tokens of its own, and their rows travel to the ranks that have their experts.
 *
 * In normal mode the counts go first. Then a row goes for each token and expert, to that expert's rank.
 *
 * In low-latency mode each rank has room for one row of every token, whatever the routing. So a token's row
 * goes at once to each rank that it chose, in the same round as the choices that say what it is for.
 *
 * After either, all know how many rows each rank has for each expert, and the way back is the same. */
#include "layers/moe/traffic.h"

static bool reserve(struct dispatcher *dispatcher, const struct expert_shape *shape, int max_pairs,
                    ud_error *error) {
    struct device *device = dispatcher->device;
    struct arena *arena = dispatcher->arena;
    /* A low-latency block has room for all of a rank's tokens, so the last may reach that far past its pairs.
     */
    const int own_tokens = DIV_UP(max_pairs / shape->top_k, dispatcher->mesh.size);
    if (!traffic_reserve(dispatcher, shape, max_pairs, own_tokens * (shape->top_k + 1), error)) return false;
    struct expert_traffic *traffic = dispatcher->traffic;
    traffic->returned = traffic->sorted;
    int32_t **per_pair[] = {&traffic->choices, &traffic->sources, &traffic->arrivals};
    for (size_t i = 0; i < COUNT_OF(per_pair); i++)
        if (!(*per_pair[i] = arena_alloc(arena, max_pairs, sizeof(int32_t), "routing", error))) return false;
    if (!(traffic->homes = arena_alloc(arena, shape->experts, sizeof(int), "routing", error))) return false;
    for (int rank = 0; rank < dispatcher->mesh.size; rank++) {
        const struct share experts = experts_of_group(&dispatcher->ranks, shape->experts, rank);
        for (int i = 0; i < experts.count; i++) traffic->homes[experts.first + i] = rank;
    }
    return (traffic->weights = arena_alloc(arena, max_pairs, sizeof(float), "routing", error)) &&
           (traffic->cursors = arena_alloc(arena, shape->experts, sizeof(int), "routing", error)) &&
           (traffic->arrived = device->ops->new_buffer(device, max_pairs, shape->hidden_size, false, error));
}

static int32_t *counts_of(const struct expert_traffic *traffic, int rank) {
    return traffic->table + (size_t)rank * traffic->experts;
}

static int rows_for(const struct expert_traffic *traffic, int sender, struct share experts) {
    int rows = 0;
    for (int i = 0; i < experts.count; i++) rows += counts_of(traffic, sender)[experts.first + i];
    return rows;
}

/* From the table: the blocks that go out and come in, and the batch's groups. Returns the batch's rows. */
static int plan_blocks(struct dispatcher *dispatcher) {
    struct expert_traffic *traffic = dispatcher->traffic;
    const struct mesh *mesh = &dispatcher->mesh;
    int sent = 0, received = 0;
    memset(traffic->counts, 0, traffic->experts * sizeof *traffic->counts);
    for (int rank = 0; rank < mesh->size; rank++) {
        const struct share experts = experts_of_group(&dispatcher->ranks, traffic->experts, rank);
        traffic->sent[rank] =
            (struct block){sent, rows_for(traffic, mesh->rank, experts), 0, traffic->hidden_size};
        traffic->received[rank] =
            (struct block){received, rows_for(traffic, rank, traffic->own), 0, traffic->hidden_size};
        sent += traffic->sent[rank].rows;
        received += traffic->received[rank].rows;
        for (int i = 0; i < traffic->own.count; i++)
            traffic->counts[i] += counts_of(traffic, rank)[traffic->own.first + i];
    }
    return received;
}

/* Points each of this rank's experts at its first row of the batch. */
static void rewind_cursors(struct expert_traffic *traffic) {
    for (int i = 0, row = 0; i < traffic->own.count; row += (int)traffic->counts[i++])
        traffic->cursors[i] = row;
}

static void order_arrivals(struct expert_traffic *traffic, int ranks) {
    rewind_cursors(traffic);
    for (int rank = 0, arrival = 0; rank < ranks; rank++)
        for (int i = 0; i < traffic->own.count; i++)
            for (int left = counts_of(traffic, rank)[traffic->own.first + i]; left > 0; left--, arrival++)
                traffic->sources[traffic->arrivals[arrival] = traffic->cursors[i]++] = arrival;
}

static int rows_in(const struct block *blocks, int ranks) {
    return blocks[ranks - 1].first_row + blocks[ranks - 1].rows;
}

/* sorted -> arrived */
static struct exchange_op rows_out(const struct dispatcher *dispatcher) {
    const struct expert_traffic *traffic = dispatcher->traffic;
    return (struct exchange_op){.kind = EXCHANGE_ANY,
                                .in = traffic->sorted,
                                .out = traffic->arrived,
                                .in_width = traffic->hidden_size,
                                .out_width = traffic->hidden_size,
                                .out_rows = rows_in(traffic->received, dispatcher->mesh.size),
                                .sent = traffic->sent,
                                .received = traffic->received,
                                .int8 = dispatcher->int8};
}

static struct exchange_op rows_back(const struct dispatcher *dispatcher) {
    const struct expert_traffic *traffic = dispatcher->traffic;
    return (struct exchange_op){.kind = EXCHANGE_ANY,
                                .in = traffic->arrived,
                                .out = traffic->sorted,
                                .in_width = traffic->hidden_size,
                                .out_width = traffic->hidden_size,
                                .out_rows = rows_in(traffic->sent, dispatcher->mesh.size),
                                .sent = traffic->received,
                                .received = traffic->sent,
                                .deferred = dispatcher->ranks.overlap_shared};
}

/* ---- Normal ---- */

static void share_counts(struct dispatcher *dispatcher, int rows) {
    struct expert_traffic *traffic = dispatcher->traffic;
    const struct mesh *mesh = &dispatcher->mesh;
    int edges[MAX_STAGE_RANKS + 1];
    traffic_count(dispatcher, rows);
    for (int i = 0; i < traffic->experts; i++)
        counts_of(traffic, mesh->rank)[i] = (int32_t)traffic->counts[i];
    for (int rank = 0; rank <= mesh->size; rank++) edges[rank] = rank * traffic->experts;
    link_share(mesh->link, traffic->table, edges);
}

/* ---- Low latency ---- */

/* Memory is indexed with the choices, so they are checked, and are harmless after a failure. */
static void read_choices(const struct dispatcher *dispatcher, int rows, int32_t *choices) {
    struct device *device = dispatcher->device;
    const struct expert_traffic *traffic = dispatcher->traffic;
    const int pairs = rows * dispatcher->top_k;
    ud_error error;
    bool read = device->ops->read_routes(device, dispatcher->routes, rows, choices, traffic->weights, &error);
    for (int i = 0; read && i < pairs; i++)
        if (choices[i] < 0 || choices[i] >= traffic->experts)
            read = FAIL(&error, UD_ERR_INTERNAL, "%s routed a row to expert %d, but there are %d",
                        device->name, choices[i], traffic->experts);
    if (read) return;
    link_fail(dispatcher->mesh.link, &error);
    for (int i = 0; i < pairs; i++) choices[i] = i % dispatcher->top_k;
}

static bool goes_to(const struct dispatcher *dispatcher, int token, int rank) {
    const struct expert_traffic *traffic = dispatcher->traffic;
    for (int i = 0; i < dispatcher->top_k; i++)
        if (traffic->homes[traffic->choices[token * dispatcher->top_k + i]] == rank) return true;
    return false;
}

/* The sort has given each pair its place, so `sorted` is free to hold what is sent. */
static void start_tokens(const struct dispatcher *dispatcher, const struct device_buffer *in) {
    struct device *device = dispatcher->device;
    struct expert_traffic *traffic = dispatcher->traffic;
    const struct mesh *mesh = &dispatcher->mesh;
    const struct share own = spread_rows(dispatcher->tokens, mesh->rank);
    int filled[MAX_STAGE_RANKS], rows = 0;
    for (int rank = 0; rank < mesh->size; rank++) {
        const struct share tokens = spread_rows(dispatcher->tokens, rank);
        traffic->sent[rank] = (struct block){rows, own.count, 0, traffic->hidden_size};
        traffic->received[rank] = (struct block){tokens.first, tokens.count, 0, traffic->hidden_size};
        for (int row = 0; row < own.count; row++)
            if (goes_to(dispatcher, own.first + row, rank)) traffic->sources[rows++] = row;
        filled[rank] = rows - traffic->sent[rank].first_row;
    }
    device->ops->gather_rows(device, in, traffic->sources, rows, traffic->sorted);
    struct exchange_op op = rows_out(dispatcher);
    op.filled = filled;
    op.deferred = true;
    link_exchange(mesh->link, device, &op);
}

static void share_tokens(struct dispatcher *dispatcher, int rows, const struct device_buffer *in) {
    struct expert_traffic *traffic = dispatcher->traffic;
    const struct mesh *mesh = &dispatcher->mesh;
    const int *tokens = dispatcher->tokens.edges;
    int edges[MAX_STAGE_RANKS + 1] = {0};
    for (int rank = 0; rank <= mesh->size; rank++) edges[rank] = tokens[rank] * dispatcher->top_k;
    read_choices(dispatcher, rows, traffic->choices + edges[mesh->rank]);
    start_tokens(dispatcher, in);
    link_share(mesh->link, traffic->choices, edges);

    memset(traffic->table, 0, (size_t)mesh->size * traffic->experts * sizeof *traffic->table);
    for (int rank = 0; rank < mesh->size; rank++) {
        int filled = 0;
        for (int pair = edges[rank]; pair < edges[rank + 1]; pair++)
            counts_of(traffic, rank)[traffic->choices[pair]]++;
        for (int token = tokens[rank]; token < tokens[rank + 1]; token++)
            filled += goes_to(dispatcher, token, mesh->rank);
        link_trim(mesh->link, rank, filled);
    }
    link_finish(mesh->link, dispatcher->device);
}

/* Here `arrived` has room for all tokens, and each rank's room starts with those that chose this one. */
static void choose_tokens(const struct dispatcher *dispatcher) {
    struct expert_traffic *traffic = dispatcher->traffic;
    const int *tokens = dispatcher->tokens.edges;
    rewind_cursors(traffic);
    for (int rank = 0; rank < dispatcher->mesh.size; rank++) {
        for (int token = tokens[rank], row = token; token < tokens[rank + 1]; token++) {
            for (int pair = token * dispatcher->top_k; pair < (token + 1) * dispatcher->top_k; pair++) {
                const int i = traffic->choices[pair] - traffic->own.first;
                if (i >= 0 && i < traffic->own.count) traffic->sources[traffic->cursors[i]++] = row;
            }
            row += goes_to(dispatcher, token, dispatcher->mesh.rank);
        }
    }
}

/* ---- Both ---- */

static bool wants_low_latency(const struct dispatcher *dispatcher) {
    const struct model_ranks *ranks = &dispatcher->ranks;
    if (ranks->dispatch != DISPATCH_AUTO) return ranks->dispatch == DISPATCH_LOW_LATENCY;
    for (int rank = 0; ranks->dispatch_capacity && rank < ranks->size; rank++)
        if (spread_rows(dispatcher->tokens, rank).count > ranks->dispatch_capacity) return false;
    return !dispatcher->prefills;
}

static void dispatch(struct dispatcher *dispatcher, int rows, const struct device_buffer *in) {
    struct device *device = dispatcher->device;
    struct expert_traffic *traffic = dispatcher->traffic;
    const bool low_latency = wants_low_latency(dispatcher);
    traffic_sort(dispatcher, rows, in);
    if (low_latency)
        share_tokens(dispatcher, rows, in);
    else
        share_counts(dispatcher, rows);
    const int batch_rows = plan_blocks(dispatcher);
    order_arrivals(traffic, dispatcher->mesh.size);
    const struct exchange_op op = rows_out(dispatcher);
    if (low_latency)
        choose_tokens(dispatcher);
    else
        link_exchange(dispatcher->mesh.link, device, &op);
    device->ops->gather_rows(device, traffic->arrived, traffic->sources, batch_rows, dispatcher->batch.rows);
    device->ops->write_groups(device, dispatcher->batch.groups, traffic->counts, GROUP_LIST_COUNTS);
}

static void send_back(struct dispatcher *dispatcher) {
    struct device *device = dispatcher->device;
    const struct expert_traffic *traffic = dispatcher->traffic;
    device->ops->gather_rows(device, dispatcher->batch.out, traffic->arrivals,
                             rows_in(traffic->received, dispatcher->mesh.size), traffic->arrived);
    const struct exchange_op op = rows_back(dispatcher);
    link_exchange(dispatcher->mesh.link, device, &op);
}

const struct dispatcher_ops all_to_all_dispatcher = {reserve, dispatch, send_back, traffic_combine};
