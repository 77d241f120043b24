/* Moves rows, routes and groups between the pair's sides, and carries failures to the reads. */
#include "device/fallback/pair.h"

/* A fetch awaits earlier steps too, and may be the one call that hears of their failure. */
void pair_fail(struct pair *pair, const ud_error *error) {
    if (pair->failure.status == UD_OK || pair->failure_reported) pair->failure = *error;
    pair->failure_reported = false;
    for (struct twin_picks *picks = pair->picks; picks; picks = picks->next)
        if (picks->in_flight && picks->failure.status == UD_OK) picks->failure = *error;
}

static bool report_failure(struct pair *pair, ud_error *error) {
    if (pair->failure.status == UD_OK) return true;
    *error = pair->failure;
    pair->failure_reported = true;
    return false;
}

struct device_buffer *pair_input(struct pair *pair, enum side side, const struct device_buffer *buffer) {
    struct twin_buffer *twin = (struct twin_buffer *)buffer;
    if (!twin) return NULL;
    if (!twin->current[side] && twin->rows > 0) {
        struct device *from = pair->sides[!side], *to = pair->sides[side];
        ud_error error;
        if (from->ops->read_rows(from, twin->on[!side], twin->rows, pair->staging, &error))
            to->ops->write_rows(to, twin->on[side], twin->rows, pair->staging);
        else
            pair_fail(pair, &error);
    }
    twin->current[side] = true;
    return twin->on[side];
}

struct device_buffer *pair_output(enum side side, struct device_buffer *buffer, int rows) {
    struct twin_buffer *twin = (struct twin_buffer *)buffer;
    if (!twin) return NULL;
    keep_only(twin->current, side);
    twin->rows = rows;
    return twin->on[side];
}

/* The CPU indexes memory with what these two give, so they are checked, and are harmless after a failure. */
static void read_checked_routes(struct pair *pair, enum side side, struct twin_routes *twin) {
    struct device *from = pair->sides[side];
    const int pairs = twin->rows * twin->top_k;
    ud_error error;
    bool read =
        from->ops->read_routes(from, twin->on[side], twin->rows, twin->experts, twin->weights, &error);
    for (int i = 0; read && i < pairs; i++)
        if (twin->experts[i] < -1 || twin->experts[i] >= twin->expert_count)
            read = FAIL(&error, UD_ERR_INTERNAL, "%s routed a row to expert %d, but there are %d", from->name,
                        twin->experts[i], twin->expert_count);
    if (read) return;
    pair_fail(pair, &error);
    for (int i = 0; i < pairs; i++) twin->experts[i] = i % twin->top_k;
}

static void read_checked_groups(struct pair *pair, enum side side, struct twin_groups *twin) {
    struct device *from = pair->sides[side];
    ud_error error;
    bool read = from->ops->read_groups(from, twin->on[side], twin->counts, &error);
    for (int64_t i = 0, left = twin->rows; read && i < twin->count; left -= read ? twin->counts[i++] : 0)
        if (twin->counts[i] < 0 || twin->counts[i] > left)
            read = FAIL(&error, UD_ERR_INTERNAL, "%s gave expert %lld %lld rows, but %lld were left",
                        from->name, (long long)i, (long long)twin->counts[i], (long long)left);
    if (read) return;
    pair_fail(pair, &error);
    memset(twin->counts, 0, twin->count * sizeof *twin->counts);
}

struct device_routes *pair_routes(struct pair *pair, enum side side, const struct device_routes *routes) {
    struct twin_routes *twin = (struct twin_routes *)routes;
    struct device *to = pair->sides[side];
    if (!twin->current[side]) {
        read_checked_routes(pair, !side, twin);
        to->ops->write_routes(to, twin->on[side], twin->rows, twin->top_k, twin->experts, twin->weights);
    }
    twin->current[side] = true;
    return twin->on[side];
}

struct device_groups *pair_groups(struct pair *pair, enum side side, const struct device_groups *groups) {
    struct twin_groups *twin = (struct twin_groups *)groups;
    struct device *to = pair->sides[side];
    if (!twin) return NULL;
    if (!twin->current[side]) {
        read_checked_groups(pair, !side, twin);
        to->ops->write_groups(to, twin->on[side], twin->counts, GROUP_LIST_COUNTS);
    }
    twin->current[side] = true;
    return twin->on[side];
}

