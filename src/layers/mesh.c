#include "layers/mesh.h"

bool mesh_make_buffers(const struct mesh *mesh, const struct buffer_plan *plans, int count, int rows,
                       ud_error *error) {
    struct device *device = mesh->device;
    int widest = 0;
    for (const struct buffer_plan *plan = plans; plan < plans + count; plan++) {
        widest = MAX(widest, plan->width);
        *plan->buffer = plan->width ? device->ops->new_buffer(device, rows, plan->width, false, error) : NULL;
        if (plan->width && !*plan->buffer) return false;
    }
    return !mesh->link || link_reserve(mesh->link, (size_t)rows * widest, error);
}

size_t buffer_plans_values(const struct buffer_plan *plans, int count) {
    size_t values = 0;
    for (int i = 0; i < count; i++) values += plans[i].width;
    return values;
}

static struct block block_of(struct spread spread, int rank) {
    const struct share rows = spread_rows(spread, rank), columns = cut_share(spread.columns, rank);
    return (struct block){rows.first, rows.count, columns.first, columns.count};
}

/* Where `own` meets `other`, counted from the corner of `own`. */
static struct block overlap(struct block own, struct block other) {
    const int top = MAX(other.first_row - own.first_row, 0),
              left = MAX(other.first_column - own.first_column, 0);
    const int bottom = MIN(other.first_row + other.rows - own.first_row, own.rows),
              right = MIN(other.first_column + other.columns - own.first_column, own.columns);
    return top < bottom && left < right ? (struct block){top, bottom - top, left, right - left}
                                        : (struct block){0};
}

const struct device_buffer *mesh_move(const struct mesh *mesh, const struct move *move) {
    if (!move->out || move->out == move->in) return move->in;
    const struct block has = block_of(move->from, mesh->rank), wants = block_of(move->to, mesh->rank);
    /* Of several ranks that have the same, each serves the ranks in its own place. */
    const int copies = move->from.ranks / move->from.columns.ways;
    struct block sent[MAX_STAGE_RANKS], received[MAX_STAGE_RANKS];
    for (int rank = 0; rank < mesh->size; rank++) {
        const bool partner = rank % copies == mesh->rank % copies;
        sent[rank] = partner ? overlap(has, block_of(move->to, rank)) : (struct block){0};
        received[rank] = partner ? overlap(wants, block_of(move->from, rank)) : (struct block){0};
    }
    const bool all_want_all = move->to.ranks == mesh->size && move->to.columns.ways == 1;
    const struct exchange_op op = {
        .kind = all_want_all && copies == 1 ? EXCHANGE_GATHER : EXCHANGE_ANY,
        .in = move->in,
        .out = move->out,
        .in_width = cut_kept(move->from.columns, mesh->rank).count,
        .out_width = cut_kept(move->to.columns, mesh->rank).count,
        .out_rows = wants.rows,
        .sent = sent,
        .received = received,
    };
    link_exchange(mesh->link, mesh->device, &op);
    return move->out;
}

static void multiply(struct device *device, int rows, const struct device_groups *groups,
                     const struct device_buffer *in, const struct device_matrix *matrix,
                     struct device_buffer *out) {
    if (groups)
        device->ops->grouped_linear(device, groups, in, matrix, out);
    else
        device->ops->linear(device, rows, in, matrix, out);
}

void mesh_mlp(const struct mesh *mesh, int rows, const struct mlp_op *op, struct spread gated,
              struct device_buffer *whole) {
    if (!whole) {
        device_mlp(mesh->device, rows, op);
        return;
    }
    multiply(mesh->device, rows, op->groups, op->in, op->gate_up, op->gated);
    mesh_gather(mesh, op->gated, gated, whole);
    multiply(mesh->device, rows, op->groups, whole, op->down, op->out);
}

void mesh_take_rows(const struct mesh *mesh, const struct device_buffer *in, struct share rows,
                    struct device_buffer *out) {
    mesh->device->ops->gather_rows(mesh->device, in, mesh->counting + rows.first, rows.count, out);
}
