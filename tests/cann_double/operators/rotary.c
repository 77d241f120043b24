#include "nnopbase/rules.h"

#define ROTARY(X)                                                                                            \
    X(TENSOR, x, FLOATS, VIEW)                                                                               \
    X(TENSOR, cos, FLOATS, VIEW)                                                                             \
    X(TENSOR, sin, FLOATS, VIEW)                                                                             \
    X(INT64, mode)                                                                                           \
    X(TENSOR, out, FLOATS, EMPTY | OUT)
ARGUMENTS(rotary, ROTARY);

enum mode { HALF, INTERLEAVED };

// Whether A2 and A3 can take x with batches, positions and heads along these axes.
static bool fits_layout(const struct rotary *a, int batch, int position, int head) {
    enum { LIMIT = 1000 };
    const struct tensor *x = a->x, *table = a->cos;
    if (dim(table, position) != dim(x, position)) return false;
    if (a->mode == INTERLEAVED)
        return dim(table, batch) == 1 && dim(table, head) == 1 && dim(x, batch) * dim(x, head) < LIMIT;
    bool shared_by_heads = dim(table, head) == 1 || shapes_equal(table->shape, x->shape);
    return shared_by_heads && dim(x, batch) < LIMIT && dim(x, head) < LIMIT;
}

static void check_rotary(const struct rotary *a) {
    expect_range("mode", a->mode, HALF, INTERLEAVED);
    expect_rank(a->x, 4, 4);
    expect_rank(a->cos, 4, 4);
    expect_type(a->cos, ONLY(a->x->type));
    expect_like(a->sin, a->cos);
    expect_like(a->out, a->x);
    if (!a->x->count) return;
    expect_range("the head size", dim(a->x, 3), 2, on_950() ? 1024 : 894);
    expect_multiple("the head size", dim(a->x, 3), 2);
    expect_range("the last dimension of cos", dim(a->cos, 3), dim(a->x, 3), dim(a->x, 3));
    expect_broadcasts_to(a->cos, a->x->shape);
    expect(on_950() || fits_layout(a, 0, 1, 2) || fits_layout(a, 0, 2, 1) || fits_layout(a, 1, 0, 2),
           "x, %s, and cos, %s, fit none of BSND, BNSD and SBND with fewer than 1000 batches and heads",
           shape_text(a->x->shape), shape_text(a->cos->shape));
}

static void run_rotary(const struct rotary *a) {
    struct tensor cos_view = tensor_broadcast(a->cos, a->x->shape),
                  sin_view = tensor_broadcast(a->sin, a->x->shape);
    const float *x = tensor_read(a->x), *cosines = tensor_read(&cos_view), *sines = tensor_read(&sin_view);
    int64_t apart = a->mode == HALF ? dim(a->x, 3) / 2 : 1;
    for (int64_t i = 0; i < a->x->count; i++) {
        float partner = i / apart % 2 ? x[i - apart] : -x[i + apart];
        tensor_set(a->out, i, x[i] * cosines[i] + partner * sines[i]);
    }
}

OPERATOR(RotaryPositionEmbedding, rotary, ROTARY, check_rotary, run_rotary, RECENT, .tiled = true)