/* What the caller writes stays on the host until the accelerator needs it. */
static void write_rows(struct device *device, struct device_buffer *buffer, int rows, const float *values) {
    struct device *host = pair_of(device)->sides[HOST];
    host->ops->write_rows(host, pair_output(HOST, buffer, rows), rows, values);
}

static void write_routes(struct device *device, struct device_routes *routes, int rows, int top_k,
                         const int32_t *experts, const float *weights) {
    struct device *host = pair_of(device)->sides[HOST];
    struct twin_routes *twin = (struct twin_routes *)routes;
    keep_only(twin->current, HOST);
    twin->rows = rows;
    twin->top_k = top_k;
    twin->expert_count = MAX_EXPERTS;
    host->ops->write_routes(host, twin->on[HOST], rows, top_k, experts, weights);
}

static void write_groups(struct device *device, struct device_groups *groups, const int64_t *list,
                         enum group_list_kind kind) {
    struct device *host = pair_of(device)->sides[HOST];
    struct twin_groups *twin = (struct twin_groups *)groups;
    keep_only(twin->current, HOST);
    twin->rows = 0;
    for (int i = 0; i < twin->count; i++)
        twin->rows = (int)list[i] + (kind == GROUP_LIST_COUNTS ? twin->rows : 0);
    host->ops->write_groups(host, twin->on[HOST], list, kind);
}

/* Each read asks the accelerator first, even for no rows, and so awaits it and hears of its failure. */
static bool read_rows(struct device *device, const struct device_buffer *buffer, int rows, float *values,
                      ud_error *error) {
    struct pair *pair = pair_of(device);
    const struct twin_buffer *twin = (const struct twin_buffer *)buffer;
    const enum side holder = twin->current[HOST] ? HOST : ACCELERATOR;
    for (enum side side = 0; side <= holder; side++)
        if (!pair->sides[side]->ops->read_rows(pair->sides[side], twin->on[side], side == holder ? rows : 0,
                                               values, error))
            pair_fail(pair, error);
    return report_failure(pair, error);
}

static bool read_routes(struct device *device, const struct device_routes *routes, int rows, int32_t *experts,
                        float *weights, ud_error *error) {
    struct pair *pair = pair_of(device);
    struct device *accelerator = pair->sides[ACCELERATOR];
    if (!accelerator->ops->read_routes(accelerator, pair_routes(pair, ACCELERATOR, routes), rows, experts,
                                       weights, error))
        pair_fail(pair, error);
    return report_failure(pair, error);
}

static bool read_groups(struct device *device, const struct device_groups *groups, int64_t *counts,
                        ud_error *error) {
    struct pair *pair = pair_of(device);
    struct device *accelerator = pair->sides[ACCELERATOR];
    if (!accelerator->ops->read_groups(accelerator, pair_groups(pair, ACCELERATOR, groups), counts, error))
        pair_fail(pair, error);
    return report_failure(pair, error);
}

static void send_picks(struct device *device, struct device_picks *picks, int count) {
    struct pair *pair = pair_of(device);
    struct twin_picks *twin = (struct twin_picks *)picks;
    twin->in_flight = true;
    twin->failure.status = UD_OK;
    report_failure(pair, &twin->failure);
    pair->sides[ACCELERATOR]->ops->send_picks(pair->sides[ACCELERATOR], twin->inner, count);
}

static bool read_picks(struct device *device, struct device_picks *picks, int32_t *tokens, ud_error *error) {
    struct device *accelerator = pair_of(device)->sides[ACCELERATOR];
    struct twin_picks *twin = (struct twin_picks *)picks;
    const bool read = accelerator->ops->read_picks(accelerator, twin->inner, tokens, error);
    twin->in_flight = false;
    if (twin->failure.status == UD_OK) return read;
    *error = twin->failure;
    return false;
}

void pair_add_transfers(struct device_ops *ops) {
    ops->write_rows = write_rows;
    ops->write_routes = write_routes;
    ops->write_groups = write_groups;
    ops->read_rows = read_rows;
    ops->read_routes = read_routes;
    ops->read_groups = read_groups;
    ops->send_picks = send_picks;
    ops->read_picks = read_picks;
}
