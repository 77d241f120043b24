/* A model's tokenizer and chat template, loaded on a thread of their own while the weights load. */
#pragma once

#include <pthread.h>

#include "text/chat_template.h"
#include "text/tokenizer.h"

/* Each part is there, or its error says why not. */
struct vocabulary {
    struct tokenizer *tokenizer;
    struct chat_template *template;
    ud_error tokenizer_error, template_error;

    char *folder; /* owned */
    const char *template_choice;
    pthread_t thread;
    bool loading;
};

/* Set `folder` and `template_choice` first. */
bool vocabulary_start_loading(struct vocabulary *vocabulary, ud_error *error);
void vocabulary_await(struct vocabulary *vocabulary);
void vocabulary_free(struct vocabulary *vocabulary);
