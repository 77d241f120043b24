/* The pair's operations. Each fetches all its inputs before it claims an output, which may be one of them. */
#include "device/fallback/pair.h"

/* An operation on its way to one side. */
struct call {
    struct pair *pair;
    enum side side;
    struct device *device;
    const struct device_ops *ops;
};

static struct call call_on(struct device *device, enum side side) {
    struct pair *pair = pair_of(device);
    return (struct call){pair, side, pair->sides[side], pair->sides[side]->ops};
}

static struct call call_for(struct device *device, enum op_kind kind) {
    return call_on(device, pair_of(device)->side_of[kind]);
}

static struct device_buffer *input(struct call call, const struct device_buffer *buffer) {
    return pair_input(call.pair, call.side, buffer);
}

static struct device_buffer *output(struct call call, struct device_buffer *buffer, int rows) {
    return pair_output(call.side, buffer, rows);
}

/* For an output that is read too, or written only in part. */
static struct device_buffer *updated(struct call call, struct device_buffer *buffer, int rows) {
    input(call, buffer);
    return output(call, buffer, rows);
}

static const struct device_vector *vector_on(struct call call, const struct device_vector *vector) {
    return vector ? ((const struct twin_vector *)vector)->on[call.side] : NULL;
}

static const struct twin_matrix *twin_of(const struct device_matrix *matrix) {
    return (const struct twin_matrix *)matrix;
}

static const struct batch *inner_batch(struct pair *pair, const struct batch *batch) {
    const struct twin_picks *picks = (const struct twin_picks *)batch->earlier_picks;
    pair->batch = *batch;
    pair->batch.earlier_picks = picks ? picks->inner : NULL;
    return &pair->batch;
}

static void begin_step(struct device *device, const struct batch *batch) {
    struct pair *pair = pair_of(device);
    if (pair->failure_reported) pair->failure.status = UD_OK;
    pair->failure_reported = false;
    for (enum side side = 0; side < SIDES; side++)
        if (pair->sides[side]->ops->begin_step)
            pair->sides[side]->ops->begin_step(pair->sides[side], inner_batch(pair, batch));
}

static void embed(struct device *device, const struct batch *batch, const struct device_matrix *table,
                  float scale, struct device_buffer *out) {
    const struct call call = call_on(device, twin_of(table)->embed_side);
    call.ops->embed(call.device, inner_batch(call.pair, batch), twin_of(table)->on[call.side], scale,
                    output(call, out, batch->row_count));
}

static void gather_rows(struct device *device, const struct device_buffer *in, const int32_t *chosen,
                        int rows, struct device_buffer *out) {
    const struct call call = call_for(device, OP_GATHER_ROWS);
    in = input(call, in);
    call.ops->gather_rows(call.device, in, chosen, rows, output(call, out, rows));
}

static void copy_columns(struct device *device, int rows, int width, struct column_range from,
                         struct column_range to) {
    const struct call call = call_for(device, OP_COPY_COLUMNS);
    from.buffer = input(call, from.buffer);
    to.buffer = updated(call, to.buffer, rows);
    call.ops->copy_columns(call.device, rows, width, from, to);
}

static void add_norm(struct device *device, int rows, const struct add_norm_op *op) {
    const struct call call = call_for(device, OP_ADD_NORM);
    struct add_norm_op inner = *op;
    inner.delta = input(call, op->delta);
    inner.residual = updated(call, op->residual, rows);
    inner.weight = vector_on(call, op->weight);
    inner.bias = vector_on(call, op->bias);
    inner.out = output(call, op->out, rows);
    call.ops->add_norm(call.device, rows, &inner);
}

static void linear(struct device *device, int rows, const struct device_buffer *in,
                   const struct device_matrix *matrix, struct device_buffer *out) {
    const struct twin_matrix *twin = twin_of(matrix);
    const struct call call = call_on(device, twin->product_side);
    in = input(call, in);
    call.ops->linear(call.device, rows, in, twin->on[call.side],
                     (twin->by_heads ? updated : output)(call, out, rows));
}

static void grouped_linear(struct device *device, const struct device_groups *groups,
                           const struct device_buffer *in, const struct device_matrix *matrix,
                           struct device_buffer *out) {
    const struct call call = call_on(device, twin_of(matrix)->product_side);
    const int rows = ((const struct twin_groups *)groups)->rows;
    groups = pair_groups(call.pair, call.side, groups);
    in = input(call, in);
    call.ops->grouped_linear(call.device, groups, in, twin_of(matrix)->on[call.side],
                             output(call, out, rows));
}

