/* From OpenAI's messages to a prompt. */
#pragma once

#include "server/routes.h"
#include "server/tool_choice.h"

/* Checks the body's messages, brings them into the form that templates expect, and appends the prompt's ids.
 */
bool conversation_encode(struct call *call, struct token_list *tokens, ud_error *error);

/* The same once the tools are read. `*continued` is the length of the message that the reply goes on with. */
bool conversation_encode_for(struct call *call, const struct tool_choice *tools, struct token_list *tokens,
                             size_t *continued, ud_error *error);

/* NULL, with the reason, if the model has no template. */
const struct chat_habits *conversation_habits(const struct call *call, ud_error *error);
