/* The parser's state, for parser.c and the readers of calls. */
#pragma once

#include "text/reply/parser.h"

/* Reads on from `at`. False if it needs more input; otherwise it has moved on, or changed the step. */
typedef bool reply_step(struct reply_parser *parser);

struct json_scan {
    size_t depth;
    bool in_string, escaped;
};

struct reply_parser {
    struct reply_syntax syntax;
    const struct call_form *family; /* the forms that are looked for */
    size_t family_size;
    struct reply_parts parts;
    bool failed;

    struct buffer input; /* all of the reply so far */
    size_t at;
    bool has_ended;
    reply_step *step;

    /* Whitespace is held back until it is clear that no marker follows it. */
    size_t gap_start, gap_length;
    bool follows_marker;
    bool has_text;    /* the thought or the answer that is being read */
    bool has_thought; /* or is in one */

    struct call_state {
        const struct call_form *form;
        size_t start; /* of the bytes that turn out to be text if the call goes no further */
        const json_t *tool;
        size_t name_start, name_length;
        bool is_announced; /* it is among the parts, so there is no way back */
        bool has_arguments;
        size_t value_start, value_end; /* of arguments, or of a parameter's value, that are held back */
        unsigned kinds;                /* that this parameter may have */
        struct json_scan scan;
    } call;
};

/* ---- parser.c ---- */

reply_step reply_read_text;

/* Matches at `at`. Once the reply has ended, what is undecided is no match. */
enum marker_verdict reply_match(const struct reply_parser *parser, const char *marker,
                                struct marker_match *match);

/* The same for the first of a list of spellings that is not ruled out. */
enum marker_verdict reply_match_any(const struct reply_parser *parser, const char *const *markers,
                                    struct marker_match *match);

/* Writes the input from `start` up to `at` as text. */
void reply_keep_text(struct reply_parser *parser, size_t start);

/* ---- calls.c ---- */

/* Starts a call if one opens at `at`. */
enum marker_verdict reply_open_call(struct reply_parser *parser);

/* Moves past whitespace. False if that is all there is so far. */
bool reply_skip_spaces(struct reply_parser *parser);

/* Puts the call among the parts, unless it is there, and adds to its arguments. */
void reply_add_arguments(struct reply_parser *parser, const char *bytes, size_t length);

/* These two only change the step: past the arguments, or past what is not a well-formed call. */
bool reply_end_call(struct reply_parser *parser);
bool reply_give_up_call(struct reply_parser *parser);

/* ---- tags.c ---- */

reply_step reply_read_parameters;
