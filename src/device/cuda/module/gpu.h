/* A card's state, its memory, and how work is queued on it. */
#pragma once

#include <cublasLt.h>

#include "base/arena.h"
#include "device/cuda/kernels/kernels.h"
#include "device/work_notes.h"

enum { STAGING_BYTES = 32 << 20 };

/* Card memory that is replaced when it proves too small. */
struct region {
    char *memory;
    size_t size;
};

struct gpu {
    struct device base;
    struct device_ops ops;
    int card;
    struct launcher launcher;
    cublasLtHandle_t blas;
    void *blas_workspace;
    struct thread_pool *pool;
    const struct logger *logger;
    enum dtype dtype; /* of activations and float weights */

    struct work_notes notes;

    struct arena handles;
    struct owned *owned;
    struct buffer packing; /* on the host: weights while loading, and then a step's inputs */
    struct region scratch; /* of one operation */

    /* Pinned memory for transfers. One half is filled while the copies from the other run. */
    char *staging;
    cudaEvent_t half_copied[2];
    int half;
    size_t staged_bytes;

    int page_size; /* 0 without a cache */
    struct region inputs;
    struct step_view step; /* in `inputs` */

    struct graph *graphs; /* by rows; or NULL */
    int max_graph_rows, graph_count;
    struct graph *capturing;
    bool captures_failed;
};

struct device_buffer {
    struct card_rows rows;
};

struct device_vector {
    float *values;
};

struct device_groups {
    struct card_groups card;
    int rows; /* at most */
    int tile_capacity;
};

static inline struct gpu *gpu_of(struct device *device) {
    return (struct gpu *)device;
}

static inline bool gpu_failed(const struct gpu *gpu) {
    return work_failed(&gpu->notes);
}

static inline bool gpu_take_failure(struct gpu *gpu, ud_error *error) {
    return work_take_failure(&gpu->notes, error);
}

/* No buffer gives rows with no data. */
static inline struct card_rows rows_of(const struct device_buffer *buffer) {
    return buffer ? buffer->rows : (struct card_rows){0};
}

static inline const float *values_of(const struct device_vector *vector) {
    return vector ? vector->values : NULL;
}

static inline void *rows_at(struct card_rows rows, size_t row, size_t column) {
    return (char *)rows.data + (row * rows.stride + column) * dtype_size(rows.dtype);
}

static inline struct head_rows heads_in(const struct device_buffer *buffer, int first, int head_stride) {
    return (struct head_rows){rows_at(buffer->rows, 0, first), buffer->rows.dtype, buffer->rows.stride,
                              head_stride, false};
}

/* ---- failure.c ---- */

/* Whether there is no failure. Makes the card this thread's. */
bool gpu_ready(struct gpu *gpu);
bool gpu_check(struct gpu *gpu, const char *call, cudaError_t code);
#define CALL(gpu, name, ...) (gpu_ready(gpu) && gpu_check(gpu, #name, name(__VA_ARGS__)))
#define LAUNCH(gpu, name, ...)                                                                               \
    (void)(gpu_ready(gpu) && gpu_check(gpu, #name, launch_##name(&(gpu)->launcher, __VA_ARGS__)))

/* `thing`, or NULL and the failure. */
void *gpu_made(struct gpu *gpu, void *thing, ud_error *error);

/* ---- memory.c ---- */

/* These are zeroed, and last until the device is cleared. After a failure they give NULL. */
void *gpu_allocate(struct gpu *gpu, size_t bytes);
void *gpu_allocate_handle(struct gpu *gpu, size_t bytes); /* on the host */
void *gpu_allocate_pinned(struct gpu *gpu, size_t bytes);
cudaEvent_t gpu_new_event(struct gpu *gpu);
void gpu_release_all(struct gpu *gpu);

/* Growing awaits, loses the contents, and discards the graphs, which hold the old address. */
void *gpu_room_in(struct gpu *gpu, struct region *region, size_t bytes);

/* Room for up to STAGING_BYTES, whose copies must be queued before more is asked for; NULL after a failure.
 */
void *gpu_stage(struct gpu *gpu, size_t bytes);
void gpu_send(struct gpu *gpu, void *to, const void *staged, size_t bytes);
void gpu_upload(struct gpu *gpu, void *to, const void *from, size_t bytes);
/* Awaits. The result is staged; NULL after a failure. */
const void *gpu_fetch(struct gpu *gpu, const void *from, size_t bytes);
/* Even after a failure, so that nothing still uses the host's memory. */
void gpu_await(struct gpu *gpu);

/* ---- graphs.c ---- */

void graphs_reserve(struct gpu *gpu, int max_rows);
void graphs_discard(struct gpu *gpu);

/* ---- attention.c ---- */

/* Readies a call for its launch. Returns scratch memory of `spare_bytes` that the call leaves alone. */
void *gpu_plan_attention(struct gpu *gpu, struct attention_call *call, size_t spare_bytes);

/* ---- blas.c ---- */

bool blas_open(struct gpu *gpu);
void blas_close(struct gpu *gpu);

/* out = in times the transpose of `weights`. With `integers` the two hold int8, and `out` int32. */
void blas_multiply(struct gpu *gpu, int rows, struct card_rows in, struct card_rows weights,
                   struct card_rows out, bool integers);
