/* Takes a reply apart, as it comes, into thought, text and tool calls.
 *
 * Each step is decided only once no further byte could change it, so the parts do not depend on where the
 * reply was cut. What is not a call of one of the request's tools stays text. Only markers, and the
 * whitespace beside them, are dropped. */
#pragma once

#include "text/reply/forms.h"
#include "text/reply/tool_set.h"

/* Where a prompt leaves the model. */
enum reply_start {
    REPLY_MAY_THINK, /* it may open a thought of its own */
    REPLY_THINKS,
    REPLY_ANSWERS,
};

struct reply_syntax {
    const struct thought_form *thoughts; /* NULL: nothing is a thought */
    enum reply_start start;
    bool keeps_thoughts;           /* in the text, with their markers */
    const struct call_form *calls; /* NULL: nothing is a call */
    const json_t *tools;           /* from tool_set_new; must outlive the parser */
};

struct reply_call {
    struct buffer name;
    struct buffer arguments; /* a JSON object, unless the model breaks it or is cut off */
};

/* The parser only appends, and only to the last call. A reader may empty the buffers that it has used. */
struct reply_parts {
    struct buffer thought, text;
    struct reply_call *calls;
    size_t call_count, call_capacity;
};

struct reply_parser;

/* NULL when out of memory. */
struct reply_parser *reply_parser_new(const struct reply_syntax *syntax);
void reply_parser_free(struct reply_parser *parser);

/* Adds to the parts all that is now certain: whole characters, if it is given such. With `is_last`, nothing
 * is held back. False when out of memory. */
bool reply_parser_push(struct reply_parser *parser, ud_text text, bool is_last);

struct reply_parts *reply_parser_parts(struct reply_parser *parser);
bool reply_parser_is_thinking(const struct reply_parser *parser);

/* Reads the end of a prompt, whose last `continued` bytes are a message that the reply goes on with. */
enum reply_start reply_start_after(const struct thought_form *form, const struct tokenizer *tokenizer,
                                   const struct token_list *prompt, size_t continued);
