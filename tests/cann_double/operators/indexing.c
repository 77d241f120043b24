// Operators that move elements by index.
#include "nnopbase/rules.h"
#include "operators/formulas.h"

#define EMBEDDING(X)                                                                                         \
    X(TENSOR, weight, ARITHMETIC, VIEW)                                                                      \
    X(TENSOR, indices, INDICES, VIEW)                                                                        \
    X(TENSOR, out, ARITHMETIC, VIEW | OUT)
ARGUMENTS(embedding, EMBEDDING);

static void check_embedding(const struct embedding *a) {
    expect_rank(a->weight, 2, 2);
    expect_type(a->out, ONLY(a->weight->type));
    expect_shape(a->out, shape_appended(a->indices->shape, dim(a->weight, 1)));
}

static void run_embedding(const struct embedding *a) {
    int64_t width = dim(a->weight, 1);
    for (int64_t i = 0; i < a->indices->count; i++)
        tensor_copy(a->out, i * width, a->weight, index_at(a->indices, i, dim(a->weight, 0)) * width, width);
}

OPERATOR(Embedding, embedding, EMBEDDING, check_embedding, run_embedding)

#define MOVABLE (ARITHMETIC | UNSIGNED_WORDS)
#define SELECT(X)                                                                                            \
    X(TENSOR, self, MOVABLE, VIEW)                                                                           \
    X(INT64, dim)                                                                                            \
    X(TENSOR, index, INDICES, VIEW)                                                                          \
    X(TENSOR, out, MOVABLE, VIEW | OUT)
ARGUMENTS(selection, SELECT);

static int64_t elements_after(const struct tensor *tensor, int axis) {
    int64_t count = 1;
    while (++axis < rank(tensor)) count *= dim(tensor, axis);
    return count;
}

static void check_index_select(const struct selection *a) {
    expect_rank(a->index, 0, 1);
    expect_type(a->out, ONLY(a->self->type));
    expect_shape(a->out, shape_with(a->self->shape, expect_axis(a->self, a->dim), a->index->count));
}

static void run_index_select(const struct selection *a) {
    int axis = expect_axis(a->self, a->dim);
    int64_t width = elements_after(a->self, axis), choices = dim(a->self, axis), chosen = a->index->count;
    for (int64_t row = 0; row < a->out->count / width; row++) {
        int64_t from = row / chosen * choices + index_at(a->index, row % chosen, choices);
        tensor_copy(a->out, row * width, a->self, from * width, width);
    }
}

OPERATOR(IndexSelect, selection, SELECT, check_index_select, run_index_select)

static void expect_index_fits(const struct tensor *index, const struct tensor *self, int axis) {
    expect_rank(index, rank(self), rank(self));
    for (int i = 0; i < rank(self); i++)
        expect(i == axis || dim(index, i) <= dim(self, i),
               "index, %s, is larger than self, %s, along axis %d", shape_text(index->shape),
               shape_text(self->shape), i);
}

// The element of `self` that has the coordinates of element `at` of `index`, but for one axis.
static int64_t aimed_at(const struct tensor *self, const struct tensor *index, int64_t at, int axis,
                        int64_t coordinate) {
    int64_t result = 0, step = 1;
    for (int i = rank(self) - 1; i >= 0; i--) {
        result += step * (i == axis ? coordinate : at % dim(index, i));
        step *= dim(self, i);
        at /= dim(index, i);
    }
    return result;
}

static void check_gather(const struct selection *a) {
    expect_index_fits(a->index, a->self, expect_axis(a->self, a->dim));
    expect_type(a->out, ONLY(a->self->type));
    expect_shape(a->out, a->index->shape);
}

static void run_gather(const struct selection *a) {
    int axis = expect_axis(a->self, a->dim);
    int64_t choices = dim(a->self, axis);
    for (int64_t i = 0; i < a->out->count; i++) {
        int64_t index = tensor_integer(a->index, i);
        index = index < 0 && index >= -choices ? index + choices : index_at(a->index, i, choices);
        tensor_copy(a->out, i, a->self, aimed_at(a->self, a->index, i, axis, index), 1);
    }
}

