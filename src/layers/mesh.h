/* Moves a matrix of activations between two ways of spreading it over ranks. Each rank has one rectangle of
 * it, at the start of a buffer, and wants another. What it sends to a rank is where its own meets that one's.
 */
#pragma once

#include "device/link.h"
#include "layers/share.h"

struct mesh {
    struct device *device;
    struct link *link; /* NULL for one rank */
    int rank, size;
    const int32_t *counting; /* 0, 1, 2 and so on, for as many rows as any buffer has */
};

/* Run n of `ranks` consecutive ranks has the rows from edges[n] up to edges[n + 1]. They cut the columns
 * among themselves, or else each has them all. */
struct spread {
    const int *edges;
    int ranks;
    struct cut columns;
};

struct move {
    const struct device_buffer *in;
    struct spread from;
    struct device_buffer *out; /* NULL or `in` where the two spreads are the same, as on one rank */
    struct spread to;
};

/* Between the two products of an MLP. */
struct gated_buffers {
    struct cut cut;
    struct device_buffer *own, *whole; /* the second is NULL if nothing is cut */
};

struct buffer_plan {
    struct device_buffer **buffer;
    int width; /* 0 if it is not needed */
};

/* Makes buffers that may be moved, and the room that moving them takes. */
bool mesh_make_buffers(const struct mesh *mesh, const struct buffer_plan *plans, int count, int rows,
                       ud_error *error);

/* In one row of them all. */
size_t buffer_plans_values(const struct buffer_plan *plans, int count);

static inline struct cut uncut(int width) {
    return (struct cut){.units = width, .size = 1, .ways = 1};
}

/* The same rows, with all their columns on each rank. */
static inline struct spread spread_whole(struct spread spread) {
    return (struct spread){spread.edges, spread.ranks, uncut(spread.columns.units * spread.columns.size)};
}

static inline struct share spread_rows(struct spread spread, int rank) {
    const int *edge = spread.edges + rank / spread.ranks;
    return (struct share){edge[0], edge[1] - edge[0]};
}

/* Every rank calls these. They return the buffer that holds the result. */
const struct device_buffer *mesh_move(const struct mesh *mesh, const struct move *move);

/* Gives each rank all the columns of its rows. */
static inline const struct device_buffer *mesh_gather(const struct mesh *mesh, const struct device_buffer *in,
                                                      struct spread from, struct device_buffer *out) {
    return mesh_move(mesh, &(struct move){.in = in, .from = from, .out = out, .to = spread_whole(from)});
}

/* As device_mlp, with both matrices cut. `gated` is how op->gated is spread. Rounding a row needs all of it,
 * so it is gathered into `whole` first; that is NULL if nothing is cut. */
void mesh_mlp(const struct mesh *mesh, int rows, const struct mlp_op *op, struct spread gated,
              struct device_buffer *whole);

/* On this rank alone: copies a run of rows to the start of another buffer. */
void mesh_take_rows(const struct mesh *mesh, const struct device_buffer *in, struct share rows,
                    struct device_buffer *out);
