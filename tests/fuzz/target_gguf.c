/* A GGUF file or two splits: the header, and the config, tokenizer, template and tensors made from it. */
#include "base/file.h"
#include "checkpoint/gguf/gguf.h"
#include "fuzz/model_checks.h"

#define WHOLE "model.gguf"
#define FIRST_SPLIT "model-00001-of-00002.gguf"

enum { MAX_PADDING = 1 << 20 };

static bool check_text(const struct gguf *gguf, ud_error *error) {
    static const char sample[] = "<s>the cat  sat, 12 é\n";
    struct tokenizer *tokenizer = gguf_load_tokenizer(gguf, error);
    bool ok =
        checked(tokenizer, error) && check_tokenizer(tokenizer, (ud_text){sample, strlen(sample)}, error);
    tokenizer_free(tokenizer);
    struct chat_template *template = gguf_load_chat_template(gguf, NULL, error);
    ok = (checked(template, error) || error->status == UD_ERR_NOT_FOUND) && ok;
    chat_template_free(template);
    return ok;
}

/* The weights are not worth mutating, so an input may give only the header and how many bytes follow it. */
static void write_padded(ud_text header, size_t padding) {
    struct buffer file = {0};
    buffer_append(&file, header.data, header.length);
    CHECK(buffer_resize(&file, header.length + padding));
    memset(file.data + header.length, 0x3c, padding);
    scratch_write(WHOLE, (ud_text){file.data, file.length});
    buffer_free(&file);
}

bool fuzz_gguf(const struct input *input, ud_error *error) {
    scratch_write_parts(input, (const char *const[]){FIRST_SPLIT, "model-00002-of-00002.gguf", NULL});
    const ud_text whole = input_part(input, WHOLE), padding = input_part(input, "padding");
    if (whole.data) write_padded(whole, padding.data ? MIN(strtoul(padding.data, NULL, 10), MAX_PADDING) : 0);
    char *path = path_join(scratch_folder(), whole.data ? WHOLE : FIRST_SPLIT);
    struct gguf *gguf = gguf_open(path, error);
    free(path);
    if (!checked(gguf, error)) return false;

    struct model_config config;
    bool ok = check_text(gguf, error);
    if (checked(gguf_read_config(gguf, &config, NULL, NULL, error), error)) {
        check_config(&config);
        ok = check_model(&config, gguf_into_checkpoint(gguf, error), error) && ok;
    } else {
        gguf_close(gguf);
        ok = false;
    }
    model_config_free(&config);
    return ok;
}
