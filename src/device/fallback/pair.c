/* Opening the pair, and making things on its sides. */
#include "device/fallback/pair.h"

#include <stdlib.h>

static void *allocate(struct pair *pair, size_t count, size_t item_size, ud_error *error) {
    return arena_alloc(&pair->arena, count, item_size, "the CPU fallback", error);
}

/* Steps keep their tokens on the accelerator only if it both picks and embeds. */
static void drop_picks(struct device_ops *ops) {
    ops->new_picks = NULL;
    ops->pick_tokens = NULL;
    ops->draw_tokens = NULL;
    ops->send_picks = NULL;
    ops->read_picks = NULL;
}

static struct device_vector *load_vector(struct device *device, const struct tensor *tensor,
                                         ud_error *error) {
    struct pair *pair = pair_of(device);
    struct twin_vector *twin = allocate(pair, 1, sizeof *twin, error);
    for (enum side side = 0; twin && side < SIDES; side++)
        if (!(twin->on[side] = pair->sides[side]->ops->load_vector(pair->sides[side], tensor, error)))
            return NULL;
    return (struct device_vector *)twin;
}

static void place_matrix(const struct pair *pair, const struct matrix_case *matrix,
                         struct twin_matrix *twin) {
    const struct finding *product = findings_about_matrix(pair->findings, matrix);
    const bool table = matrix->use == MATRIX_TABLE;
    twin->product_side = product ? (findings_keep(pair->findings, product) ? ACCELERATOR : HOST)
                         : table ? pair->side_of[OP_EMBED]
                                 : HOST; /* it was never tried */
    twin->embed_side = table ? pair->side_of[OP_EMBED] : twin->product_side;
    twin->by_heads = matrix->use == MATRIX_HEADS;
}

static void note_refusal(struct pair *pair, const struct matrix_case *matrix, const ud_error *error) {
    char text[CASE_TEXT_SIZE];
    const bool table = matrix->use == MATRIX_TABLE;
    case_describe(&(struct op_case){table ? OP_EMBED : OP_LINEAR, .matrix = *matrix}, text);
    if (table) drop_picks(&pair->ops);

    /* Every layer would say the same. */
    for (const struct refusal *earlier = pair->refusals; earlier; earlier = earlier->next)
        if (matrix_cases_alike(&earlier->matrix, matrix)) return;
    log_line(pair->logger, LOG_WARNING, "%s: on the CPU: %s: %s", pair->base.name, text, error->message);
    struct refusal *refusal = allocate(pair, 1, sizeof *refusal, &(ud_error){0});
    if (!refusal) return;
    *refusal = (struct refusal){*matrix, pair->refusals};
    pair->refusals = refusal;
}

static bool load_matrix(struct device *device, const struct matrix_source *source,
                        struct device_matrix **matrix, ud_error *error) {
    struct pair *pair = pair_of(device);
    const struct matrix_case shape = matrix_case_of(source);
    if (source->group == 0) {
        if (!(*matrix = allocate(pair, 1, sizeof(struct twin_matrix), error))) return false;
        place_matrix(pair, &shape, (struct twin_matrix *)*matrix);
    }
    struct twin_matrix *twin = (struct twin_matrix *)*matrix;
    for (enum side side = 0; side < SIDES; side++) {
        struct device *target = pair->sides[side];
        if ((twin->embed_side != side && twin->product_side != side) ||
            target->ops->load_matrix(target, source, &twin->on[side], error))
            continue;
        if (side == HOST || source->group > 0 || error->status != UD_ERR_UNSUPPORTED) return false;
        note_refusal(pair, &shape, error);
        twin->embed_side = twin->product_side = HOST;
    }
    return true;
}

static struct device_buffer *new_buffer(struct device *device, int rows, int width, bool precise,
                                        ud_error *error) {
    struct pair *pair = pair_of(device);
    struct twin_buffer *twin = allocate(pair, 1, sizeof *twin, error);
    if (!twin) return NULL;
    *twin = (struct twin_buffer){.current = {true, true}, .width = width};
    pair->staging_count = MAX(pair->staging_count, (size_t)rows * width);
    for (enum side side = 0; side < SIDES; side++)
        if (!(twin->on[side] =
                  pair->sides[side]->ops->new_buffer(pair->sides[side], rows, width, precise, error)))
            return NULL;
    return (struct device_buffer *)twin;
}

static struct device_routes *new_routes(struct device *device, int pairs, ud_error *error) {
    struct pair *pair = pair_of(device);
    struct twin_routes *twin = allocate(pair, 1, sizeof *twin, error);
    bool made = twin && (twin->experts = allocate(pair, pairs, sizeof *twin->experts, error)) &&
                (twin->weights = allocate(pair, pairs, sizeof *twin->weights, error));
    for (enum side side = 0; made && side < SIDES; side++)
        made = (twin->on[side] = pair->sides[side]->ops->new_routes(pair->sides[side], pairs, error));
    return made ? (struct device_routes *)twin : NULL;
}

