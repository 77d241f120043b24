/* Attention for the shapes that the fused operator does not take: slow, in float32, but on the card. */
#include "device/ascend/attention.h"

static const double HIDDEN_LOGIT = -1e30;

/* A call's keys or values in a plane, as [keys][heads][width]. */
static struct view gather_plane(struct npu *npu, const struct attention_op *op,
                                const struct attention_call *call, int plane) {
    const struct device_kv *cache = op->kv.cache;
    const struct view slots = cache->layer_planes[op->kv.layer][plane];
    struct view pages = view_reshape(slots, SHAPE(cache->pages, shape_count(slots.shape) / cache->pages));
    if (pages.type == ACL_FLOAT8_E4M3FN)
        pages.type = ACL_INT8; /* which the selection takes, and copies as well */
    struct view out = npu_temporary(
        npu, pages.type, shape_with(slots.shape, 0, view_width(call->page_table) * PAGE_SIZE_TOKENS));
    npu_select_rows(npu, pages, call->page_table, out);
    out.type = slots.type;
    return npu_as(npu, ACL_FLOAT, view_narrow(out, 0, 0, call->key_lengths[0]));
}

struct keys_and_values {
    struct view keys, values; /* [keys][heads][size] */
};

static struct keys_and_values gather(struct npu *npu, const struct attention_op *op,
                                     const struct attention_call *call) {
    const struct head_shape shape = op->shape;
    const int64_t count = call->key_lengths[0];
    const enum kv_planes planes = op->kv.cache->planes;
    const struct view first = gather_plane(npu, op, call, 0);
    const struct view second = planes == PLANES_KEY_ONLY ? first : gather_plane(npu, op, call, 1);
    if (planes != PLANES_LATENT_ROPE)
        return (struct keys_and_values){view_narrow(first, 2, 0, shape.key_size),
                                        view_narrow(second, 2, 0, shape.value_size)};

    const int rope = shape.key_size - shape.value_size;
    const struct keys_and_values joined = {
        npu_temporary(npu, ACL_FLOAT, SHAPE(count, shape.kv_heads, shape.key_size)),
        view_narrow(first, 2, 0, shape.value_size)};
    npu_copy(npu, view_narrow(joined.keys, 2, 0, shape.value_size), joined.values);
    npu_copy(npu, view_narrow(joined.keys, 2, shape.value_size, rope), view_narrow(second, 2, 0, rope));
    return joined;
}

/* A call's rows of a buffer, as [heads][rows][size]. */
static struct view by_head(const struct device_buffer *buffer, const struct attention_call *call, int size) {
    return view_swap(view_split(view_narrow(buffer->rows, 0, call->first_row, call->rows), 1, size), 0, 1);
}

static struct view softmax_with_sinks(struct npu *npu, struct view logits, struct view sinks) {
    const int64_t keys = view_width(logits);
    const struct view all = npu_temporary(npu, ACL_FLOAT, shape_with(logits.shape, 2, keys + 1));
    npu_copy(npu, view_narrow(all, 2, 0, keys), logits);
    npu_copy(npu, view_narrow(all, 2, keys, 1), view_reshape(sinks, SHAPE(view_width(sinks), 1, 1)));
    return npu_as(npu, ACL_FLOAT, view_narrow(npu_softmax(npu, all), 2, 0, keys));
}

/* The heads that share a key are the rows of one product. */
static struct view multiply_heads(struct npu *npu, struct view heads, struct view shared) {
    const int64_t kv_heads = shared.shape.sizes[0],
                  rows = heads.shape.sizes[0] / kv_heads * heads.shape.sizes[1];
    const struct view product =
        npu_batch_product(npu, view_reshape(heads, SHAPE(kv_heads, rows, view_width(heads))), shared);
    return view_reshape(product, shape_with(heads.shape, 2, view_width(shared)));
}

void attention_compose(struct npu *npu, const struct attention_op *op, const struct attention_call *call) {
    const struct keys_and_values seen = gather(npu, op, call);
    const struct view queries =
        npu_times(npu, npu_as(npu, ACL_FLOAT, by_head(op->queries, call, op->shape.key_size)), op->scale);
    const struct view keys = npu_as(npu, ACL_FLOAT, view_swap(seen.keys, 0, 1)),
                      values = npu_as(npu, ACL_FLOAT, view_swap(seen.values, 0, 1));
    const struct view hidden =
        npu_as(npu, ACL_FLOAT, view_narrow(view_at(call->mask, 0, 0), 2, 0, call->key_lengths[0]));

    const struct view logits =
        npu_add(npu, multiply_heads(npu, queries, view_swap(keys, 1, 2)), hidden, HIDDEN_LOGIT);
    const struct view weights =
        op->sinks ? softmax_with_sinks(npu, logits, op->sinks->wide) : npu_softmax(npu, logits);
    npu_copy(npu, by_head(op->out, call, op->shape.value_size), multiply_heads(npu, weights, values));
}

static struct view wide_heads(struct npu *npu, struct view heads, int64_t first, int64_t rows) {
    return npu_as(npu, ACL_FLOAT, view_swap(view_narrow(heads, 0, first, rows), 0, 1));
}

/* A few rows at a time, each lot in the memory of the one before. */
void attention_compose_among(struct npu *npu, const struct attention_task *task, int sequences) {
    const int64_t rows = task->queries.shape.sizes[0] / sequences,
                  length = task->keys.shape.sizes[0] / sequences,
                  at_once = MAX(MAX_COMPOSED_SCORES / task->op.shape.heads / length, 1);
    const size_t operands_end = npu->scratch.used;
    for (int64_t first = 0, count; first < sequences * rows; first += count) {
        count = MIN(at_once, rows - first % rows);
        npu->scratch.used = operands_end;
        const struct view queries =
                              npu_times(npu, wide_heads(npu, task->queries, first, count), task->op.scale),
                          keys = wide_heads(npu, task->keys, first / rows * length, length),
                          values = wide_heads(npu, task->values, first / rows * length, length);
        const struct view weights = npu_softmax(npu, multiply_heads(npu, queries, view_swap(keys, 1, 2)));
        npu_copy(npu, view_swap(view_narrow(task->out, 0, first, count), 0, 1),
                 multiply_heads(npu, weights, values));
    }
}
