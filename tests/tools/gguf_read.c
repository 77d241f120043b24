/* gguf_read NAME ROWS COLUMNS FILE...: opens every part of each GGUF model, and prints a line for it: the
 * matrix NAME as float32 in hexadecimal, or "STATUS MESSAGE". */
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/gguf/gguf.h"

enum { ROWS_AT_ONCE = 5 }; /* so that reads start and end inside heads */

static bool open_text_and_config(const struct gguf *gguf, ud_error *error) {
    struct model_config config;
    const bool read = gguf_read_config(gguf, &config, NULL, NULL, error);
    struct tokenizer *tokenizer = read ? gguf_load_tokenizer(gguf, error) : NULL;
    struct chat_template *template = tokenizer ? gguf_load_chat_template(gguf, "chatml", error) : NULL;
    const bool opened = template != NULL;
    chat_template_free(template);
    tokenizer_free(tokenizer);
    model_config_free(&config);
    return opened;
}

static bool print_floats(const struct tensor *tensor, ud_error *error) {
    char *rows = allocate_zeroed(tensor->rows, tensor->columns * sizeof(float), tensor->name, error);
    bool ok = rows != NULL;
    for (size_t row = 0; ok && row < tensor->rows; row += ROWS_AT_ONCE)
        ok = tensor->read(tensor, row, MIN((size_t)ROWS_AT_ONCE, tensor->rows - row),
                          rows + row * tensor->columns * dtype_size(tensor->dtype), error);
    for (size_t i = 0; ok && i < tensor->rows * tensor->columns; i++)
        printf("%08x", f32_to_bits(dtype_get(tensor->dtype, rows, i)));
    free(rows);
    return ok;
}

static bool show(const char *path, char **request, ud_error *error) {
    struct gguf *gguf = gguf_open(path, error);
    if (!gguf || !open_text_and_config(gguf, error)) {
        gguf_close(gguf);
        return false;
    }
    struct checkpoint *checkpoint = gguf_into_checkpoint(gguf, error);
    const struct tensor *tensor =
        checkpoint ? checkpoint_matrix(checkpoint, request[0], strtoul(request[1], NULL, 10),
                                       strtoul(request[2], NULL, 10), error)
                   : NULL;
    const bool ok = tensor && print_floats(tensor, error);
    checkpoint_close(checkpoint);
    return ok;
}

int main(int argc, char **argv) {
    for (int i = 4; i < argc; i++) {
        ud_error error;
        if (!show(argv[i], argv + 1, &error)) printf("%d %s", error.status, error.message);
        putchar('\n');
    }
    return 0;
}
