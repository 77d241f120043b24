#include "kernels/trial.h"

#include "device/cpu/cpu.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"
#include "checkpoint/tensor_view.h"

void *must(const void *result, const ud_error *error) {
    if (result) return (void *)result;
    fprintf(stderr, "checker: %s\n", error->message);
    exit(2);
}

struct device *open_device(const char *level, struct thread_pool *pool) {
    ud_error error;
    return must(cpu_open(&(struct device_options){.cpu_level = level, .pool = pool}, &error), &error);
}

void *trial_alloc(struct trial *trial, size_t count, size_t item_size) {
    ud_error error;
    return must(arena_alloc(&trial->memory, count, item_size, "a trial", &error), &error);
}

void trial_describe(struct trial *trial, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(trial->description, sizeof trial->description, format, arguments);
    va_end(arguments);
}

void trial_report(struct trial *trial, float value, double expected, double bound) {
    buffer_append(&trial->outcomes, &(struct outcome){value, expected, bound}, sizeof(struct outcome));
}

int trial_chunk(const struct trial *trial, int left) {
    if (trial->feeding == IN_CHUNKS) return MIN(left, 1 + (int)(random_at(trial->seed, left) % 29));
    return trial->feeding == ONE_BY_ONE ? MIN(left, 1) : left;
}

int draw_between(struct trial *trial, int least, int most) {
    return least + (int)(random_at(trial->seed, trial->draws++) % (uint64_t)(most - least + 1));
}

enum dtype draw_kv_dtype(struct trial *trial) {
    return DRAW_FROM(trial, DTYPE_F32, DTYPE_F16, DTYPE_BF16, DTYPE_E4M3);
}

struct activation draw_activation(struct trial *trial, enum activation_kind kind) {
    struct activation activation = {.kind = kind};
    if (activation.kind == ACTIVATION_SWIGLU || activation.kind == ACTIVATION_GEGLU) return activation;
    activation.limit = (float)DRAW_FROM(trial, 0, 1, 1, 7, 25, 1000000000);
    activation.alpha = activation.kind == ACTIVATION_SITU ? (float)DRAW_FROM(trial, 1, 4, 1000000) : 1.702f;
    return activation;
}

float *draw_values(struct trial *trial, size_t count, float scale, bool short_values) {
    float *values = trial_alloc(trial, count, sizeof *values);
    const int steps = short_values ? 128 : 1 << 23;
    for (size_t i = 0; i < count; i++)
        values[i] = scale * (float)draw_between(trial, -steps, steps) / (float)steps;
    return values;
}

const struct tensor *make_tensor(struct trial *trial, float *values, int rows, int columns,
                                 enum dtype dtype) {
    const size_t count = (size_t)rows * columns;
    struct memory_tensor *tensor = trial_alloc(trial, 1, sizeof *tensor);
    void *stored = trial_alloc(trial, count, dtype_size(dtype));
    dtype_convert(stored, dtype, values, DTYPE_F32, count);
    dtype_convert(values, DTYPE_F32, stored, dtype, count);
    *tensor = tensor_in_memory("a tensor", dtype, rows, columns, stored);
    return &tensor->tensor;
}

void load_group(struct trial *trial, const struct matrix_source *source, struct device_matrix **matrix) {
    ud_error error;
    must(trial->device->ops->load_matrix(trial->device, source, matrix, &error) ? trial : NULL, &error);
}

struct device_vector *make_vector(struct trial *trial, float *values, int length) {
    ud_error error;
    const struct tensor *tensor = make_tensor(trial, values, 1, length, DTYPE_BF16);
    return must(trial->device->ops->load_vector(trial->device, tensor, &error), &error);
}

struct device_buffer *make_buffer(struct trial *trial, int rows, int width) {
    ud_error error;
    return must(trial->device->ops->new_buffer(trial->device, rows, width, false, &error), &error);
}

struct device_kv *make_kv(struct trial *trial, const struct kv_layout *layout, int pages) {
    ud_error error;
    return must(trial->device->ops->new_kv(trial->device, layout, pages, &error), &error);
}

void reserve_steps(struct trial *trial, int rows, struct head_shape shape) {
    ud_error error;
    must(trial->device->ops->reserve(trial->device, rows, shape, &error) ? trial : NULL, &error);
}

void write_group_list(struct trial *trial, struct device_groups *groups, const int *ends, int group_count,
                      int first, int count, enum group_list_kind kind) {
    int64_t *list = trial_alloc(trial, group_count, sizeof *list);
    for (int group = 0, before = 0; group < group_count; group++) {
        const int end = MIN(MAX(ends[group] - first, 0), count);
        list[group] = kind == GROUP_LIST_COUNTS ? end - before : end;
        before = end;
    }
    trial->device->ops->write_groups(trial->device, groups, list, kind);
}

void read_back(struct trial *trial, const struct device_buffer *buffer, int rows, float *values) {
    ud_error error;
    must(trial->device->ops->read_rows(trial->device, buffer, rows, values, &error) ? trial : NULL, &error);
}
