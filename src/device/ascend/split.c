/* Split, norm, rotate and store. Heads are views of [rows][heads][size]. */
#include "device/ascend/kv.h"

enum { MAX_FUSED_ROTARY_SIZE = 894, MAX_FUSED_ROTARY_HEADS = 999 };

struct turn {
    const struct device_buffer *angles;
    int size;
    bool interleaved;
};

/* Makes a last dimension of rotary values into [2][pairs]. */
static struct view as_pairs(struct view x, bool interleaved) {
    const int last = x.shape.rank - 1;
    return interleaved ? view_swap(view_split(x, last, 2), last, last + 1)
                       : view_split(x, last, view_width(x) / 2);
}

/* The cosines (0) or the sines (1), as [rows][1][pairs]. */
static struct view angle_terms(struct turn turn, int64_t rows, int which) {
    return view_narrow(view_split(buffer_rows(turn.angles, (int)rows), 1, turn.size / 2), 1, which, 1);
}

/* CANN wants a cosine and a sine for each value. They are made once a step, for all layers. */
static const struct rotation *tables_for(struct npu *npu, struct turn turn, int64_t rows) {
    struct rotation *rotation = &npu->rotation;
    if (rotation->angles == turn.angles && rotation->interleaved == turn.interleaved) return rotation;
    rotation->angles = turn.angles;
    rotation->interleaved = turn.interleaved;
    rotation->memory.used = 0;
    for (int which = 0; which < 2; which++) {
        const struct view table = npu_take(npu, &rotation->memory, npu->type, SHAPE(rows, turn.size));
        npu_copy(npu, as_pairs(table, turn.interleaved), angle_terms(turn, rows, which));
        *(which ? &rotation->sines : &rotation->cosines) = view_reshape(table, SHAPE(1, rows, 1, turn.size));
    }
    return rotation;
}

static void rotate_composed(struct npu *npu, struct turn turn, struct view in, struct view out) {
    const struct view from = as_pairs(npu_as(npu, ACL_FLOAT, in), turn.interleaved),
                      to = as_pairs(out, turn.interleaved);
    const struct view cosines = angle_terms(turn, in.shape.sizes[0], 0),
                      sines = angle_terms(turn, in.shape.sizes[0], 1);
    for (int half = 0; half < 2; half++) {
        const struct view own = npu_multiply(npu, view_at(from, 2, half), cosines);
        const struct view other = npu_multiply(npu, view_at(from, 2, 1 - half), sines);
        npu_copy(npu, view_at(to, 2, half), npu_add(npu, own, other, half ? 1 : -1));
    }
}

/* Of heads that are as wide as the turn. */
static void rotate(struct npu *npu, struct turn turn, struct view in, struct view out) {
    const bool fits = turn.size <= MAX_FUSED_ROTARY_SIZE && in.shape.sizes[1] <= MAX_FUSED_ROTARY_HEADS;
    if (!fits) work_detour(&npu->notes, "the rotation is composed, as its heads are too wide or too many");
    if (!fits || !npu_prefers(npu, OPERATOR_RotaryPositionEmbedding, "the rotation is composed")) {
        rotate_composed(npu, turn, in, out);
        return;
    }
    const struct rotation *tables = tables_for(npu, turn, in.shape.sizes[0]);
    const bool direct = view_is_dense(out) && out.offset == 0;
    const struct view dense = direct ? out : npu_temporary(npu, out.type, out.shape);
    LAUNCH(npu, RotaryPositionEmbedding, T(view_lift(in, 0)), T(tables->cosines), T(tables->sines),
           turn.interleaved, T(view_lift(dense, 0)));
    if (!direct) npu_copy(npu, out, dense);
}

static void position_heads(struct npu *npu, const struct split_qkv_op *op, const struct device_vector *norm,
                           struct view in, struct view out) {
    const int64_t size = op->rotary_size, rest = view_width(in) - size;
    if (norm) {
        const struct view normed = npu_temporary(npu, in.type, in.shape);
        npu_rms_norm(npu, in, norm->narrow, op->epsilon, normed);
        in = normed;
    }
    if (size)
        rotate(npu, (struct turn){op->angles, op->rotary_size, op->interleaved}, view_narrow(in, 2, 0, size),
               view_narrow(out, 2, 0, size));
    if (rest) npu_copy(npu, view_narrow(out, 2, size, rest), view_narrow(in, 2, size, rest));
}

static struct view part_of_qkv(const struct split_qkv_op *op, int rows, int first_head, int heads, int size) {
    const int64_t first = (int64_t)first_head * op->shape.key_size;
    return view_split(view_narrow(buffer_rows(op->qkv, rows), 1, first, (int64_t)heads * size), 1, size);
}

void npu_split_qkv(struct device *device, const struct batch *batch, const struct split_qkv_op *op) {
    struct npu *npu = npu_begin_operation(device);
    const struct head_shape shape = op->shape;
    const int rows = batch->row_count, size = shape.key_size;
    if (rows == 0) return;
    const struct view keys = part_of_qkv(op, rows, shape.heads, shape.kv_heads, size);
    const struct view values =
        part_of_qkv(op, rows, shape.heads + shape.kv_heads, shape.kv_heads, shape.value_size);
    const struct view new_keys = npu_temporary(npu, npu->type, keys.shape);
    position_heads(npu, op, op->query_norm, part_of_qkv(op, rows, 0, shape.heads, size),
                   buffer_heads(op->queries, rows, size));
    position_heads(npu, op, op->key_norm, keys, new_keys);
    kv_store(npu, op->kv.cache, op->kv.layer, new_keys, values);
}

void npu_split_latent(struct device *device, const struct batch *batch, const struct split_latent_op *op) {
    struct npu *npu = npu_begin_operation(device);
    const struct head_shape shape = op->shape;
    const int rows = batch->row_count, rank = shape.value_size,
              head_size = (int)view_width(op->heads->rows) / shape.heads;
    const struct turn turn = {op->angles, shape.key_size - rank, op->interleaved};
    if (rows == 0) return;
    const struct view compressed = buffer_heads(op->compressed, rows, shape.key_size);
    const struct view key = npu_temporary(npu, npu->type, compressed.shape),
                      latent = npu_temporary(npu, npu->type, SHAPE(rows, 1, rank));
    npu_rms_norm(npu, view_narrow(compressed, 2, 0, rank), op->norm->narrow, op->epsilon, latent);
    npu_copy(npu, view_narrow(key, 2, 0, rank), latent);
    if (turn.size) {
        rotate(npu, turn, view_narrow(compressed, 2, rank, turn.size), view_narrow(key, 2, rank, turn.size));
        rotate(npu, turn,
               view_narrow(buffer_heads(op->heads, rows, head_size), 2, head_size - turn.size, turn.size),
               view_narrow(buffer_heads(op->queries, rows, shape.key_size), 2, rank, turn.size));
    }
    kv_store(npu, op->kv.cache, op->kv.layer, key, (struct view){0});
}

void npu_rotate_patches(struct device *device, int rows, int heads, const struct device_buffer *angles,
                        struct device_buffer *qkv) {
    struct npu *npu = npu_begin_operation(device);
    const int size = (int)view_width(qkv->rows) / (3 * heads);
    if (rows == 0) return;
    const struct view both = view_narrow(buffer_heads(qkv, rows, size), 1, 0, 2 * (int64_t)heads),
                      turned = npu_temporary(npu, both.type, both.shape);
    npu->rotation.angles = NULL; /* no step has said that they have changed */
    rotate(npu, (struct turn){angles, size, false}, both, turned);
    npu_copy(npu, both, turned);
}
