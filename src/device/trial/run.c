#include "device/trial/run.h"

#include "base/random.h"

bool run_check(struct run *run, bool succeeded) {
    run->failed |= !succeeded;
    return !run->failed;
}

void *run_alloc(struct run *run, size_t count, size_t item_size) {
    void *memory = run->failed ? NULL : arena_alloc(&run->arena, count, item_size, "a trial", &run->error);
    run_check(run, memory);
    return memory;
}

uint64_t run_draw(struct run *run) {
    return random_at(0, run->draws++);
}

/* Each random byte picks a level, so that one draw gives eight values. */
void run_fill(struct run *run, float *values, size_t count, float centre, float reach) {
    const double start = clock_seconds();
    float levels[256];
    for (int i = 0; i < 256; i++)
        levels[i] = bf16_to_f32(f32_to_bf16(centre + reach * (float)(i ? i - 128 : 0) / 128));
    uint64_t bits = 0;
    for (size_t i = 0; i < count; i++, bits >>= 8) {
        if (i % 8 == 0) bits = run_draw(run);
        values[i] = levels[bits & 255];
    }
    run->started += clock_seconds() - start;
}

struct device_vector *run_load_vector(struct run *run, const struct tensor *tensor) {
    struct device_vector *vector =
        run->failed ? NULL : run->ops->load_vector(run->device, tensor, &run->error);
    run_check(run, vector);
    return vector;
}

struct device_vector *run_vector(struct run *run, int length, float centre, float reach) {
    return run_load_vector(run, run_row_tensor(run, length, centre, reach));
}

struct rows run_rows(struct run *run, int count, int width, bool precise) {
    struct rows rows = {.width = width, .values = run_alloc(run, count, width * sizeof(float))};
    if (!run->failed)
        run_check(run, (rows.buffer = run->ops->new_buffer(run->device, count, width, precise, &run->error)));
    return rows;
}

struct run_batch *run_batch_new(struct run *run, int max_rows) {
    struct run_batch *batch = run_alloc(run, 1, sizeof *batch);
    if (!batch) return NULL;
    batch->batch.sequences = batch->sequences;
    batch->batch.tokens = batch->tokens = run_alloc(run, max_rows, sizeof(int32_t));
    batch->batch.indices = batch->indices = run_alloc(run, max_rows, sizeof(int32_t));
    batch->batch.slots = batch->slots = run_alloc(run, max_rows, sizeof(int32_t));
    return batch;
}

bool run_reserve(struct run *run, int max_rows, struct head_shape shape) {
    if (!run->failed) run_check(run, run->ops->reserve(run->device, max_rows, shape, &run->error));
    run->started = clock_seconds();
    return !run->failed;
}

void run_batch_clear(struct run_batch *batch) {
    batch->batch.row_count = batch->batch.sequence_count = 0;
}

void run_batch_add(struct run *run, struct run_batch *batch, const int32_t *pages, int start, int count) {
    const int page_size = run->bench->page_size;
    batch->sequences[batch->batch.sequence_count++] =
        (struct batch_sequence){.first_row = batch->batch.row_count, .row_count = count, .pages = pages};
    for (int index = start; index < start + count; index++) {
        const int row = batch->batch.row_count++;
        batch->indices[row] = index;
        batch->slots[row] = slot_in_pages(pages, page_size, index);
    }
}

void run_begin_step(struct run *run, const struct run_batch *batch) {
    if (run->ops->begin_step) run->ops->begin_step(run->device, &batch->batch);
}

void run_send(struct run *run, const struct rows *rows, int count) {
    run->ops->write_rows(run->device, rows->buffer, count, rows->values);
}

void run_write(struct run *run, const struct rows *rows, int count) {
    run_fill(run, rows->values, (size_t)count * rows->width, 0, 1);
    run_send(run, rows, count);
}

bool run_read(struct run *run, const struct rows *rows, int count) {
    return !run->failed &&
           run_check(run, run->ops->read_rows(run->device, rows->buffer, count, rows->values, &run->error));
}

void run_record_row(struct run *run, const float *values, int width, bool exact) {
    buffer_append(&run->values, values, width * sizeof *values);
    buffer_append(&run->rows, &(struct recorded_row){width, exact}, sizeof(struct recorded_row));
}

void run_record(struct run *run, const struct rows *rows, int count, bool exact) {
    if (!run_read(run, rows, count)) return;
    for (int row = 0; row < count; row++)
        run_record_row(run, rows->values + (size_t)row * rows->width, rows->width, exact);
}

void run_close_detour(struct run *run) {
    if (run->ops->report_work) run->ops->report_work(run->device, &run->work);
    run->detour_closed = true;
}
