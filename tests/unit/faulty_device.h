/* An accelerator made from the CPU device, which refuses or spoils chosen operations. Each has two operators:
 * a "fast" one, and a "plain" one for when that is avoided. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "device/cases.h"
#include "unit/unit.h"

enum behaviour { WORKS, REFUSES, FAULTS, SPOILS };

/* The mistakes that an operation may make, each as small as a real one. */
enum slip { SLIP_SCALE, SLIP_WINDOW, SLIP_NO_EXTRA, SLIP_ORDER, SLIP_MASK };

enum { FAST, PLAIN, MAX_FAULTY_PICKS = 256, MAX_FAULTY_VALUES = 1 << 18 };

struct faulty_device {
    struct device base;
    struct device_ops ops;
    struct device *cpu;

    enum behaviour behaviours[OP_KIND_COUNT][2];
    enum slip slip;
    bool (*chooses)(const struct matrix_case *matrix); /* for which products they hold; NULL is all */
    bool shares_operator;                              /* gather_rows and add_norm have one fast operator */
    int max_matrix_rows;                               /* that it loads; 0 is any */
    int failing_read;                                  /* counts down; that read alone fails */
    bool routes_wildly;

    bool avoided[OP_KIND_COUNT][2];
    int calls[OP_KIND_COUNT], reads, repeats;
    struct work_report work;
    ud_error failure;
    struct faulty_thing {
        const void *handle;
        int width;
        bool chosen;
    } things[128];
    int thing_count, picks_made;
    struct faulty_picks {
        int32_t tokens[MAX_FAULTY_PICKS];
        int count;
    } picks[2];
    float values[MAX_FAULTY_VALUES];
};

#define OPERATORS(name)                                                                                      \
    { "fast_" name, "plain_" name }
static const char *const faulty_operators[OP_KIND_COUNT][2] = {
    [OP_EMBED] = OPERATORS("embed"),         [OP_GATHER_ROWS] = OPERATORS("gather"),
    [OP_ADD_NORM] = OPERATORS("norm"),       [OP_LINEAR] = OPERATORS("linear"),
    [OP_ATTENTION] = OPERATORS("attention"), [OP_SPLIT_QKV] = OPERATORS("split"),
    [OP_SPLIT_LATENT] = OPERATORS("latent"), [OP_COPY_KV] = OPERATORS("copy"),
    [OP_ROUTE] = OPERATORS("route"),         [OP_PERMUTE] = OPERATORS("permute"),
    [OP_PICK_TOKENS] = OPERATORS("pick"),    [OP_FUSED_MLP] = OPERATORS("mlp"),
    [OP_REPLAY] = OPERATORS("replay"),       [OP_COPY_COLUMNS] = OPERATORS("columns"),
    [OP_VISION] = OPERATORS("vision"),
};

#define FAULTY struct faulty_device *self = (struct faulty_device *)device
#define ON_CPU(name, ...) self->cpu->ops->name(self->cpu, __VA_ARGS__)

/* Notes a use of an operation, and says whether to spoil it. */
static inline bool faulty_spoils(struct faulty_device *self, enum op_kind kind) {
    const enum op_kind owner = self->shares_operator && kind == OP_GATHER_ROWS ? OP_ADD_NORM : kind;
    const int tier = self->avoided[owner][FAST] ? PLAIN : FAST;
    const char *name = faulty_operators[tier == FAST ? owner : kind][tier];
    const enum behaviour behaviour = self->avoided[kind][tier] ? REFUSES : self->behaviours[kind][tier];
    int at = 0;
    while (at < self->work.operator_count && self->work.operators[at] != name) at++;
    if (at == self->work.operator_count) self->work.operators[self->work.operator_count++] = name;
    if (tier == PLAIN) snprintf(self->work.detour, sizeof self->work.detour, "composed from %s", name);
    if ((behaviour == REFUSES || behaviour == FAULTS) && self->failure.status == UD_OK)
        error_set(&self->failure, behaviour == REFUSES ? UD_ERR_UNSUPPORTED : UD_ERR_INTERNAL, "%s says no",
                  name);
    self->calls[kind]++;
    return behaviour != WORKS;
}

