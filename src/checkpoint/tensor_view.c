#include "checkpoint/tensor_view.h"

#include <stdlib.h>

struct tensor_slice slice_rows(const struct tensor *source, size_t first_row, size_t row_count,
                               bool transposed) {
    if (!source) return (struct tensor_slice){0};
    return (struct tensor_slice){.source = source,
                                 .first_row = first_row,
                                 .row_count = row_count,
                                 .transposed = transposed,
                                 .step = 1,
                                 .count = transposed ? source->columns : row_count};
}

struct tensor_slice slice_whole(const struct tensor *source) {
    return slice_rows(source, 0, source ? source->rows : 0, false);
}

struct tensor_slice slice_half(struct tensor_slice slice, int half, bool interleaved) {
    slice.count /= 2;
    slice.first += half * slice.step * (interleaved ? 1 : slice.count);
    slice.step *= interleaved ? 2 : 1;
    return slice;
}

struct tensor_slice slice_cut(struct tensor_slice slice, size_t first, size_t count) {
    slice.first += first * slice.step;
    slice.count = count;
    return slice;
}

struct tensor_slice slice_cut_vector(struct tensor_slice slice, size_t first, size_t count) {
    if (!slice.source || count == slice.count * slice_columns(&slice)) return slice;
    if (!slice.transposed) slice = slice_rows(slice.source, slice.first_row + slice.first, 1, true);
    slice.flat = true;
    return slice_cut(slice, first, count);
}

size_t slice_columns(const struct tensor_slice *slice) {
    return slice->transposed ? slice->row_count : slice->source->columns;
}

const struct quant_format *slice_format(const struct tensor_slice *slice) {
    if (!slice->source || !slice->source->quantization || slice->transposed || slice->expanded) return NULL;
    return &slice->source->quantization->format;
}

typedef bool row_reader(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                        ud_error *error);

static bool read_kept_rows(const struct tensor *tensor, row_reader *read, size_t row_bytes, size_t first_row,
                           size_t row_count, char *out, ud_error *error) {
    const struct tensor_slice *slice = &((const struct tensor_view *)tensor)->slice;
    const size_t run = slice->step == 1 ? row_count : 1;
    if (!tensor_check_rows(tensor, first_row, row_count, error)) return false;
    for (size_t done = 0; done < row_count; done += run) {
        size_t row = slice->first_row + slice->first + (first_row + done) * slice->step;
        if (!read(slice->source, row, run, out + done * row_bytes, error)) return false;
    }
    return true;
}

static bool read_plain(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                       ud_error *error) {
    const struct tensor *source = ((const struct tensor_view *)tensor)->slice.source;
    return read_kept_rows(tensor, source->read, tensor->columns * dtype_size(tensor->dtype), first_row,
                          row_count, out, error);
}

static bool read_codes(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                       ud_error *error) {
    const struct quantization *source = ((const struct tensor_view *)tensor)->slice.source->quantization;
    return read_kept_rows(tensor, source->read_codes, quant_row_bytes(&source->format, tensor->columns),
                          first_row, row_count, out, error);
}

ALWAYS_INLINE void copy_columns(const struct tensor_view *view, size_t first_row, size_t row_count, char *out,
                                size_t size) {
    const struct tensor_slice *slice = &view->slice;
    const size_t columns = slice->row_count, step = slice->step;
    for (size_t column = 0; column < columns; column++) {
        const char *in =
            view->staged + (column * slice->source->columns + slice->first + first_row * step) * size;
        for (size_t row = 0; row < row_count; row++)
            memcpy(out + (row * columns + column) * size, in + row * step * size, size);
    }
}

static bool read_transposed(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                            ud_error *error) {
    const struct tensor_view *view = (const struct tensor_view *)tensor;
    if (!tensor_check_rows(tensor, first_row, row_count, error)) return false;
    if (view->slice.flat) row_count *= view->slice.count;
    if (dtype_size(tensor->dtype) == 2)
        copy_columns(view, first_row, row_count, out, 2);
    else
        copy_columns(view, first_row, row_count, out, 4);
    return true;
}

bool tensor_view_open(struct tensor_view *view, const struct tensor_slice *slice, ud_error *error) {
    const struct tensor *source = slice->source;
    *view = (struct tensor_view){
        .tensor = {source->name, source->dtype, slice->flat ? 1 : slice->count,
                   slice->flat ? slice->count : slice_columns(slice),
                   slice->transposed ? read_transposed : read_plain, NULL},
        .slice = *slice,
    };
    if (slice_format(slice)) {
        view->quantization = *source->quantization;
        view->quantization.read_codes = read_codes;
        view->tensor.quantization = &view->quantization;
    }
    if (!slice->transposed) return true;
    view->staged = malloc(slice->row_count * source->columns * dtype_size(source->dtype));
    if (!view->staged) return FAIL_MEMORY(error, source->name);
    return source->read(source, slice->first_row, slice->row_count, view->staged, error);
}

void tensor_view_close(struct tensor_view *view) {
    free(view->staged);
}

static bool read_memory(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                        ud_error *error) {
    const size_t row_bytes = tensor->columns * dtype_size(tensor->dtype);
    if (!tensor_check_rows(tensor, first_row, row_count, error)) return false;
    memcpy(out, (const char *)((const struct memory_tensor *)tensor)->elements + first_row * row_bytes,
           row_count * row_bytes);
    return true;
}

struct memory_tensor tensor_in_memory(const char *name, enum dtype dtype, size_t rows, size_t columns,
                                      const void *elements) {
    return (struct memory_tensor){{name, dtype, rows, columns, read_memory, NULL}, elements};
}
