/* quantized_read FOLDER OUT [NAME COUNT ROWS COLUMNS]...: writes each tensor's values to the file OUT as
 * floats, and prints a line for each: "-", or its format's name, whether it has zero points and a column
 * order, and its kind of input with the scale and zero point. COUNT is 0 for a matrix, and ROWS too for a
 * vector. */
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/quant/format.h"

/* Prime, so that reads start and end inside words, blocks and experts. */
enum { ROWS_AT_ONCE = 13 };

static bool write_values(const struct tensor *tensor, FILE *out, ud_error *error) {
    char *stored =
        allocate_zeroed(2 * (size_t)ROWS_AT_ONCE, tensor->columns * sizeof(float), tensor->name, error);
    bool ok = stored != NULL;
    for (size_t row = 0; ok && row < tensor->rows; row += ROWS_AT_ONCE) {
        const size_t rows = MIN((size_t)ROWS_AT_ONCE, tensor->rows - row), count = rows * tensor->columns;
        char *floats = stored + ROWS_AT_ONCE * tensor->columns * sizeof(float);
        ok = tensor->read(tensor, row, rows, stored, error);
        dtype_convert(floats, DTYPE_F32, stored, tensor->dtype, count);
        ok = ok &&
             (fwrite(floats, sizeof(float), count, out) == count || FAIL(error, UD_ERR_IO, "cannot write"));
    }
    free(stored);
    return ok;
}

static void print_format(const struct quantization *quantization) {
    static const char *const inputs[] = {
        [INPUT_ANY] = "any", [INPUT_INT8] = "int8", [INPUT_INT8_STATIC] = "static", [INPUT_MXFP8] = "mxfp8"};
    if (quantization)
        printf("%s %d %d %s %.9g %.9g\n", quantization->format.name,
               quantization->format.offset == OFFSET_ZERO_POINT, quantization->column_order != NULL,
               inputs[quantization->format.input], quantization->input_scale, quantization->input_zero);
    else
        puts("-");
}

int main(int argc, char **argv) {
    FILE *out = argc > 2 ? fopen(argv[2], "we") : NULL;
    if (!out) return 2;
    ud_error error;
    struct checkpoint *checkpoint = checkpoint_open(argv[1], &error);
    bool ok = checkpoint != NULL;
    for (int i = 3; ok && i + 3 < argc; i += 4) {
        const size_t count = strtoul(argv[i + 1], NULL, 10), rows = strtoul(argv[i + 2], NULL, 10);
        const struct tensor_shape shape = {count  ? 3
                                           : rows ? 2
                                                  : 1,
                                           MAX(count, 1), MAX(rows, 1), strtoul(argv[i + 3], NULL, 10)};
        const struct tensor *tensor = checkpoint->ops->take(checkpoint, argv[i], shape, &error);
        ok = tensor && write_values(tensor, out, &error);
        if (ok) print_format(tensor->quantization);
    }
    if (!ok) puts(error.message);
    checkpoint_close(checkpoint);
    return fclose(out) != 0 || !ok;
}
