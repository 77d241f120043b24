/* Attention on CANN's fused operator, within the narrowest limits that any of its pages gives. */
#include "device/ascend/graphs.h"

enum {
    MAX_HEADS = 256,
    MAX_HEADS_PER_KEY = 64,
    MAX_CACHE_ROW = 65535,
    RAGGED_HEAD_SIZE = 128, /* the only one on A2 and A3 */
    LATENT_SIZE = 512,
    LATENT_ROPE_SIZE = 64,
    MAX_LATENT_HEADS = 128,
};

enum mask_mode { MASK_DEFAULT = 0, MASK_GIVEN = 1, MASK_CAUSAL = 3, MASK_BAND = 4 };

static enum cann_operator newest_operator(const struct npu *npu) {
    return npu->chip == CHIP_950 ? OPERATOR_FusedInferAttentionScoreV5 : OPERATOR_FusedInferAttentionScoreV4;
}

static bool latent_fits(const struct attention_op *op) {
    const struct head_shape shape = op->shape;
    return shape.value_size == LATENT_SIZE && shape.key_size == LATENT_SIZE + LATENT_ROPE_SIZE &&
           shape.kv_heads == 1 && shape.heads <= MAX_LATENT_HEADS && (shape.heads & (shape.heads - 1)) == 0;
}

/* With no cache it has only a type. */
static struct view first_plane(const struct npu *npu, const struct attention_op *op) {
    return op->kv.cache ? op->kv.cache->layer_planes[op->kv.layer][0] : (struct view){.type = npu->type};
}

/* Why the fused operator cannot do this, or NULL. */
static const char *fused_obstacle(const struct attention_op *op, struct view keys, bool tree) {
    const struct head_shape shape = op->shape;
    if (type_bytes(keys.type, 1) != 2) return "a cache that is not in 16 bits";
    if (op->kv.cache && op->kv.cache->planes == PLANES_LATENT_ROPE)
        return !latent_fits(op)                  ? "this latent shape"
               : tree || op->window || op->sinks ? "this mask over a latent"
                                                 : NULL;
    const int64_t width = kv_head_width(shape);
    if (width > MAX_FUSED_HEAD_SIZE || shape.kv_heads * width > MAX_CACHE_ROW) return "heads this wide";
    return shape.heads > MAX_HEADS || shape.heads / shape.kv_heads > MAX_HEADS_PER_KEY ? "so many heads"
                                                                                       : NULL;
}

static enum attention_way choose_way(struct npu *npu, const struct attention_op *op, bool tree) {
    const struct device_kv *cache = op->kv.cache;
    const struct view keys = first_plane(npu, op);
    const bool older = npu_has(npu, OPERATOR_FusedInferAttentionScoreV3);
    const char *obstacle = fused_obstacle(op, keys, tree);
    if (obstacle) work_detour(&npu->notes, "attention is composed, as CANN's does not take %s", obstacle);
    if (obstacle) return WAY_COMPOSED;
    const bool newest =
        npu_prefers(npu, newest_operator(npu),
                    older ? "aclnnFusedInferAttentionScoreV3 is used" : "attention is composed");
    if (!newest && !older) return WAY_COMPOSED;
    if (cache && cache->planes == PLANES_LATENT_ROPE) return WAY_LATENT;
    if (op->sinks)
        work_detour(&npu->notes, "sinks are applied after CANN's attention, from the sums of its softmax");
    const bool plain = cache && !tree && !op->sinks;
    if (!newest || !plain) return WAY_BATCHED;
    const bool fits = npu->chip == CHIP_950 ||
                      (view_width(keys) == RAGGED_HEAD_SIZE && keys.type == ACL_BF16 && !op->window);
    return fits ? WAY_RAGGED : WAY_BATCHED;
}

/* A call's rows of a tensor of heads, in its layout. */
static struct view call_rows(const struct attention_task *task, const struct attention_call *call,
                             struct view heads) {
    if (!view_exists(heads)) return heads;
    heads = view_narrow(heads, 0, call->first_row, call->rows);
    return task->way == WAY_RAGGED ? heads : view_split(heads, 0, call->rows / call->pieces);
}

static struct view call_keys(const struct attention_call *call, struct view heads) {
    return view_split(view_narrow(heads, 0, call->first_key_row, call->key_rows), 0,
                      call->key_rows / call->pieces);
}