static void product(struct device *device, int rows, const struct device_groups *groups,
                    const struct device_buffer *in, const struct device_matrix *matrix,
                    struct device_buffer *out) {
    if (groups)
        grouped_linear(device, groups, in, matrix, out);
    else
        linear(device, rows, in, matrix, out);
}

static void mlp(struct device *device, int rows, const struct mlp_op *op) {
    const struct call call = call_on(device, twin_of(op->gate_up)->product_side);
    if (twin_of(op->down)->product_side != call.side ||
        (call.side == ACCELERATOR && call.pair->side_of[OP_FUSED_MLP] == HOST)) {
        product(device, rows, op->groups, op->in, op->gate_up, op->gated);
        product(device, rows, op->groups, op->gated, op->down, op->out);
        return;
    }
    struct mlp_op inner = {.gate_up = twin_of(op->gate_up)->on[call.side],
                           .down = twin_of(op->down)->on[call.side]};
    inner.groups = pair_groups(call.pair, call.side, op->groups);
    inner.in = input(call, op->in);
    inner.gated = output(call, op->gated, 0);
    inner.out = output(call, op->out, op->groups ? ((const struct twin_groups *)op->groups)->rows : rows);
    device_mlp(call.device, rows, &inner);
}

/* Copies the start of each of a host buffer's rows into the staged rows of qkv. Returns the next column. */
static size_t stage_columns(struct pair *pair, const struct device_buffer *from, size_t from_width,
                            size_t rows, size_t width, size_t column, size_t count) {
    struct device *host = pair->sides[HOST];
    ud_error error;
    if (!host->ops->read_rows(host, from, (int)rows, pair->split_rows, &error)) pair_fail(pair, &error);
    for (size_t row = 0; row < rows; row++)
        memcpy(pair->staging + row * width + column, pair->split_rows + row * from_width,
               count * sizeof(float));
    return column + count;
}

/* The CPU has normalized and rotated. Its results take the place of the accelerator's copy of qkv, from which
 * a plain split stores them. */
static void store_split(struct device *device, const struct batch *batch, const struct split_qkv_op *op) {
    const struct call call = call_on(device, ACCELERATOR);
    struct pair *pair = call.pair;
    struct twin_buffer *qkv = (struct twin_buffer *)op->qkv, *queries = (struct twin_buffer *)op->queries;
    const struct head_shape shape = op->shape;
    const size_t rows = batch->row_count, width = qkv->width;
    size_t column =
        stage_columns(pair, queries->on[HOST], queries->width, rows, width, 0, shape.heads * shape.key_size);
    column = stage_columns(pair, pair->keys, pair->key_width, rows, width, column,
                           shape.kv_heads * shape.key_size);
    stage_columns(pair, pair->values, pair->value_width, rows, width, column,
                  shape.kv_heads * shape.value_size);

    const struct split_qkv_op plain = {.shape = shape,
                                       .qkv = qkv->on[ACCELERATOR],
                                       .queries = output(call, op->queries, (int)rows),
                                       .kv = op->kv};
    keep_only(qkv->current, HOST);
    call.ops->write_rows(call.device, qkv->on[ACCELERATOR], (int)rows, pair->staging);
    call.ops->split_qkv(call.device, inner_batch(pair, batch), &plain);
}

static void split_qkv(struct device *device, const struct batch *batch, const struct split_qkv_op *op) {
    const struct call call = call_for(device, OP_SPLIT_QKV);
    const bool stores_apart = call.side != call.pair->side_of[OP_ATTENTION];
    struct split_qkv_op inner = *op;
    inner.qkv = input(call, op->qkv);
    inner.angles = input(call, op->angles);
    inner.query_norm = vector_on(call, op->query_norm);
    inner.key_norm = vector_on(call, op->key_norm);
    inner.queries = output(call, op->queries, batch->row_count);
    if (stores_apart) inner.kv = (struct kv_place){.keys = call.pair->keys, .values = call.pair->values};
    call.ops->split_qkv(call.device, inner_batch(call.pair, batch), &inner);
    if (stores_apart) store_split(device, batch, op);
}

static void split_latent(struct device *device, const struct batch *batch, const struct split_latent_op *op) {
    const struct call call = call_for(device, OP_SPLIT_LATENT);
    struct split_latent_op inner = *op;
    inner.heads = input(call, op->heads);
    inner.compressed = input(call, op->compressed);
    inner.angles = input(call, op->angles);
    inner.norm = vector_on(call, op->norm);
    inner.queries = updated(call, op->queries, batch->row_count);
    call.ops->split_latent(call.device, inner_batch(call.pair, batch), &inner);
}

