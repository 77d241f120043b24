/* Carries rows to their experts and back. */
#include "device/ascend/operations.h"

struct device_groups *npu_new_groups(struct device *device, int count, ud_error *error) {
    struct npu *npu = npu_of(device);
    struct device_groups *groups = npu_allocate_host(npu, 1, sizeof *groups);
    if (groups) groups->list = npu_allocate(npu, ACL_INT64, SHAPE(count));
    return npu_made(npu, groups, error);
}

void npu_write_groups(struct device *device, struct device_groups *groups, const int64_t *list,
                      enum group_list_kind kind) {
    struct npu *npu = npu_of(device);
    int64_t *counts = npu_stage(npu, groups->list);

    groups->rows = 0;
    for (int64_t i = 0; counts && i < view_width(groups->list); i++) {
        counts[i] = list[i] - (kind == GROUP_LIST_CUMULATIVE ? groups->rows : 0);
        groups->rows += (int)counts[i];
    }
    npu_send(npu, groups->list, counts);
}

bool npu_read_groups(struct device *device, const struct device_groups *groups, int64_t *counts,
                     ud_error *error) {
    struct npu *npu = npu_of(device);
    const int64_t *list = npu_download(npu, groups->list);
    for (int64_t i = 0; list && i < view_width(groups->list); i++)
        counts[i] = groups->rows == 0 ? 0 : list[i];
    return npu_take_failure(npu, error);
}

/* The older operator gives running totals in 32 bits, and the quantized products take only counts. */
static void permute_older(struct npu *npu, struct view in, struct view experts, struct view out,
                          struct view places, struct view counts) {
    enum { RUNNING_TOTALS = 1 };
    const int64_t count = view_width(counts);
    const struct view totals = npu_temporary(npu, ACL_INT32, counts.shape),
                      earlier = npu_temporary(npu, ACL_INT32, counts.shape);
    LAUNCH(npu, MoeInitRoutingV2, T(in), T(experts), view_width(places), 0, count, 0, RUNNING_TOTALS, false,
           T(out), T(places), T(totals), NULL);
    npu_zero(npu, earlier);
    if (count > 1) npu_copy(npu, view_narrow(earlier, 0, 1, count - 1), view_narrow(totals, 0, 0, count - 1));
    npu_copy(npu, counts, npu_add(npu, totals, earlier, -1));
}

void npu_permute(struct device *device, int rows, const struct device_buffer *in,
                 struct device_routes *routes, struct device_buffer *out, struct device_groups *groups) {
    enum { COUNTS = 1, UNQUANTIZED = -1 };
    struct npu *npu = npu_begin_operation(device);
    const int pairs = groups->rows = rows * routes->top_k;
    if (rows == 0) return;
    const int64_t count = view_width(groups->list);
    const struct view experts = routes_view(routes, routes->experts, rows),
                      places = view_narrow(routes->places, 0, 0, pairs);
    if (npu_prefers(npu, OPERATOR_MoeInitRoutingV3, "aclnnMoeInitRoutingV2 is used")) {
        const struct view scales = npu_temporary(npu, ACL_FLOAT, SHAPE(pairs));
        LAUNCH(npu, MoeInitRoutingV3, T(buffer_rows(in, rows)), T(experts), NULL, NULL, pairs, -1, count, 0,
               COUNTS, true, UNQUANTIZED, INTS(0, count), 0, T(buffer_rows(out, pairs)), T(places),
               T(groups->list), T(scales));
    } else {
        permute_older(npu, buffer_rows(in, rows), experts, buffer_rows(out, pairs), places, groups->list);
    }
}

static void weigh_rows(struct npu *npu, const struct combine_op *op, int rows, struct view out) {
    const struct device_routes *routes = op->routes;
    const int pairs = rows * routes->top_k;
    const struct view expert_rows = buffer_rows(op->expert_rows, pairs),
                      places = view_narrow(routes->places, 0, 0, pairs);
    const struct view weights = routes_view(routes, routes->weights, rows);
    if (npu_prefers(npu, OPERATOR_MoeTokenUnpermute, "combining is composed")) {
        const struct view narrow = npu_as(npu, npu->type, weights);
        LAUNCH(npu, MoeTokenUnpermute, T(expert_rows), T(places), T(narrow), false, NULL, T(out));
        return;
    }
    const struct view by_token = npu_temporary(npu, npu->type, SHAPE(rows, routes->top_k, view_width(out)));
    npu_select_rows(npu, expert_rows, places, by_token);
    const struct view weighed = npu_multiply(npu, npu_as(npu, ACL_FLOAT, by_token), view_lift(weights, 2));
    npu_copy(npu, out, view_at(npu_sum(npu, weighed, 1), 1, 0));
}

void npu_combine(struct device *device, int rows, const struct combine_op *op) {
    struct npu *npu = npu_begin_operation(device);
    if (rows == 0) return;
    const struct view out = buffer_rows(op->out, rows);
    const struct view routed = op->shared ? npu_temporary(npu, out.type, out.shape) : out;
    weigh_rows(npu, op, rows, routed);
    if (!op->shared) return;
    struct view shared = buffer_rows(op->shared, rows);
    if (op->shared_gate)
        shared = npu_multiply(npu, shared, npu_sigmoid(npu, buffer_rows(op->shared_gate, rows)));
    LAUNCH(npu, Add, T(routed), T(shared), REAL(1), T(out));
}
