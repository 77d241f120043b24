/* Writes the structural tag that holds a reply to its tools' schemas, in the model's own form. */
#pragma once

#include "text/reply/parser.h"

struct reply_demands {
    const json_t *tools; /* OpenAI's list of those that may be called; NULL if none may */
    bool needs_call;     /* then every tool's schema is enforced, and otherwise only a strict tool's */
    bool one_call;       /* at most */
    json_t *answer;      /* the format of a reply that calls nothing; NULL for any text */
};

/* It covers a thought that the model may open itself, but not one that the prompt has opened. NULL when out
 * of memory. */
json_t *reply_constraint_new(const struct reply_syntax *syntax, const struct reply_demands *demands);
