/* Buffers and vectors, their transfers, and the operations that work row by row. */
#include "checkpoint/tensor_read.h"
#include "device/cuda/module/operations.h"

static struct device_vector *load_vector(struct device *device, const struct tensor *tensor,
                                         ud_error *error) {
    struct gpu *gpu = gpu_of(device);
    const size_t count = tensor->rows * tensor->columns;
    struct device_vector *vector = gpu_allocate_handle(gpu, sizeof *vector);
    if (vector) vector->values = gpu_allocate(gpu, ROUND_UP(count, ROW_MULTIPLE) * sizeof(float));
    float *staged = gpu_stage(gpu, count * sizeof(float));
    if (vector && staged && tensor_read_floats(tensor, staged, &gpu->notes.failure))
        gpu_send(gpu, vector->values, staged, count * sizeof(float));
    return gpu_made(gpu, vector, error);
}

static size_t row_bytes(struct card_rows rows) {
    return rows.stride * dtype_size(rows.dtype);
}

static struct device_buffer *new_buffer(struct device *device, int rows, int width, bool precise,
                                        ud_error *error) {
    struct gpu *gpu = gpu_of(device);
    struct device_buffer *buffer = gpu_allocate_handle(gpu, sizeof *buffer);
    if (buffer) {
        buffer->rows = (struct card_rows){NULL, width, ROUND_UP(MAX(width, 1), ROW_MULTIPLE),
                                          precise ? DTYPE_F32 : gpu->dtype};
        buffer->rows.data = gpu_allocate(gpu, MAX(rows, 1) * row_bytes(buffer->rows));
    }
    return gpu_made(gpu, buffer, error);
}

static int rows_at_once(struct card_rows rows, int left) {
    return MIN(MAX((int)(STAGING_BYTES / row_bytes(rows)), 1), left);
}

static void write_rows(struct device *device, struct device_buffer *buffer, int rows, const float *values) {
    struct gpu *gpu = gpu_of(device);
    struct card_rows staged = buffer->rows;
    for (int first = 0, count; first < rows; first += count) {
        count = rows_at_once(staged, rows - first);
        if (!(staged.data = gpu_stage(gpu, count * row_bytes(staged)))) return;
        for (int row = 0; row < count; row++, values += staged.width) {
            dtype_convert(rows_at(staged, row, 0), staged.dtype, values, DTYPE_F32, staged.width);
            memset(rows_at(staged, row, staged.width), 0,
                   (staged.stride - staged.width) * dtype_size(staged.dtype));
        }
        gpu_send(gpu, rows_at(buffer->rows, first, 0), staged.data, count * row_bytes(staged));
    }
}

static bool read_rows(struct device *device, const struct device_buffer *buffer, int rows, float *values,
                      ud_error *error) {
    struct gpu *gpu = gpu_of(device);
    struct card_rows staged = buffer->rows;
    if (rows == 0) gpu_await(gpu);
    for (int first = 0, count; first < rows; first += count) {
        count = rows_at_once(staged, rows - first);
        if (!(staged.data =
                  (void *)gpu_fetch(gpu, rows_at(buffer->rows, first, 0), count * row_bytes(staged))))
            break;
        for (int row = 0; row < count; row++, values += staged.width)
            dtype_convert(values, DTYPE_F32, rows_at(staged, row, 0), staged.dtype, staged.width);
    }
    return gpu_take_failure(gpu, error);
}

static void gather_rows(struct device *device, const struct device_buffer *in, const int32_t *chosen,
                        int rows, struct device_buffer *out) {
    LAUNCH(gpu_of(device), gather_rows, in->rows, chosen, rows, out->rows);
}

static struct card_rows columns_of(struct column_range range, int width) {
    struct card_rows rows = range.buffer->rows;
    rows.data = rows_at(rows, 0, range.first);
    rows.width = width;
    return rows;
}

static void copy_columns(struct device *device, int rows, int width, struct column_range from,
                         struct column_range to) {
    LAUNCH(gpu_of(device), copy_columns, rows, columns_of(from, width), columns_of(to, width));
}

static void add_norm(struct device *device, int rows, const struct add_norm_op *op) {
    const struct norm_call call = {op->residual->rows,  rows_of(op->delta), op->out->rows, op->weight->values,
                                   values_of(op->bias), op->delta_scale,    op->epsilon,   op->gain};
    LAUNCH(gpu_of(device), add_norm, rows, &call);
}

void gpu_add_rows(struct device_ops *ops) {
    ops->load_vector = load_vector;
    ops->new_buffer = new_buffer;
    ops->write_rows = write_rows;
    ops->read_rows = read_rows;
    ops->gather_rows = gather_rows;
    ops->copy_columns = copy_columns;
    ops->add_norm = add_norm;
}