static inline bool faulty_await(struct faulty_device *self, ud_error *error) {
    self->reads++;
    if (self->failing_read > 0 && --self->failing_read == 0)
        return FAIL(error, UD_ERR_INTERNAL, "a core fell over");
    if (self->failure.status != UD_OK) *error = self->failure;
    return self->failure.status == UD_OK;
}

static inline void faulty_note(struct faulty_device *self, struct faulty_thing thing) {
    assert_true(self->thing_count < (int)COUNT_OF(self->things));
    self->things[self->thing_count++] = thing;
}

/* It fails at a matrix or a buffer of another device. */
static inline struct faulty_thing faulty_find(const struct faulty_device *self, const void *handle) {
    for (int i = 0; i < self->thing_count; i++)
        if (self->things[i].handle == handle) return self->things[i];
    fail_msg("the accelerator was given something that it did not make");
    return (struct faulty_thing){0};
}

static inline int faulty_fetch(struct faulty_device *self, const struct device_buffer *buffer, int rows) {
    const int width = faulty_find(self, buffer).width;
    assert_true(rows * width <= MAX_FAULTY_VALUES);
    assert_true(ON_CPU(read_rows, buffer, rows, self->values, &(ud_error){0}));
    return width;
}

static inline void faulty_scale(struct faulty_device *self, struct device_buffer *buffer, int rows) {
    for (int i = 0, width = faulty_fetch(self, buffer, rows); i < rows * width; i++) self->values[i] *= 1.1f;
    ON_CPU(write_rows, buffer, rows, self->values);
}

static inline void faulty_clear(struct device *device) {
    FAULTY;
    self->cpu->ops->clear(self->cpu);
    self->work = (struct work_report){0};
    self->failure.status = UD_OK;
    self->thing_count = self->picks_made = self->repeats = 0;
}

static inline void faulty_close(struct device *device) {
    device_close(((struct faulty_device *)device)->cpu);
    free(device);
}

static inline void faulty_report(const struct device *device, struct work_report *report) {
    *report = ((const struct faulty_device *)device)->work;
}

static inline void faulty_avoid(struct device *device, const char *name, bool avoid) {
    FAULTY;
    for (int i = 0; i < 2 * OP_KIND_COUNT; i++)
        if (strcmp(faulty_operators[i / 2][i % 2], name) == 0) self->avoided[i / 2][i % 2] = avoid;
}

/* It says that every weight takes four bytes. */
static inline bool faulty_load_matrix(struct device *device, const struct matrix_source *source,
                                      struct device_matrix **matrix, ud_error *error) {
    FAULTY;
    const struct matrix_case shape = matrix_case_of(source);
    const bool chosen = !self->chooses || self->chooses(&shape);
    struct matrix_source taken = *source;
    if (self->max_matrix_rows && matrix_case_rows(&shape) > self->max_matrix_rows)
        return FAIL(error, UD_ERR_UNSUPPORTED, "it is too tall");
    if (self->behaviours[OP_LINEAR][FAST] == SPOILS && self->slip == SLIP_NO_EXTRA) taken.biases[0] = NULL;
    if (self->behaviours[OP_LINEAR][FAST] == SPOILS && self->slip == SLIP_WINDOW) taken.activation.limit = 0;
    if (self->behaviours[OP_LINEAR][FAST] == SPOILS && self->slip == SLIP_ORDER && taken.activation.kind)
        taken.activation.kind = ACTIVATION_SWIGLU;
    if (!ON_CPU(load_matrix, &taken, matrix, error)) return false;
    if (source->group == 0) faulty_note(self, (struct faulty_thing){*matrix, .chosen = chosen});
    self->work.matrix_bytes += 4 * matrix_case_rows(&shape) / shape.group_count * shape.columns;
    return true;
}

static inline struct device_buffer *faulty_new_buffer(struct device *device, int rows, int width,
                                                      bool precise, ud_error *error) {
    FAULTY;
    struct device_buffer *buffer = ON_CPU(new_buffer, rows, width, precise, error);
    faulty_note(self, (struct faulty_thing){buffer, .width = width});
    return buffer;
}

