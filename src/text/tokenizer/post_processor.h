/* The special tokens that go around a text. */
#pragma once

#include <jansson.h>

#include "text/tokenizer.h"

struct post_processor {
    struct token_list before, after;
};

/* Starts from {0}. Free it whether or not this succeeds. */
bool post_processor_read(struct post_processor *processor, const json_t *description, int32_t vocab_size,
                         ud_error *error);
void post_processor_free(struct post_processor *processor);
