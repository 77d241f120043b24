/* Rewrites a conversation where its template would drop tools, calls or results, or refuse them. A template
 * that handles them gets the conversation as it is. */
#pragma once

#include "text/chat_template.h"
#include "text/reply/habits.h"

/* The messages must be checked, with each call's arguments an object. They, and the tools, are changed in
 * place. `form` may be NULL, and `may_call` says that the tools are checked and open to the model. */
bool tool_history_adapt(struct chat_input *input, const struct chat_habits *habits,
                        const struct call_form *form, bool may_call, ud_error *error);