/* The rest of the table is the CPU's, which would take this device for its own. */
#define PASS_ON(type, name, parameters, ...)                                                                 \
    static inline type faulty_##name parameters {                                                            \
        FAULTY;                                                                                              \
        return ON_CPU(name, __VA_ARGS__);                                                                    \
    }
/* clang-format off */
PASS_ON(struct device_vector *, load_vector, (struct device *device, const struct tensor *t, ud_error *e), t, e)
PASS_ON(struct device_routes *, new_routes, (struct device *device, int n, ud_error *e), n, e)
PASS_ON(struct device_groups *, new_groups, (struct device *device, int n, ud_error *e), n, e)
PASS_ON(struct device_kv *, new_kv, (struct device *device, const struct kv_layout *l, int n, ud_error *e), l, n, e)
PASS_ON(bool, reserve, (struct device *device, int n, struct head_shape s, ud_error *e), n, s, e)
/* clang-format on */

static inline void faulty_write_rows(struct device *device, struct device_buffer *buffer, int rows,
                                     const float *values) {
    FAULTY;
    faulty_find(self, buffer);
    ON_CPU(write_rows, buffer, rows, values);
}

static inline bool faulty_read_rows(struct device *device, const struct device_buffer *buffer, int rows,
                                    float *values, ud_error *error) {
    FAULTY;
    faulty_find(self, buffer);
    return faulty_await(self, error) && ON_CPU(read_rows, buffer, rows, values, error);
}

static inline bool faulty_read_routes(struct device *device, const struct device_routes *routes, int rows,
                                      int32_t *experts, float *weights, ud_error *error) {
    FAULTY;
    if (!faulty_await(self, error) || !ON_CPU(read_routes, routes, rows, experts, weights, error))
        return false;
    if (self->routes_wildly) experts[0] = 1 << 30;
    return true;
}

static inline bool faulty_read_groups(struct device *device, const struct device_groups *groups,
                                      int64_t *counts, ud_error *error) {
    FAULTY;
    if (!faulty_await(self, error) || !ON_CPU(read_groups, groups, counts, error)) return false;
    if (self->routes_wildly) counts[0] = 1 << 30;
    return true;
}

static inline void faulty_embed(struct device *device, const struct batch *batch,
                                const struct device_matrix *table, float scale, struct device_buffer *out) {
    FAULTY;
    const struct faulty_picks *picks = (const struct faulty_picks *)batch->earlier_picks;
    int32_t tokens[MAX_FAULTY_PICKS];
    struct batch known = *batch;
    faulty_find(self, table);
    for (int i = 0; i < batch->row_count; i++)
        tokens[i] = batch->tokens[i] >= 0 ? batch->tokens[i] : MAX(picks->tokens[-1 - batch->tokens[i]], 0);
    known.tokens = tokens;
    ON_CPU(embed, &known, table, faulty_spoils(self, OP_EMBED) ? 1.1f * scale : scale, out);
}

static inline void faulty_gather_rows(struct device *device, const struct device_buffer *in,
                                      const int32_t *chosen, int rows, struct device_buffer *out) {
    FAULTY;
    ON_CPU(gather_rows, in, chosen, rows, out);
    if (faulty_spoils(self, OP_GATHER_ROWS)) faulty_scale(self, out, rows);
}

static inline void faulty_copy_columns(struct device *device, int rows, int width, struct column_range from,
                                       struct column_range to) {
    FAULTY;
    ON_CPU(copy_columns, rows, width, from, to);
    if (faulty_spoils(self, OP_COPY_COLUMNS)) faulty_scale(self, to.buffer, rows);
}

static inline void faulty_add_norm(struct device *device, int rows, const struct add_norm_op *op) {
    FAULTY;
    struct add_norm_op taken = *op;
    const bool spoils = faulty_spoils(self, OP_ADD_NORM);
    if (spoils && self->slip == SLIP_SCALE) taken.epsilon = 0;
    if (spoils && self->slip == SLIP_NO_EXTRA) taken.bias = NULL;
    if (spoils && self->slip == SLIP_ORDER) taken.gain = 1;
    ON_CPU(add_norm, rows, &taken);
}

