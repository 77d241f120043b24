#include "engine/load/model_text.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/thread.h"
#include "checkpoint/gguf/gguf.h"

static void load_embedded(struct model_text *text) {
    struct gguf *gguf = gguf_open(text->path, &text->tokenizer_error);
    if (!gguf) {
        text->template_error = text->tokenizer_error;
        return;
    }
    text->tokenizer = gguf_load_tokenizer(gguf, &text->tokenizer_error);
    text->template = gguf_load_chat_template(gguf, text->template_choice, &text->template_error);
    gguf_close(gguf);
}

static void load_files(struct model_text *text) {
    text->tokenizer = tokenizer_load(text->path, &text->tokenizer_error);
    text->template = chat_template_load(text->path, text->template_choice, &text->template_error);
}

static void *load(void *argument) {
    struct model_text *text = argument;
    const enum path_kind kind = path_examine(text->path, &text->tokenizer_error);
    if (kind != PATH_UNKNOWN) (kind == PATH_FOLDER ? load_files : load_embedded)(text);
    return NULL;
}

bool model_text_start_loading(struct model_text *text, ud_error *error) {
    text->loading = thread_start(&text->thread, "tokenizer", load, text, error);
    return text->loading;
}

void model_text_await(struct model_text *text) {
    if (text->loading) pthread_join(text->thread, NULL);
    text->loading = false;
}

void model_text_free(struct model_text *text) {
    model_text_await(text);
    tokenizer_free(text->tokenizer);
    chat_template_free(text->template);
    free(text->path);
}
