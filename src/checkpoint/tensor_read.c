#include "checkpoint/tensor_read.h"

#include <stdlib.h>

bool tensor_read_finite(const struct tensor *tensor, size_t first_row, size_t rows, enum dtype dtype,
                        void *out, void *scratch, ud_error *error) {
    const bool convert = tensor->dtype != dtype;
    const size_t count = rows * tensor->columns;
    if (!tensor->read(tensor, first_row, rows, convert ? scratch : out, error)) return false;
    if (convert) dtype_convert(out, dtype, scratch, tensor->dtype, count);
    if (dtype_all_finite(dtype, out, count)) return true;
    if (convert && dtype_all_finite(tensor->dtype, scratch, count))
        return FAIL(error, UD_ERR_INVALID, "tensor %s holds a value too large for %s; choose another --dtype",
                    tensor->name, dtype_name(dtype));
    return FAIL(error, UD_ERR_CORRUPT,
                "tensor %s holds a NaN or an infinity; download or export the weights again", tensor->name);
}

bool tensor_read_floats(const struct tensor *tensor, float *values, ud_error *error) {
    void *stored =
        allocate_zeroed(tensor->rows * tensor->columns, dtype_size(tensor->dtype), tensor->name, error);
    bool read = stored && tensor_read_finite(tensor, 0, tensor->rows, DTYPE_F32, values, stored, error);
    free(stored);
    return read;
}
