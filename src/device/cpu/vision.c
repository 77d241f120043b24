/* The image encoders' operations that work row by row. */
#include "device/cpu/internal.h"

struct row_call {
    const struct cpu_kernels *kernels;
    const struct layer_norm_op *norm;
    const struct device_buffer *in, *out;
    enum gelu_kind kind;
    int heads, first;
};

static void normalize_row(void *context, int row, int thread) {
    (void)thread;
    const struct row_call *call = context;
    const struct layer_norm_op *op = call->norm;
    const int width = op->residual->width;
    float *residual = buffer_row(op->residual, row), *out = buffer_row(op->out, row);
    if (op->delta) call->kernels->add_scaled(residual, buffer_row(op->delta, row), 1, width);
    call->kernels->center(out, residual, width);
    call->kernels->rms_norm(out, out, op->weight->values, op->epsilon, width);
    call->kernels->add_scaled(out, op->bias->values, 1, width);
}

static void layer_norm(struct device *device, int rows, const struct layer_norm_op *op) {
    struct row_call call = {&cpu_of(device)->kernels, .norm = op};
    cpu_for_rows(cpu_of(device), rows, op->residual->width, normalize_row, &call);
}

static void activate_row(void *context, int row, int thread) {
    (void)thread;
    const struct row_call *call = context;
    call->kernels->gelu(call->kind, buffer_row(call->out, row), call->out->width);
}

static void gelu(struct device *device, int rows, enum gelu_kind kind, struct device_buffer *buffer) {
    struct row_call call = {&cpu_of(device)->kernels, .out = buffer, .kind = kind};
    cpu_for_rows(cpu_of(device), rows, buffer->width, activate_row, &call);
}

static void rotate_row(void *context, int row, int thread) {
    (void)thread;
    const struct row_call *call = context;
    const int size = call->in->width;
    for (int head = 0; head < 2 * call->heads; head++)
        cpu_rotate(call->kernels, buffer_row(call->out, row) + head * size, buffer_row(call->in, row), size,
                   false);
}

static void rotate_patches(struct device *device, int rows, int heads, const struct device_buffer *angles,
                           struct device_buffer *qkv) {
    struct row_call call = {&cpu_of(device)->kernels, .in = angles, .out = qkv, .heads = heads};
    cpu_for_rows(cpu_of(device), rows, qkv->width, rotate_row, &call);
}

static void place_row(void *context, int row, int thread) {
    (void)thread;
    const struct row_call *call = context;
    memcpy(buffer_row(call->out, call->first + row), buffer_row(call->in, row),
           call->in->width * sizeof(float));
}

static void place_rows(struct device *device, int rows, const struct device_buffer *in,
                       struct device_buffer *out, int first) {
    struct row_call call = {.in = in, .out = out, .first = first};
    cpu_for_rows(cpu_of(device), rows, in->width, place_row, &call);
}

/* An encoder fills its buffers from their starts, and attention reads a few lines from each of their rows. */
static void dedicate(struct device *device, bool rounds) {
    cpu_of(device)->scratch.huge_pages = true;
    cpu_of(device)->rounds_inputs = rounds;
}

const struct vision_ops cpu_vision_ops = {layer_norm,         gelu,    rotate_patches, place_rows,
                                          cpu_attend_patches, dedicate};
