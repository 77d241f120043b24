/* The messages of a chat, and the prompt that they make. */
#pragma once

#include "engine/engine.h"

/* Start from {engine, system}. */
struct history {
    const ud_engine *engine;
    const char *system; /* NULL leaves it to the template */
    json_t *turns;      /* user and assistant messages, in turn; NULL while there are none */
};

/* Replaces `prompt` with that of the system message, the turns from `first` on, and the user's `text`. */
bool history_encode(const struct history *history, size_t first, ud_text text, struct token_list *prompt,
                    ud_error *error);

/* Forgets the `first` oldest messages, and adds a question with its answer. */
bool history_advance(struct history *history, size_t first, ud_text question, ud_text answer,
                     ud_error *error);

/* Forgets every turn, which frees all that the conversation holds. */
void history_clear(struct history *history);
