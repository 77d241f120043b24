/* checkpoint_read FOLDER [NAME ROWS COLUMNS]...: prints "NAME DTYPE HEX" for each tensor, then "unused NAME"
 * for each of the others. ROWS is "-" for a vector. A failure prints "STATUS MESSAGE" last and exits with 1.
 */
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/checkpoint.h"

enum { ROWS_AT_ONCE = 16 };

static bool print_tensor(const struct tensor *tensor, ud_error *error) {
    size_t row_size = tensor->columns * dtype_size(tensor->dtype);
    unsigned char *bytes = calloc(tensor->rows * row_size + 1, 1);
    bool ok = bytes || FAIL_MEMORY(error, tensor->name);
    for (size_t row = 0; ok && row < tensor->rows; row += ROWS_AT_ONCE)
        ok = tensor->read(tensor, row, MIN((size_t)ROWS_AT_ONCE, tensor->rows - row), bytes + row * row_size,
                          error);
    if (ok) {
        printf("%s %s ", tensor->name, dtype_name(tensor->dtype));
        for (size_t i = 0; i < tensor->rows * row_size; i++) printf("%02x", bytes[i]);
        putchar('\n');
    }
    free(bytes);
    return ok;
}

static bool print_all(struct checkpoint *checkpoint, int count, char **words, ud_error *error) {
    for (int i = 0; i + 2 < count; i += 3) {
        size_t rows = strtoul(words[i + 1], NULL, 10), columns = strtoul(words[i + 2], NULL, 10);
        const struct tensor *tensor = *words[i + 1] == '-'
                                          ? checkpoint_vector(checkpoint, words[i], columns, error)
                                          : checkpoint_matrix(checkpoint, words[i], rows, columns, error);
        if (!tensor || !print_tensor(tensor, error)) return false;
    }
    size_t cursor = 0;
    for (const char *name; (name = checkpoint_next_unused(checkpoint, &cursor));) printf("unused %s\n", name);
    return true;
}

int main(int argc, char **argv) {
    if (argc < 2) return 2;
    ud_error error;
    struct checkpoint *checkpoint = checkpoint_open(argv[1], &error);
    bool ok = checkpoint && print_all(checkpoint, argc - 2, argv + 2, &error);
    if (!ok) printf("%d %s\n", error.status, error.message);
    checkpoint_close(checkpoint);
    return !ok;
}
