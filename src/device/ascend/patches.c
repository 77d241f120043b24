/* Attention among a picture's patches.
 *
 * CANN takes a bias only as a whole matrix of scores. But this one is a term for the key's grid row plus one
 * for its column, so it can be part of the product: a query is extended by all its terms, and a key by two
 * marks that pick its own.
 *
 *     query   | q | a term for each grid row | a term for each column |
 *     key     | k |  0  0  0  m  0  0  0  0  |  0  m  0  0  0  0  0  0 |      m undoes the softmax's scale
 */
#include <math.h>

#include "device/ascend/attention.h"

enum { QUERIES, KEYS, VALUES };

_Static_assert(MAX_PATCH_HEAD_SIZE + 2 * MAX_GRID_SIDE <= MAX_FUSED_HEAD_SIZE, "an extended head must fit");

/* As [sequence][row][head][size]. */
static struct view part_of(const struct patch_attention_op *op, int part) {
    const int64_t width = (int64_t)op->heads * op->head_size;
    const struct view rows =
        view_narrow(buffer_rows(op->qkv, op->sequences * op->length), 1, part * width, width);
    const struct view all = view_split(view_split(rows, 1, op->head_size), 0, op->length);
    return part == QUERIES ? view_narrow(all, 1, op->first_query, op->query_count) : all;
}

/* The columns that extend heads for one axis (0 is y), as [sequence][y][x][head][side]. They run from the
 * last grid row or column to the first. */
static struct view extension(const struct patch_attention_op *op, struct view heads, int axis) {
    return view_split(view_narrow(heads, 3, op->head_size + axis * op->grid_side, op->grid_side), 1,
                      op->grid_side);
}

/* Every query meets every offset. The terms that it needs are a run of those products, which starts at its
 * own coordinate: a step along the axis is one more step along the products. */
static void extend_queries(struct npu *npu, const struct patch_attention_op *op, struct view queries) {
    const int side = op->grid_side, offsets = 2 * side - 1;
    const struct view plain = npu_as(npu, npu->type, part_of(op, QUERIES));
    const struct view table = npu_as(npu, npu->type, buffer_rows(op->offsets, 2 * offsets));
    const struct view products = npu_batch_product(
        npu, view_reshape(plain, SHAPE(1, shape_count(plain.shape) / op->head_size, op->head_size)),
        view_lift(view_swap(table, 0, 1), 0));
    const struct view grid =
        view_split(view_reshape(products, shape_with(plain.shape, 3, 2 * (int64_t)offsets)), 1, side);
    for (int axis = 0; axis < 2; axis++) {
        struct view terms = view_narrow(grid, 4, axis ? offsets : op->first_query / side, side);
        terms.strides[1 + axis]++;
        npu_copy(npu, extension(op, queries, axis), terms);
    }
}

static void extend_keys(struct npu *npu, const struct patch_attention_op *op, struct view keys) {
    const int side = op->grid_side;
    const struct view marks = npu_temporary(npu, ACL_FLOAT, SHAPE(side, side));
    float *staged = npu_stage(npu, marks);
    for (int i = 0; staged && i < side * side; i++)
        staged[i] = i / side + i % side == side - 1 ? sqrtf((float)op->head_size) : 0;
    npu_send(npu, marks, staged);
    const struct view narrow = npu_as(npu, npu->type, marks);
    npu_copy(npu, extension(op, keys, 0), view_reshape(narrow, SHAPE(side, 1, 1, side)));
    npu_copy(npu, extension(op, keys, 1), view_reshape(narrow, SHAPE(side, 1, side)));
}

static struct view as_rows(struct view heads) {
    const int64_t *sizes = heads.shape.sizes;
    return view_reshape(heads, SHAPE(sizes[0] * sizes[1], sizes[2], sizes[3]));
}

void npu_attend_patches(struct device *device, const struct patch_attention_op *op) {
    struct npu *npu = npu_begin_operation(device);
    const int rows = op->sequences * op->query_count;
    const int width = ROUND_UP(op->head_size + (op->offsets ? 2 * op->grid_side : 0), HEAD_WIDTH_MULTIPLE);
    if (rows == 0) return;
    const struct view queries = npu_padded(npu, part_of(op, QUERIES), width),
                      keys = npu_padded(npu, part_of(op, KEYS), width),
                      values = npu_padded(npu, part_of(op, VALUES), width),
                      out = buffer_heads(op->out, rows, op->head_size);
    if (op->offsets) {
        extend_queries(npu, op, queries);
        extend_keys(npu, op, keys);
    }
    const struct attention_task task = {
        .op = {.shape = {op->heads, op->heads, width, width}, .scale = 1 / sqrtf((float)op->head_size)},
        .way = WAY_BATCHED,
        .queries = as_rows(queries),
        .keys = as_rows(keys),
        .values = as_rows(values),
        .out = width == op->head_size ? out : npu_temporary(npu, npu->type, shape_with(out.shape, 2, width)),
    };
    attention_among(npu, &task, op->sequences);
    if (width != op->head_size) npu_copy(npu, out, view_narrow(task.out, 2, 0, op->head_size));
}
