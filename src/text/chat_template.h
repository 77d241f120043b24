/* Turns a conversation into a prompt, as transformers' apply_chat_template does.
 * A loaded template never changes, so any number of threads may render it at once. */
#pragma once

#include <jansson.h>

#include "base/buffer.h"
#include "base/error.h"

struct chat_template;

/* Loads the model's template and special tokens from `folder`. `choice` is --chat-template: NULL, a file, or
 * the name of one of the model's templates. With a NULL choice, a model that has no template is a
 * UD_ERR_NOT_FOUND. */
struct chat_template *chat_template_load(const char *folder, const char *choice, ud_error *error);

/* The same for a model without files, from what its tokenizer_config.json would hold. */
struct chat_template *chat_template_build(const json_t *config, const char *choice, ud_error *error);
void chat_template_free(struct chat_template *template);

/* Whether the template loops over a message's content, so that a list of parts should be left as it is
 * rather than joined into a string. */
bool chat_template_takes_parts(const struct chat_template *template);

/* What it does with tools and thoughts; see reply/habits.h. */
const struct chat_habits *chat_template_habits(const struct chat_template *template);

/* The string that continue_final_message goes on with: the last message's content, or the last of its parts
 * that has a text. NULL if there is none. */
json_t *chat_final_text(const json_t *messages);

struct chat_input {
    json_t *messages;  /* an array */
    json_t *tools;     /* an array, or NULL */
    json_t *variables; /* an object of further template variables, or NULL */
    bool add_generation_prompt;
    bool continue_final_message; /* end the prompt inside the last message */
};

/* Appends the prompt, which holds its own special tokens: encode it without adding any. The input is only
 * read. Input that the template rejects is a UD_ERR_INVALID with the template's own words. */
bool chat_template_render(const struct chat_template *template, const struct chat_input *input,
                          struct buffer *prompt, ud_error *error);
