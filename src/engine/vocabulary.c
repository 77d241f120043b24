#include "engine/vocabulary.h"

#include <stdlib.h>

#include "base/thread.h"

static void *load(void *argument) {
    struct vocabulary *vocabulary = argument;
    vocabulary->tokenizer = tokenizer_load(vocabulary->folder, &vocabulary->tokenizer_error);
    vocabulary->template =
        chat_template_load(vocabulary->folder, vocabulary->template_choice, &vocabulary->template_error);
    return NULL;
}

bool vocabulary_start_loading(struct vocabulary *vocabulary, ud_error *error) {
    vocabulary->loading = thread_start(&vocabulary->thread, "tokenizer", load, vocabulary, error);
    return vocabulary->loading;
}

void vocabulary_await(struct vocabulary *vocabulary) {
    if (vocabulary->loading) pthread_join(vocabulary->thread, NULL);
    vocabulary->loading = false;
}

void vocabulary_free(struct vocabulary *vocabulary) {
    vocabulary_await(vocabulary);
    tokenizer_free(vocabulary->tokenizer);
    chat_template_free(vocabulary->template);
    free(vocabulary->folder);
}