static inline void faulty_linear(struct device *device, int rows, const struct device_buffer *in,
                                 const struct device_matrix *matrix, struct device_buffer *out) {
    FAULTY;
    ON_CPU(linear, rows, in, matrix, out);
    if (faulty_find(self, matrix).chosen && faulty_spoils(self, OP_LINEAR) && self->slip == SLIP_SCALE)
        faulty_scale(self, out, rows);
}

static inline void faulty_grouped_linear(struct device *device, const struct device_groups *groups,
                                         const struct device_buffer *in, const struct device_matrix *matrix,
                                         struct device_buffer *out) {
    FAULTY;
    ON_CPU(grouped_linear, groups, in, matrix, out);
    if (faulty_find(self, matrix).chosen && faulty_spoils(self, OP_LINEAR) && self->slip == SLIP_SCALE)
        faulty_scale(self, out, 1);
}

static inline void faulty_mlp(struct device *device, int rows, const struct mlp_op *op) {
    FAULTY;
    self->ops.mlp = NULL;
    device_mlp(device, rows, op);
    self->ops.mlp = faulty_mlp;
    if (faulty_spoils(self, OP_FUSED_MLP)) faulty_scale(self, op->out, 1);
}

/* A plain split always works. */
static inline void faulty_split_qkv(struct device *device, const struct batch *batch,
                                    const struct split_qkv_op *op) {
    FAULTY;
    struct split_qkv_op taken = *op;
    const bool spoils = (op->rotary_size || op->key_norm) && faulty_spoils(self, OP_SPLIT_QKV);
    if (spoils && self->slip == SLIP_NO_EXTRA) taken.key_norm = NULL;
    if (spoils && self->slip != SLIP_NO_EXTRA) taken.interleaved = !op->interleaved;
    ON_CPU(split_qkv, batch, &taken);
}

static inline void faulty_split_latent(struct device *device, const struct batch *batch,
                                       const struct split_latent_op *op) {
    FAULTY;
    struct split_latent_op taken = *op;
    taken.interleaved ^= faulty_spoils(self, OP_SPLIT_LATENT);
    ON_CPU(split_latent, batch, &taken);
}

static inline void faulty_attention(struct device *device, const struct batch *batch,
                                    const struct attention_op *op) {
    FAULTY;
    struct attention_op taken = *op;
    const bool spoils = faulty_spoils(self, OP_ATTENTION);
    if (spoils && self->slip == SLIP_SCALE) taken.scale *= 1.1f;
    if (spoils && self->slip == SLIP_WINDOW) taken.window += op->window > 0;
    if (spoils && self->slip == SLIP_NO_EXTRA) taken.sinks = NULL;
    ON_CPU(attention, batch, &taken);
}

static inline void faulty_copy_kv(struct device *device, struct device_kv *kv, int from_slot, int to_slot,
                                  int count) {
    FAULTY;
    ON_CPU(copy_kv, kv, from_slot, to_slot, count - (faulty_spoils(self, OP_COPY_KV) && count > 1));
}

static inline void faulty_route(struct device *device, int rows, const struct device_buffer *logits,
                                const struct routing *routing, const struct device_vector *bias,
                                struct device_routes *routes) {
    FAULTY;
    struct routing taken = *routing;
    const bool spoils = faulty_spoils(self, OP_ROUTE);
    if (spoils && self->slip == SLIP_SCALE) taken.scale *= 1.1f;
    if (spoils && self->slip == SLIP_MASK) taken.kept_groups = taken.groups;
    ON_CPU(route, rows, logits, &taken, spoils && self->slip == SLIP_NO_EXTRA ? NULL : bias, routes);
}

static inline void faulty_permute(struct device *device, int rows, const struct device_buffer *in,
                                  struct device_routes *routes, struct device_buffer *out,
                                  struct device_groups *groups) {
    FAULTY;
    ON_CPU(permute, rows, in, routes, out, groups);
}

