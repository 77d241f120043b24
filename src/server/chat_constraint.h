/* Holds a chat's reply to its tools and its response_format, by one structural tag in the model's own form.
 */
#pragma once

#include "server/routes.h"
#include "server/tool_choice.h"
#include "text/reply/parser.h"

/* A request's own constraint is for the answer, so it must leave room for a thought, or for calls instead.
 * Its own structural tag is taken to describe all of that. If a tag is written here, `*asked_in` becomes the
 * client's field that called for it. */
bool chat_constraint_apply(struct call *call, const struct reply_syntax *syntax,
                           const struct tool_choice *tools, ud_request *request, const char **asked_in,
                           ud_error *error);

/* Rewrites an error about such a tag, so that it names that field, or the one of the `allowed` tools that is
 * at fault. */
void chat_constraint_blame(const char *asked_in, const json_t *allowed, ud_error *error);