OPERATOR(Gather, selection, SELECT, check_gather, run_gather, .absent_from = CHIP_950)

#define SCATTER_VALUE(X)                                                                                     \
    X(TENSOR, self, ARITHMETIC, VIEW | MAY_BE_OUT)                                                           \
    X(INT64, dim)                                                                                            \
    X(TENSOR, index, INDICES, VIEW)                                                                          \
    X(SCALAR, value, ARITHMETIC)                                                                             \
    X(INT64, reduce)                                                                                         \
    X(TENSOR, out, ARITHMETIC, VIEW | OUT)
ARGUMENTS(scatter_value, SCATTER_VALUE);

enum reduction { REPLACE, ADD, MULTIPLY };

static void check_scatter_value(const struct scatter_value *a) {
    expect_index_fits(a->index, a->self, expect_axis(a->self, a->dim));
    expect_range("reduce", a->reduce, REPLACE, MULTIPLY);
    expect_like(a->out, a->self);
}

static void run_scatter_value(const struct scatter_value *a) {
    int axis = expect_axis(a->self, a->dim);
    double value = number_rounded(a->out->type, a->value->value);
    tensor_copy(a->out, 0, a->self, 0, a->out->count);
    for (int64_t i = 0; i < a->index->count; i++) {
        int64_t at = aimed_at(a->out, a->index, i, axis, index_at(a->index, i, dim(a->out, axis)));
        double old = tensor_get(a->out, at);
        tensor_set(a->out, at, a->reduce == REPLACE ? value : a->reduce == ADD ? old + value : old * value);
    }
}

OPERATOR(ScatterValue, scatter_value, SCATTER_VALUE, check_scatter_value, run_scatter_value)

// Cores write their rows in no fixed order, so two rows for one place are a race.
static void expect_distinct(const int64_t *places, int64_t count, const char *name) {
    struct ranked *sorted = scratch(count, sizeof *sorted);
    for (int64_t i = 0; i < count; i++) sorted[i] = (struct ranked){(double)places[i], i};
    sort_ranked(sorted, count);
    for (int64_t i = 1; i < count; i++)
        expect_of_data(sorted[i].value != sorted[i - 1].value,
                       "entries %" PRId64 " and %" PRId64 " of %s are the same", sorted[i - 1].index,
                       sorted[i].index, name);
}

static void scatter_rows(const struct tensor *to, const int64_t *places, int64_t count,
                         const struct tensor *from) {
    for (int64_t i = 0; i < count; i++) {
        int64_t width = from->count / count;
        tensor_copy(to, places[i] * width, from, i * width, width);
    }
}

#define SCATTERABLE (FLOATS | ONLY(I64) | ONLY(BOOL) | ONLY(I8) | FP8)
#define SCATTER_ND(X)                                                                                        \
    X(TENSOR, varRef, SCATTERABLE, VIEW | IN_OUT)                                                            \
    X(TENSOR, indices, INDICES, VIEW)                                                                        \
    X(TENSOR, updates, SCATTERABLE, VIEW)
ARGUMENTS(scatter_nd, SCATTER_ND);

static void check_scatter_nd(const struct scatter_nd *a) {
    expect_rank(a->indices, 2, MAX_RANK);
    int64_t depth = dim(a->indices, -1);
    expect_range("the last dimension of indices", depth, 1,
                 rank(a->varRef) < MAX_RANK ? rank(a->varRef) : MAX_RANK - 1);
    struct shape shape = shape_without(a->indices->shape, -1);
    for (int axis = (int)depth; axis < rank(a->varRef); axis++)
        shape = shape_appended(shape, dim(a->varRef, axis));
    expect_type(a->updates, ONLY(a->varRef->type));
    expect_shape(a->updates, shape);
}

