/* Routes and groups. They stay on the card, so the host sizes each launch for the worst routing. */
#include "device/cuda/module/operations.h"

struct device_routes {
    struct card_routes card;
};

static struct device_routes *new_routes(struct device *device, int pairs, ud_error *error) {
    struct gpu *gpu = gpu_of(device);
    struct device_routes *routes = gpu_allocate_handle(gpu, sizeof *routes);
    if (routes) {
        routes->card.experts = gpu_allocate(gpu, pairs * sizeof(int32_t));
        routes->card.places = gpu_allocate(gpu, pairs * sizeof(int32_t));
        routes->card.weights = gpu_allocate(gpu, pairs * sizeof(float));
    }
    return gpu_made(gpu, routes, error);
}

static struct device_groups *new_groups(struct device *device, int count, ud_error *error) {
    struct gpu *gpu = gpu_of(device);
    struct device_groups *groups = gpu_allocate_handle(gpu, sizeof *groups);
    if (groups)
        groups->card =
            (struct card_groups){.count = count, .starts = gpu_allocate(gpu, (count + 1) * sizeof(int32_t))};
    return gpu_made(gpu, groups, error);
}

/* Routing is uneven, so a size must hold the average group with room to spare: twice over for the thinnest.
 */
static int tile_rows_for(int groups, int rows, int most) {
    if (most <= THIN_ROWS || 2 * rows <= groups * THIN_ROWS) return THIN_ROWS;
    return most <= MEDIUM_ROWS || 4 * rows <= 3 * groups * MEDIUM_ROWS ? MEDIUM_ROWS : WIDE_ROWS;
}

/* For `rows` in all, of which no group has more than `most`. Smaller lists stay in place for their graphs. */
static void plan_tiles(struct gpu *gpu, struct device_groups *groups, int rows, int most) {
    struct card_groups *card = &groups->card;
    groups->rows = rows;
    card->tile_rows = tile_rows_for(card->count, rows, most);
    card->tile_count = MIN(rows, card->count + rows / card->tile_rows);
    if (card->tile_count <= groups->tile_capacity) return;
    const int capacity = 2 * (card->count + card->tile_count);
    card->tiles = gpu_allocate(gpu, capacity * sizeof *card->tiles);
    groups->tile_capacity = card->tiles ? capacity : 0;
}

static void write_routes(struct device *device, struct device_routes *routes, int rows, int top_k,
                         const int32_t *experts, const float *weights) {
    routes->card.top_k = top_k;
    gpu_upload(gpu_of(device), routes->card.experts, experts, (size_t)rows * top_k * sizeof *experts);
    gpu_upload(gpu_of(device), routes->card.weights, weights, (size_t)rows * top_k * sizeof *weights);
}

static void write_groups(struct device *device, struct device_groups *groups, const int64_t *list,
                         enum group_list_kind kind) {
    struct gpu *gpu = gpu_of(device);
    const int count = groups->card.count;
    int32_t *starts = gpu_stage(gpu, (count + 1) * sizeof *starts), most = 0;
    if (!starts) return;
    starts[0] = 0;
    for (int i = 0; i < count; i++) {
        starts[i + 1] = (int32_t)list[i] + (kind == GROUP_LIST_COUNTS ? starts[i] : 0);
        most = MAX(most, starts[i + 1] - starts[i]);
    }
    gpu_send(gpu, groups->card.starts, starts, (count + 1) * sizeof *starts);
    plan_tiles(gpu, groups, starts[count], most);
    LAUNCH(gpu, cut_tiles, groups->card);
}

static void download(struct gpu *gpu, void *to, const void *from, size_t bytes) {
    const void *staged = gpu_fetch(gpu, from, bytes);
    if (staged) memcpy(to, staged, bytes);
}

static bool read_routes(struct device *device, const struct device_routes *routes, int rows, int32_t *experts,
                        float *weights, ud_error *error) {
    const size_t pairs = (size_t)rows * routes->card.top_k;
    download(gpu_of(device), experts, routes->card.experts, pairs * sizeof *experts);
    download(gpu_of(device), weights, routes->card.weights, pairs * sizeof *weights);
    return gpu_take_failure(gpu_of(device), error);
}

static bool read_groups(struct device *device, const struct device_groups *groups, int64_t *counts,
                        ud_error *error) {
    const int32_t *starts =
        gpu_fetch(gpu_of(device), groups->card.starts, (groups->card.count + 1) * sizeof *starts);
    for (int i = 0; starts && i < groups->card.count; i++) counts[i] = starts[i + 1] - starts[i];
    return gpu_take_failure(gpu_of(device), error);
}

static void route(struct device *device, int rows, const struct device_buffer *logits,
                  const struct routing *routing, const struct device_vector *selection_bias,
                  struct device_routes *routes) {
    routes->card.top_k = routing->top_k;
    LAUNCH(gpu_of(device), route, rows, logits->rows, routing, values_of(selection_bias), routes->card);
}

static void permute(struct device *device, int rows, const struct device_buffer *in,
                    struct device_routes *routes, struct device_buffer *out, struct device_groups *groups) {
    plan_tiles(gpu_of(device), groups, rows * routes->card.top_k, rows);
    LAUNCH(gpu_of(device), permute, rows, in->rows, routes->card, out->rows, groups->card);
}

static void combine(struct device *device, int rows, const struct combine_op *op) {
    const struct combine_call call = {op->routes->card, op->expert_rows->rows, rows_of(op->shared),
                                      rows_of(op->shared_gate), op->out->rows};
    LAUNCH(gpu_of(device), combine, rows, &call);
}

void gpu_add_experts(struct device_ops *ops) {
    ops->new_routes = new_routes;
    ops->new_groups = new_groups;
    ops->write_routes = write_routes;
    ops->write_groups = write_groups;
    ops->read_routes = read_routes;
    ops->read_groups = read_groups;
    ops->route = route;
    ops->permute = permute;
    ops->combine = combine;
}
