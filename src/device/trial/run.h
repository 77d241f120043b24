/* One side of a trial. A script makes what it needs, reserves, runs operations and records their outputs. The
 * same script runs on both devices, and draws the same inputs there.
 *
 * The first failure sticks, and makes later calls do nothing or give NULL. So a script checks once, at
 * run_reserve, before it uses anything that it made. */
#pragma once

#include "base/arena.h"
#include "base/buffer.h"
#include "device/trial.h"

enum { SEVERAL_ROWS = 5, MAX_RUN_SEQUENCES = 4, SMALL_TABLE = 64 };

/* Of norms: so large that leaving it out shows. */
#define LOUD_EPSILON 0.0625f

struct recorded_row {
    int width;
    bool exact; /* no difference is rounding */
};

struct run {
    const struct trial_bench *bench;
    const struct op_case *op;
    struct device *device;
    const struct device_ops *ops;
    struct arena arena;
    uint64_t draws;

    bool failed, absent, replayed;
    ud_error error;
    struct buffer values, rows; /* floats, and a struct recorded_row for each run of them */
    double started;             /* moved on by the time that goes into drawing inputs */
    bool detour_closed;
    struct work_report work;
    double matrix_share; /* of the case's rows, those that were loaded */
};

/* A buffer, and room for its rows on the host. */
struct rows {
    struct device_buffer *buffer;
    int width;
    float *values;
};

struct run_batch {
    struct batch batch;
    struct batch_sequence sequences[MAX_RUN_SEQUENCES];
    int32_t *tokens, *indices, *slots;
};

/* A tensor in the run's memory. */
struct run_tensor {
    struct tensor tensor;
    struct quantization quantization;
    void *data;
};

void *run_alloc(struct run *run, size_t count, size_t item_size);

/* Notes a failure if a device's call, which took run->error, gave false or NULL. */
bool run_check(struct run *run, bool succeeded);

uint64_t run_draw(struct run *run);

/* Evenly spread within `reach` of `centre`, and exact in both 16-bit types. */
void run_fill(struct run *run, float *values, size_t count, float centre, float reach);

/* One row, filled as by run_fill. */
const struct tensor *run_row_tensor(struct run *run, int length, float centre, float reach);
struct device_vector *run_load_vector(struct run *run, const struct tensor *tensor);
struct device_vector *run_vector(struct run *run, int length, float centre, float reach);

/* A row of inputs within +-1 gives sums of about `gain`. */
struct device_matrix *run_matrix(struct run *run, const struct matrix_case *matrix, float gain);

/* Of SMALL_TABLE rows and columns, to show which tokens a step took. */
struct device_matrix *run_small_table(struct run *run);

struct rows run_rows(struct run *run, int count, int width, bool precise);
struct run_batch *run_batch_new(struct run *run, int max_rows);
bool run_reserve(struct run *run, int max_rows, struct head_shape shape);

void run_batch_clear(struct run_batch *batch);

/* Adds a sequence's rows from index `start`. */
void run_batch_add(struct run *run, struct run_batch *batch, const int32_t *pages, int start, int count);
void run_begin_step(struct run *run, const struct run_batch *batch);

/* Writes rows->values; or new values within +-1. */
void run_send(struct run *run, const struct rows *rows, int count);
void run_write(struct run *run, const struct rows *rows, int count);

/* Into rows->values. */
bool run_read(struct run *run, const struct rows *rows, int count);
void run_record_row(struct run *run, const float *values, int width, bool exact);

/* Reads and records. */
void run_record(struct run *run, const struct rows *rows, int count, bool exact);

/* What follows only serves to observe a result, so its detours are not the case's. */
void run_close_detour(struct run *run);

/* Whether a device may round a product's inputs to MXFP8: hardware for MX weights takes nothing else. */
bool may_take_mxfp8(const struct matrix_case *matrix);

typedef void trial_script(struct run *run);

/* As trial_run, with any script and the tolerance of the case's kind. */
bool run_trial(trial_script *script, const struct trial_bench *bench, const struct op_case *op,
               struct trial_result *result, ud_error *error);

trial_script try_embed, try_linear, try_fused_mlp;                       /* matrices.c */
trial_script try_gather_rows, try_copy_columns, try_add_norm, try_picks; /* rows.c */
trial_script try_attention, try_split, try_copy_kv, try_replay;          /* attention.c */
trial_script try_route, try_permute;                                     /* experts.c */
trial_script try_vision;                                                 /* vision.c */

/* A case of attend_patches, on a square of patches. */
void try_patches_on_grid(struct run *run, int side);