static void attention(struct device *device, const struct batch *batch, const struct attention_op *op) {
    const struct call call = call_for(device, OP_ATTENTION);
    struct attention_op inner = *op;
    inner.queries = input(call, op->queries);
    inner.sinks = vector_on(call, op->sinks);
    inner.out = output(call, op->out, batch->row_count);
    call.ops->attention(call.device, inner_batch(call.pair, batch), &inner);
}

static void copy_kv(struct device *device, struct device_kv *kv, int from_slot, int to_slot, int count) {
    const struct call call = call_for(device, OP_COPY_KV);
    call.ops->copy_kv(call.device, kv, from_slot, to_slot, count);
}

static void route(struct device *device, int rows, const struct device_buffer *logits,
                  const struct routing *routing, const struct device_vector *selection_bias,
                  struct device_routes *routes) {
    const struct call call = call_for(device, OP_ROUTE);
    struct twin_routes *twin = (struct twin_routes *)routes;
    keep_only(twin->current, call.side);
    twin->rows = rows;
    twin->top_k = routing->top_k;
    twin->expert_count = routing->experts;
    call.ops->route(call.device, rows, input(call, logits), routing, vector_on(call, selection_bias),
                    twin->on[call.side]);
}

static void permute(struct device *device, int rows, const struct device_buffer *in,
                    struct device_routes *routes, struct device_buffer *out, struct device_groups *groups) {
    const struct call call = call_for(device, OP_PERMUTE);
    struct twin_groups *twin = (struct twin_groups *)groups;
    keep_only(twin->current, call.side);
    twin->rows = rows * ((const struct twin_routes *)routes)->top_k;
    in = input(call, in);
    routes = pair_routes(call.pair, call.side, routes);
    call.ops->permute(call.device, rows, in, routes, output(call, out, twin->rows), twin->on[call.side]);
}

static void combine(struct device *device, int rows, const struct combine_op *op) {
    const struct call call = call_for(device, OP_PERMUTE);
    struct combine_op inner = {.routes = pair_routes(call.pair, call.side, op->routes)};
    inner.expert_rows = input(call, op->expert_rows);
    inner.shared = input(call, op->shared);
    inner.shared_gate = input(call, op->shared_gate);
    inner.out = output(call, op->out, rows);
    call.ops->combine(call.device, rows, &inner);
}

static void pick_tokens(struct device *device, int rows, const struct device_buffer *logits,
                        struct device_picks *picks, int first) {
    const struct call call = call_on(device, ACCELERATOR);
    call.ops->pick_tokens(call.device, rows, input(call, logits), ((struct twin_picks *)picks)->inner, first);
}

static void draw_tokens(struct device *device, int rows, const struct device_buffer *logits,
                        const struct draw_rule *rules, struct device_picks *picks, int first) {
    const struct call call = call_on(device, ACCELERATOR);
    call.ops->draw_tokens(call.device, rows, input(call, logits), rules, ((struct twin_picks *)picks)->inner,
                          first);
}

/* Ranks may place their other operations differently, but must all exchange by the same means. */
static void exchange(struct device *device, struct device_peers *peers, const struct exchange_op *op) {
    const struct call call = call_on(device, ACCELERATOR);
    struct exchange_op inner = *op;
    inner.in = input(call, op->in);
    inner.out = output(call, op->out, op->out_rows);
    call.ops->exchange(call.device, peers, &inner);
}

static void finish_exchange(struct device *device, struct device_peers *peers) {
    const struct call call = call_on(device, ACCELERATOR);
    call.ops->finish_exchange(call.device, peers);
}

void pair_add_operations(struct device_ops *ops) {
    ops->exchange = exchange;
    ops->finish_exchange = finish_exchange;
    ops->begin_step = begin_step;
    ops->embed = embed;
    ops->gather_rows = gather_rows;
    ops->copy_columns = copy_columns;
    ops->add_norm = add_norm;
    ops->linear = linear;
    ops->grouped_linear = grouped_linear;
    ops->mlp = mlp;
    ops->split_qkv = split_qkv;
    ops->split_latent = split_latent;
    ops->attention = attention;
    ops->copy_kv = copy_kv;
    ops->route = route;
    ops->permute = permute;
    ops->combine = combine;
    ops->pick_tokens = pick_tokens;
    ops->draw_tokens = draw_tokens;
}
