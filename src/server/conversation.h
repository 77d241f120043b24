/* From OpenAI's messages to a prompt. */
#pragma once

#include "server/routes.h"

/* Checks the body's messages, brings them into the form that templates expect, and appends the prompt's ids.
 */
bool conversation_encode(struct call *call, struct token_list *tokens, ud_error *error);
