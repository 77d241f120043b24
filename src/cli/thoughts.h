/* Shows a reply's thought on stderr as it comes, so that stdout gets only the answer. */
#pragma once

#include "text/reply/parser.h"

/* Start from {syntax}. */
struct thoughts {
    struct reply_syntax syntax;
    struct reply_parser *parser;
    bool is_showing;
};

/* A filter for struct reply, whose context is the thoughts. */
bool thoughts_filter(void *context, ud_text *text, bool is_last, ud_error *error);

/* Closes a thought that was cut off, and frees what they hold. */
void thoughts_end(struct thoughts *thoughts);