static struct device_groups *new_groups(struct device *device, int count, ud_error *error) {
    struct pair *pair = pair_of(device);
    struct twin_groups *twin = allocate(pair, 1, sizeof *twin, error);
    bool made = twin && (twin->counts = allocate(pair, count, sizeof *twin->counts, error));
    for (enum side side = 0; made && side < SIDES; side++)
        made = (twin->on[side] = pair->sides[side]->ops->new_groups(pair->sides[side], count, error));
    if (made) twin->count = count;
    return made ? (struct device_groups *)twin : NULL;
}

static struct device_picks *new_picks(struct device *device, int count, ud_error *error) {
    struct pair *pair = pair_of(device);
    struct device *accelerator = pair->sides[ACCELERATOR];
    struct twin_picks *twin = allocate(pair, 1, sizeof *twin, error);
    if (!twin || !(twin->inner = accelerator->ops->new_picks(accelerator, count, error))) return NULL;
    twin->next = pair->picks;
    pair->picks = twin;
    return (struct device_picks *)twin;
}

static size_t page_bytes(const struct device *device, const struct kv_layout *layout) {
    const struct pair *pair = (const struct pair *)device;
    const struct device *owner = pair->sides[pair->side_of[OP_ATTENTION]];
    return owner->ops->page_bytes(owner, layout);
}

/* A cache has no twin. */
static struct device_kv *new_kv(struct device *device, const struct kv_layout *layout, int pages,
                                ud_error *error) {
    struct device *owner = pair_of(device)->sides[pair_of(device)->side_of[OP_ATTENTION]];
    return owner->ops->new_kv(owner, layout, pages, error);
}

static bool reserve_split(struct pair *pair, int max_rows, struct head_shape widest, ud_error *error) {
    struct device *host = pair->sides[HOST];
    const int keys = widest.kv_heads * widest.key_size, values = widest.kv_heads * widest.value_size;
    pair->key_width = keys;
    pair->value_width = values;
    return (pair->keys = host->ops->new_buffer(host, max_rows, keys, false, error)) &&
           (pair->values = host->ops->new_buffer(host, max_rows, values, false, error)) &&
           (pair->split_rows =
                allocate(pair, max_rows, MAX(widest.heads * widest.key_size, values) * sizeof(float), error));
}

static bool reserve(struct device *device, int max_rows, struct head_shape widest, ud_error *error) {
    struct pair *pair = pair_of(device);
    const bool splits_apart = widest.heads && pair->side_of[OP_SPLIT_QKV] != pair->side_of[OP_ATTENTION];
    bool reserved = (pair->staging = allocate(pair, pair->staging_count, sizeof(float), error)) &&
                    (!splits_apart || reserve_split(pair, max_rows, widest, error));
    for (enum side side = 0; reserved && side < SIDES; side++)
        reserved = pair->sides[side]->ops->reserve(pair->sides[side], max_rows, widest, error);
    return reserved;
}

static bool measure_limits(struct device *device, enum dtype weights, struct device_limits *limits,
                           ud_error *error) {
    struct device *accelerator = pair_of(device)->sides[ACCELERATOR];
    return accelerator->ops->measure_limits(accelerator, weights, limits, error);
}

static void clear(struct device *device) {
    struct pair *pair = pair_of(device);
    for (enum side side = 0; side < SIDES; side++) pair->sides[side]->ops->clear(pair->sides[side]);
    arena_free(&pair->arena);
    pair->refusals = NULL;
    pair->picks = NULL;
    pair->staging_count = 0;
    pair->failure.status = UD_OK;
}

static void close_pair(struct device *device) {
    arena_free(&pair_of(device)->arena);
    free(device);
}

/* It has no begin_repeat: a recording cannot hold what the CPU does. */
static const struct device_ops making_ops = {
    .close = close_pair,
    .clear = clear,
    .measure_limits = measure_limits,
    .load_vector = load_vector,
    .load_matrix = load_matrix,
    .new_buffer = new_buffer,
    .new_routes = new_routes,
    .new_groups = new_groups,
    .new_picks = new_picks,
    .page_bytes = page_bytes,
    .new_kv = new_kv,
    .reserve = reserve,
};

struct device *pair_open(struct device *accelerator, struct device *host, const struct findings *findings,
                         const struct logger *logger, ud_error *error) {
    struct pair *pair = allocate_zeroed(1, sizeof *pair, "the CPU fallback", error);
    if (!pair) return NULL;
    *pair = (struct pair){.base = *accelerator,
                          .ops = making_ops,
                          .sides = {accelerator, host},
                          .findings = findings,
                          .logger = logger};
    pair->base.ops = &pair->ops;
    for (enum op_kind kind = 0; kind < OP_KIND_COUNT; kind++)
        pair->side_of[kind] = findings_rule_out(findings, kind) ? HOST : ACCELERATOR;
    if (pair->side_of[OP_ATTENTION] == HOST)
        pair->base.page_multiple = MAX(accelerator->page_multiple, host->page_multiple);
    pair_add_transfers(&pair->ops);
    pair_add_operations(&pair->ops);
    if (!accelerator->ops->draw_tokens) pair->ops.draw_tokens = NULL;
    if (!accelerator->ops->new_picks || pair->side_of[OP_PICK_TOKENS] == HOST) drop_picks(&pair->ops);
    return &pair->base;
}
