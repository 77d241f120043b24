/* Every rank routes and sorts every token alike, so nothing need be sent out: a group of experts takes its
 * run of the sorted rows. Each rank then gets its columns of all the outputs, and combines those. */
#include "layers/moe/traffic.h"

static struct cut stage_columns(const struct dispatcher *dispatcher) {
    return cut_columns(&dispatcher->ranks, TEAM_STAGE, dispatcher->traffic->hidden_size);
}

static bool reserve(struct dispatcher *dispatcher, const struct expert_shape *shape, int max_pairs,
                    ud_error *error) {
    struct device *device = dispatcher->device;
    if (!traffic_reserve(dispatcher, shape, max_pairs, max_pairs, error)) return false;
    const int width = cut_kept(stage_columns(dispatcher), dispatcher->ranks.rank).count;
    return (dispatcher->traffic->returned = device->ops->new_buffer(device, max_pairs, width, false, error));
}

static struct spread batch_spread(const struct dispatcher *dispatcher) {
    const struct cut columns =
        cut_columns(&dispatcher->ranks, TEAM_EXPERTS, dispatcher->traffic->hidden_size);
    return (struct spread){dispatcher->batch.edges, columns.ways, columns};
}

/* The sizes of what comes back depend on the counts. All take the first rank's, so that one whose device has
 * failed still sends and receives what the others expect. */
static void agree_on_counts(const struct dispatcher *dispatcher) {
    const struct expert_traffic *traffic = dispatcher->traffic;
    const struct mesh *mesh = &dispatcher->mesh;
    int edges[MAX_STAGE_RANKS + 1] = {0};
    for (int rank = 1; rank <= mesh->size; rank++) edges[rank] = traffic->experts;
    for (int i = 0; i < traffic->experts; i++) traffic->table[i] = (int32_t)traffic->counts[i];
    link_share(mesh->link, traffic->table, edges);
    bool same = true;
    for (int i = 0; i < traffic->experts; i++) {
        same &= traffic->counts[i] == traffic->table[i];
        traffic->counts[i] = traffic->table[i];
    }
    if (same) return;
    ud_error error;
    error_set(&error, UD_ERR_INTERNAL, "rank %d routed the tokens otherwise than the first rank did",
              mesh->rank);
    link_fail(mesh->link, &error);
}

static void dispatch(struct dispatcher *dispatcher, int rows, const struct device_buffer *in) {
    static const int64_t no_rows = 0;
    struct device *device = dispatcher->device;
    struct expert_batch *batch = &dispatcher->batch;
    const struct expert_traffic *traffic = dispatcher->traffic;
    traffic_sort(dispatcher, rows, in);
    traffic_count(dispatcher, rows);
    agree_on_counts(dispatcher);
    for (int group = 0; group < dispatcher->ranks.expert_groups; group++) {
        const struct share experts = experts_of_group(&dispatcher->ranks, traffic->experts, group);
        batch->edges[group + 1] = batch->edges[group];
        for (int i = 0; i < experts.count; i++)
            batch->edges[group + 1] += (int)traffic->counts[experts.first + i];
    }
    mesh_take_rows(&dispatcher->mesh, traffic->sorted,
                   spread_rows(batch_spread(dispatcher), dispatcher->mesh.rank), batch->rows);
    device->ops->write_groups(device, batch->groups,
                              traffic->own.count ? traffic->counts + traffic->own.first : &no_rows,
                              GROUP_LIST_COUNTS);
}

static void send_back(struct dispatcher *dispatcher) {
    const int all[] = {0, dispatcher->batch.edges[dispatcher->ranks.expert_groups]};
    const struct move move = {.in = dispatcher->batch.out,
                              .from = batch_spread(dispatcher),
                              .out = dispatcher->traffic->returned,
                              .to = {all, dispatcher->mesh.size, stage_columns(dispatcher)}};
    mesh_move(&dispatcher->mesh, &move);
}

const struct dispatcher_ops grouped_dispatcher = {reserve, dispatch, send_back, traffic_combine};
