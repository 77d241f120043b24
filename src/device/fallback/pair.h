/* A device made of an accelerator and the CPU. Each operation runs on one side.
 *
 * Buffers, routes and groups exist on both sides, and know on which they are current. An operation fetches
 * its inputs to its own side, and leaves its outputs current only there, so rows move only where a run of
 * operations changes sides. If a fetch fails, the step goes on with stale values, and every read of it fails.
 */
#pragma once

#include "base/arena.h"
#include "device/fallback/findings.h"

enum side { ACCELERATOR, HOST, SIDES };

struct twin_buffer {
    struct device_buffer *on[SIDES];
    bool current[SIDES];
    int width, rows; /* as many as were last written */
};

struct twin_routes {
    struct device_routes *on[SIDES];
    bool current[SIDES];
    int rows, top_k;
    int expert_count; /* of the last routing */
    int32_t *experts;
    float *weights;
};

struct twin_groups {
    struct device_groups *on[SIDES];
    bool current[SIDES];
    int count, rows; /* the groups have at most this many together */
    int64_t *counts;
};

struct twin_vector {
    struct device_vector *on[SIDES];
};

struct twin_matrix {
    struct device_matrix *on[SIDES]; /* on both, only a table whose two uses are placed apart */
    enum side embed_side, product_side;
    bool by_heads;
};

struct twin_picks {
    struct device_picks *inner;
    struct twin_picks *next;
    bool in_flight;
    ud_error failure; /* of its step */
};

/* A matrix that the accelerator took in its trial, but not at its real size. */
struct refusal {
    struct matrix_case matrix;
    struct refusal *next;
};

struct pair {
    struct device base;
    struct device_ops ops;
    struct device *sides[SIDES];
    enum side side_of[OP_KIND_COUNT];
    const struct findings *findings;
    const struct logger *logger;

    struct arena arena;
    struct refusal *refusals;
    size_t staging_count;
    float *staging; /* holds any buffer */
    struct twin_picks *picks;

    /* Where the CPU's split_qkv leaves keys and values that belong in the accelerator's cache. */
    struct device_buffer *keys, *values;
    int key_width, value_width;
    float *split_rows; /* holds them, or the queries */

    struct batch batch; /* the caller's, with the accelerator's own picks */
    ud_error failure;   /* of a fetch; it lasts until the step after the one that reported it */
    bool failure_reported;
};

/* It borrows its arguments, and closing it leaves both devices open. */
struct device *pair_open(struct device *accelerator, struct device *host, const struct findings *findings,
                         const struct logger *logger, ud_error *error);

static inline struct pair *pair_of(struct device *device) {
    return (struct pair *)device;
}

/* transfers.c. What was NULL stays NULL. */
void pair_fail(struct pair *pair, const ud_error *error);
struct device_buffer *pair_input(struct pair *pair, enum side side, const struct device_buffer *buffer);
struct device_buffer *pair_output(enum side side, struct device_buffer *buffer, int rows);
struct device_routes *pair_routes(struct pair *pair, enum side side, const struct device_routes *routes);
struct device_groups *pair_groups(struct pair *pair, enum side side, const struct device_groups *groups);
void pair_add_transfers(struct device_ops *ops);

static inline void keep_only(bool current[SIDES], enum side side) {
    current[side] = true;
    current[!side] = false;
}

/* operations.c */
void pair_add_operations(struct device_ops *ops);
