/* Vectors, buffers, and the operations that work row by row. */
#include <stdlib.h>

#include "checkpoint/tensor_read.h"
#include "device/ascend/operations.h"

static struct view store_as(struct npu *npu, const struct tensor *tensor, enum dtype dtype, float *room) {
    const struct view view = npu_allocate(npu, type_of_dtype(dtype), SHAPE((int64_t)tensor->columns));
    if (!npu_failed(npu) &&
        tensor_read_finite(tensor, 0, 1, dtype, room, room + tensor->columns, &npu->notes.failure))
        npu_store(npu, view, room);
    return view;
}

struct device_vector *npu_load_vector(struct device *device, const struct tensor *tensor, ud_error *error) {
    struct npu *npu = npu_of(device);
    float *room = allocate_zeroed(tensor->columns, 2 * sizeof *room, tensor->name, error);
    if (!room) return NULL;
    struct device_vector *vector = npu_allocate_host(npu, 1, sizeof *vector);
    if (vector) {
        vector->wide = store_as(npu, tensor, DTYPE_F32, room);
        vector->narrow = store_as(npu, tensor, npu->dtype, room);
    }
    free(room);
    return npu_made(npu, vector, error);
}

struct device_buffer *npu_new_buffer(struct device *device, int rows, int width, bool precise,
                                     ud_error *error) {
    struct npu *npu = npu_of(device);
    struct device_buffer *buffer = npu_allocate_host(npu, 1, sizeof *buffer);
    if (buffer) buffer->rows = npu_allocate(npu, precise ? ACL_FLOAT : npu->type, SHAPE(rows, width));
    return npu_made(npu, buffer, error);
}

static enum dtype dtype_of(const struct npu *npu, struct view view) {
    return view.type == ACL_FLOAT ? DTYPE_F32 : npu->dtype;
}

void npu_write_rows(struct device *device, struct device_buffer *buffer, int rows, const float *values) {
    struct npu *npu = npu_of(device);
    const struct view to = buffer_rows(buffer, rows);
    void *staged = npu_stage(npu, to);
    if (staged) dtype_convert(staged, dtype_of(npu, to), values, DTYPE_F32, shape_count(to.shape));
    npu_send(npu, to, staged);
    if (npu->rotation.angles == buffer) npu->rotation.angles = NULL;
}

bool npu_read_rows(struct device *device, const struct device_buffer *buffer, int rows, float *values,
                   ud_error *error) {
    struct npu *npu = npu_of(device);
    const struct view from = buffer_rows(buffer, rows);
    const void *staged = npu_download(npu, from);
    if (staged && rows > 0)
        dtype_convert(values, DTYPE_F32, staged, dtype_of(npu, from), shape_count(from.shape));
    return npu_take_failure(npu, error);
}

void npu_gather_rows(struct device *device, const struct device_buffer *in, const int32_t *chosen, int rows,
                     struct device_buffer *out) {
    struct npu *npu = npu_begin_operation(device);
    if (rows == 0) return;
    const struct view indices = npu_temporary(npu, ACL_INT32, SHAPE(rows));
    npu_upload(npu, indices, chosen);
    npu_select_rows(npu, in->rows, indices, buffer_rows(out, rows));
}

void npu_place_rows(struct device *device, int rows, const struct device_buffer *in,
                    struct device_buffer *out, int first) {
    struct npu *npu = npu_begin_operation(device);
    if (rows > 0) npu_copy(npu, view_narrow(out->rows, 0, first, rows), buffer_rows(in, rows));
}

void npu_copy_columns(struct device *device, int rows, int width, struct column_range from,
                      struct column_range to) {
    struct npu *npu = npu_begin_operation(device);
    if (rows == 0) return;
    npu_copy(npu, view_narrow(buffer_rows(to.buffer, rows), 1, to.first, width),
             view_narrow(buffer_rows(from.buffer, rows), 1, from.first, width));
}

void npu_add_norm(struct device *device, int rows, const struct add_norm_op *op) {
    struct npu *npu = npu_begin_operation(device);
    if (rows == 0) return;
    const struct view residual = buffer_rows(op->residual, rows), out = buffer_rows(op->out, rows);
    const struct view weight = op->weight->narrow;
    if (op->delta && npu_prefers(npu, OPERATOR_InplaceAddRmsNorm, "adding and normalizing are apart")) {
        const struct view delta = npu_times(npu, buffer_rows(op->delta, rows), op->delta_scale);
        const struct view inverse_rms = npu_temporary(npu, ACL_FLOAT, SHAPE(rows, 1));
        if (delta.memory != out.memory) npu_copy(npu, out, delta);
        LAUNCH(npu, InplaceAddRmsNorm, T(out), T(residual), T(weight), op->epsilon, T(inverse_rms));
    } else {
        if (op->delta)
            npu_copy(npu, residual, npu_add(npu, residual, buffer_rows(op->delta, rows), op->delta_scale));
        npu_rms_norm(npu, residual, weight, op->epsilon, out);
    }
    if (op->bias || op->gain != 1)
        npu_copy(npu, out, npu_times(npu, op->bias ? npu_add(npu, out, op->bias->narrow, 1) : out, op->gain));
}

void npu_layer_norm(struct device *device, int rows, const struct layer_norm_op *op) {
    struct npu *npu = npu_begin_operation(device);
    if (rows == 0) return;
    const struct view x = buffer_rows(op->residual, rows), out = buffer_rows(op->out, rows);
    if (op->delta) LAUNCH(npu, Add, T(x), T(buffer_rows(op->delta, rows)), REAL(1), T(x));
    if (npu_prefers(npu, OPERATOR_LayerNorm, "the layer norm is composed")) {
        LAUNCH(npu, LayerNorm, T(x), INTS(view_width(x)), T(op->weight->wide), T(op->bias->wide), op->epsilon,
               T(out), NULL, NULL);
        return;
    }
    const struct view wide = npu_as(npu, ACL_FLOAT, x), normed = npu_temporary(npu, ACL_FLOAT, x.shape);
    const struct view centred = npu_add(npu, wide, npu_sum(npu, wide, 1), -1 / (double)view_width(x));
    npu_rms_norm(npu, centred, op->weight->wide, op->epsilon, normed);
    npu_copy(npu, out, npu_add(npu, normed, op->bias->wide, 1));
}