static inline void faulty_combine(struct device *device, int rows, const struct combine_op *op) {
    FAULTY;
    struct combine_op taken = *op;
    const bool spoils = faulty_spoils(self, OP_PERMUTE);
    if (spoils && self->slip == SLIP_NO_EXTRA) taken.shared_gate = NULL;
    ON_CPU(combine, rows, &taken);
    if (spoils && self->slip == SLIP_SCALE) faulty_scale(self, op->out, rows);
}

static inline struct device_picks *faulty_new_picks(struct device *device, int count, ud_error *error) {
    FAULTY;
    (void)error;
    assert_true(count <= MAX_FAULTY_PICKS && self->picks_made < (int)COUNT_OF(self->picks));
    return (struct device_picks *)&self->picks[self->picks_made++];
}

static inline void faulty_pick_tokens(struct device *device, int rows, const struct device_buffer *logits,
                                      struct device_picks *picks, int first) {
    FAULTY;
    const bool spoils = faulty_spoils(self, OP_PICK_TOKENS);
    for (int row = 0, width = faulty_fetch(self, logits, rows); row < rows; row++) {
        const float *values = self->values + row * width;
        int32_t best = 0;
        for (int i = 0; i < width - spoils; i++) best = values[i] > values[best] ? i : best;
        ((struct faulty_picks *)picks)->tokens[first + row] =
            dtype_all_finite(DTYPE_F32, values, width) ? best : -1;
    }
}

static inline void faulty_send_picks(struct device *device, struct device_picks *picks, int count) {
    (void)device;
    ((struct faulty_picks *)picks)->count = count;
}

static inline bool faulty_read_picks(struct device *device, struct device_picks *picks, int32_t *tokens,
                                     ud_error *error) {
    const struct faulty_picks *own = (const struct faulty_picks *)picks;
    memcpy(tokens, own->tokens, own->count * sizeof *tokens);
    return faulty_await((struct faulty_device *)device, error);
}

/* It records nothing, and so can only pretend to replay. */
static inline bool faulty_begin_repeat(struct device *device, const struct batch *batch) {
    FAULTY;
    (void)batch;
    return faulty_spoils(self, OP_REPLAY) && ++self->repeats > 2;
}

static inline bool faulty_end_repeat(struct device *device) {
    (void)device;
    return true;
}

#define OWN(name) self->ops.name = faulty_##name

static inline struct faulty_device *faulty_open(const struct device_options *options) {
    struct faulty_device *self = calloc(1, sizeof *self);
    assert_non_null(self);
    assert_non_null(self->cpu = device_open(options, &(ud_error){0}));
    self->ops = *self->cpu->ops; /* for the calls that make no use of their device */
    self->ops.vision = NULL;
    self->ops.host_rows = NULL;
    self->base = *self->cpu;
    self->base.name = "faulty";
    self->base.ops = &self->ops;
    self->ops.report_work = faulty_report, self->ops.avoid_operator = faulty_avoid;
    OWN(close), OWN(clear), OWN(load_vector), OWN(load_matrix), OWN(new_buffer), OWN(new_routes),
        OWN(new_groups);
    OWN(new_kv), OWN(reserve), OWN(write_rows), OWN(read_rows), OWN(read_routes), OWN(read_groups),
        OWN(embed);
    OWN(gather_rows), OWN(add_norm), OWN(linear), OWN(grouped_linear), OWN(mlp), OWN(split_qkv),
        OWN(split_latent);
    OWN(attention), OWN(copy_kv), OWN(route), OWN(permute), OWN(combine), OWN(new_picks), OWN(pick_tokens);
    OWN(send_picks), OWN(read_picks), OWN(begin_repeat), OWN(end_repeat), OWN(copy_columns);
    return self;
}

static inline void faulty_break(struct faulty_device *self, enum op_kind kind, enum behaviour behaviour) {
    self->behaviours[kind][FAST] = self->behaviours[kind][PLAIN] = behaviour;
}
