/* A model's tokenizer and chat template, loaded on a thread of their own while the weights load. */
#pragma once

#include <pthread.h>

#include "text/chat_template.h"
#include "text/tokenizer.h"

/* Each part is there, or its error says why not. */
struct model_text {
    struct tokenizer *tokenizer;
    struct chat_template *template;
    ud_error tokenizer_error, template_error;

    char *path; /* owned: a folder, or a GGUF file */
    const char *template_choice;
    pthread_t thread;
    bool loading;
};

/* Set `path` and `template_choice` first. */
bool model_text_start_loading(struct model_text *text, ud_error *error);
void model_text_await(struct model_text *text);
void model_text_free(struct model_text *text);