void attention_launch(struct npu *npu, const struct attention_task *task, const struct attention_call *call) {
    const struct attention_op *op = &task->op;
    const struct device_kv *cache = op->kv.cache;
    const bool one_row = task->way != WAY_RAGGED && call->rows == call->pieces;
    const enum mask_mode mode = view_exists(call->mask) ? (one_row ? MASK_DEFAULT : MASK_GIVEN)
                                : one_row || !cache     ? MASK_DEFAULT
                                : op->window            ? MASK_BAND
                                                        : MASK_CAUSAL;
    const struct view mask = mode >= MASK_CAUSAL ? npu->causal_mask : call->mask;
    const struct view keys = cache ? kv_pages(cache, op->kv.layer, 0) : call_keys(call, task->keys);
    const struct view values = !cache                                  ? call_keys(call, task->values)
                               : cache->planes == PLANES_KEY_AND_VALUE ? kv_pages(cache, op->kv.layer, 1)
                                                                       : keys;
    const struct view key_rope =
        task->way == WAY_LATENT ? kv_pages(cache, op->kv.layer, 1) : (struct view){0};
    const int64_t *query_lengths = one_row || task->way == WAY_LATENT ? NULL : call->query_lengths;

    /* The NULLs are for quantized caches, padding and shared prefixes. */
#define INPUTS                                                                                               \
    T(call_rows(task, call, task->queries)), LIST(keys), LIST(values), NULL, T(mask),                        \
        npu_ints(npu, query_lengths, call->pieces), npu_ints(npu, call->key_lengths, call->pieces), NULL,    \
        NULL, NULL, NULL, NULL, NULL, NULL, T(call->page_table), NULL, NULL, NULL, NULL, NULL, NULL, NULL,   \
        NULL, NULL, T(call_rows(task, call, task->query_rope)), T(key_rope), NULL
#define OPTIONS                                                                                              \
    op->shape.heads, op->scale, mode == MASK_BAND ? op->window - 1 : INT32_MAX,                              \
        mode == MASK_BAND ? 0 : INT32_MAX, task->way == WAY_RAGGED ? "TND" : "BSND", op->shape.kv_heads,     \
        mode, 0, cache ? PAGE_SIZE_TOKENS : 0, 0, view_exists(task->log_sums), 0, 0
#define OUTPUTS T(call_rows(task, call, task->out)), T(task->log_sums)
    if (npu->chip == CHIP_950)
        LAUNCH(npu, FusedInferAttentionScoreV5, INPUTS, NULL, NULL, NULL, NULL, OPTIONS, 0, 0, OUTPUTS);
    else if (npu_has(npu, OPERATOR_FusedInferAttentionScoreV4))
        LAUNCH(npu, FusedInferAttentionScoreV4, INPUTS, NULL, NULL, OPTIONS, 0, OUTPUTS);
    else
        LAUNCH(npu, FusedInferAttentionScoreV3, INPUTS, OPTIONS, OUTPUTS);
}

void attention_among(struct npu *npu, const struct attention_task *task, int sequences) {
    const int rows = (int)task->queries.shape.sizes[0] / sequences,
              keys = (int)task->keys.shape.sizes[0] / sequences;
    if (choose_way(npu, &task->op, false) == WAY_COMPOSED) {
        attention_compose_among(npu, task, sequences);
        return;
    }
    for (int first = 0; first < sequences; first += MAX_PIECES_PER_CALL) {
        const int count = MIN(sequences - first, MAX_PIECES_PER_CALL);
        attention_launch(npu, task,
                         &(struct attention_call){.first_row = first * rows,
                                                  .rows = count * rows,
                                                  .pieces = count,
                                                  .first_key_row = first * keys,
                                                  .key_rows = count * keys});
    }
}

/* A sink takes its share of the softmax, which leaves sigmoid(log of the sum - sink) for the keys. Only some
 * releases take sinks themselves, and only in some shapes. */
static void apply_sinks(struct npu *npu, const struct attention_task *task,
                        const struct attention_call *call) {
    const struct view sinks = view_reshape(task->op.sinks->wide, SHAPE(task->op.shape.heads, 1, 1));
    const struct view shares = npu_sigmoid(npu, npu_add(npu, task->log_sums, sinks, -1));
    const struct view out = call_rows(task, call, task->out);
    npu_copy(npu, out, npu_multiply(npu, npu_as(npu, ACL_FLOAT, out), view_swap(shares, 1, 2)));
}

static struct attention_task prepare_task(struct npu *npu, int rows, const struct attention_op *op,
                                          enum attention_way way) {
    const struct head_shape shape = op->shape;
    const struct view plane = first_plane(npu, op);
    const int64_t width = view_width(plane);
    struct view queries = buffer_heads(op->queries, rows, shape.key_size);
    struct attention_task task = {
        .op = *op, .way = way, .out = buffer_heads(op->out, rows, shape.value_size)};
    if (way == WAY_LATENT) {
        task.query_rope = npu_as(npu, plane.type, view_narrow(queries, 2, LATENT_SIZE, LATENT_ROPE_SIZE));
        queries = view_narrow(queries, 2, 0, LATENT_SIZE);
    }
    task.queries = npu_as(npu, plane.type, npu_padded(npu, queries, width));
    if (width != shape.value_size || plane.type != npu->type)
        task.out = npu_temporary(npu, plane.type, task.queries.shape);
    return task;
}

static void attend_fused(struct npu *npu, int rows, const struct attention_op *op, enum attention_way way,
                         struct attention_plan plan) {
    struct attention_task task = prepare_task(npu, rows, op, way);
    for (const struct attention_call *call = plan.calls; call < plan.calls + plan.call_count; call++) {
        if (op->sinks)
            task.log_sums = npu_temporary(npu, ACL_FLOAT,
                                          SHAPE(call->pieces, op->shape.heads, call->rows / call->pieces, 1));
        if (npu->capturing)
            graphs_capture_attention(npu, &task, plan);
        else
            attention_launch(npu, &task, call);
        if (op->sinks) apply_sinks(npu, &task, call);
    }
    const struct view out = buffer_heads(op->out, rows, op->shape.value_size);
    if (task.out.memory != out.memory) npu_copy(npu, out, view_narrow(task.out, 2, 0, op->shape.value_size));
}

void npu_attention(struct device *device, const struct batch *batch, const struct attention_op *op) {
    struct npu *npu = npu_begin_operation(device);
    if (batch->row_count == 0 || npu_failed(npu)) return;
    const enum attention_way way = choose_way(npu, op, attention_has_tree(batch));
    const struct attention_plan plan = attention_plan(npu, batch, op, way);
    if (way != WAY_COMPOSED)
        attend_fused(npu, batch->row_count, op, way, plan);
    else if (npu->capturing)
        work_refuse(&npu->notes, "composed attention changes with the lengths");
    else
        for (int i = 0; i < plan.call_count; i++)
            attention_compose(npu_begin_operation(device), op, &plan.calls[i]);
}