static void run_scatter_nd(const struct scatter_nd *a) {
    int64_t depth = dim(a->indices, -1), count = a->indices->count / depth;
    int64_t *places = scratch(count, sizeof *places);
    for (int64_t i = 0; i < count; i++)
        for (int axis = 0; axis < depth; axis++)
            places[i] = places[i] * dim(a->varRef, axis) +
                        index_at(a->indices, i * depth + axis, dim(a->varRef, axis));
    scatter_rows(a->varRef, places, count, a->updates);
}

OPERATOR(ScatterNdUpdate, scatter_nd, SCATTER_ND, check_scatter_nd, run_scatter_nd, .needs_workspace = true)

#define CACHED (FLOATS | ONLY(I8) | FP8)
#define SCATTER_CACHE(X)                                                                                     \
    X(TENSOR, key, CACHED)                                                                                   \
    X(TENSOR, keyCacheRef, CACHED, IN_OUT)                                                                   \
    X(TENSOR, slotMapping, INDICES)                                                                          \
    X(TENSOR, value, CACHED)                                                                                 \
    X(TENSOR, valueCacheRef, CACHED, IN_OUT)                                                                 \
    X(TENSOR, compressLens, 0, ABSENT)                                                                       \
    X(TENSOR, compressSeqOffset, 0, ABSENT)                                                                  \
    X(TENSOR, seqLens, 0, ABSENT)                                                                            \
    X(TEXT, cacheMode, 0, OPTIONAL)                                                                          \
    X(TEXT, scatterMode, 0, OPTIONAL)                                                                        \
    X(ARRAY, strides, 0, OPTIONAL)                                                                           \
    X(ARRAY, offsets, 0, OPTIONAL)
ARGUMENTS(scatter_cache, SCATTER_CACHE);

static void check_scatter_cache(const struct scatter_cache *a) {
    expect_text("cacheMode", a->cacheMode, "Norm");
    expect_text("scatterMode", a->scatterMode, "None");
    if (a->strides) expect_range("the length of strides", a->strides->count, 2, 2);
    if (a->offsets) expect_range("the length of offsets", a->offsets->count, 2, 2);
    if (!on_950()) expect_type(a->key, HALVES | ONLY(I8));
    expect_type(a->value, ONLY(a->key->type));
    expect_type(a->keyCacheRef, ONLY(a->key->type));
    expect_type(a->valueCacheRef, ONLY(a->key->type));
    expect_rank(a->key, 3, 3);
    expect_rank(a->value, 3, 3);
    expect_rank(a->keyCacheRef, 4, 4);
    int64_t blocks = dim(a->keyCacheRef, 0), block_size = dim(a->keyCacheRef, 1), heads = dim(a->key, 1);
    expect_shape(a->value, shape_with(a->key->shape, 2, dim(a->value, 2)));
    expect_shape(a->keyCacheRef, SHAPE(blocks, block_size, heads, dim(a->key, 2)));
    expect_shape(a->valueCacheRef, SHAPE(blocks, block_size, heads, dim(a->value, 2)));
    expect_shape(a->slotMapping, SHAPE(dim(a->key, 0)));
}

static void run_scatter_cache(const struct scatter_cache *a) {
    int64_t count = a->slotMapping->count;
    int64_t *slots = scratch(count, sizeof *slots);
    for (int64_t i = 0; i < count; i++)
        slots[i] = index_at(a->slotMapping, i, dim(a->keyCacheRef, 0) * dim(a->keyCacheRef, 1));
    expect_distinct(slots, count, "slotMapping");
    scatter_rows(a->keyCacheRef, slots, count, a->key);
    scatter_rows(a->valueCacheRef, slots, count, a->value);
}

OPERATOR(ScatterPaKvCache, scatter_cache, SCATTER_CACHE, check_scatter_cache, run_scatter_cache, RECENT,
         .tiled = true, .needs_workspace = true)
