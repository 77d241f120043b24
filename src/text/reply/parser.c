/* The loop, and all that is not a call: thoughts, text and their markers. */
#include "text/reply/parser.h"

#include <stdlib.h>
#include <string.h>

#include "text/jinja/jinja.h"
#include "text/reply/state.h"

static reply_step read_thought;

enum marker_verdict reply_match(const struct reply_parser *parser, const char *marker,
                                struct marker_match *match) {
    const ud_text rest = {buffer_string(&parser->input) + parser->at, parser->input.length - parser->at};
    const enum marker_verdict verdict = marker_match(marker, rest, match);
    return verdict == MARKER_MAYBE && parser->has_ended ? MARKER_NO : verdict;
}

enum marker_verdict reply_match_any(const struct reply_parser *parser, const char *const *markers,
                                    struct marker_match *match) {
    enum marker_verdict verdict = MARKER_NO;
    while (verdict == MARKER_NO && *markers) verdict = reply_match(parser, *markers++, match);
    return verdict;
}

/* ---- Text, and the whitespace around markers ---- */

static struct buffer *current_part(struct reply_parser *parser) {
    const bool apart = parser->step == read_thought && !parser->syntax.keeps_thoughts;
    return apart ? &parser->parts.thought : &parser->parts.text;
}

static void release_gap(struct reply_parser *parser) {
    if (parser->gap_length)
        buffer_append(current_part(parser), parser->input.data + parser->gap_start, parser->gap_length);
    parser->gap_length = 0;
}

void reply_keep_text(struct reply_parser *parser, size_t start) {
    if (parser->follows_marker && !parser->has_text) parser->gap_length = 0;
    release_gap(parser);
    buffer_append(current_part(parser), parser->input.data + start, parser->at - start);
    parser->has_text = true;
    parser->follows_marker = false;
}

static bool has_wrappers(const struct reply_parser *parser) {
    const struct thought_form *form = parser->syntax.thoughts;
    return form && form->wrappers[0] && (form->answer || parser->has_thought);
}

static bool may_open_thought(const struct reply_parser *parser) {
    const struct thought_form *form = parser->syntax.thoughts;
    return form && (form->answer || (parser->syntax.start == REPLY_MAY_THINK && !parser->has_thought &&
                                     !parser->has_text && !parser->parts.call_count));
}

/* Of the whitespace on both sides of a marker, that before it stays to part the text around it. */
static void read_space(struct reply_parser *parser) {
    const size_t at = parser->at++;
    if (parser->follows_marker) return;
    if (parser->gap_length++ == 0) parser->gap_start = at;
    if (parser->step != read_thought && !parser->syntax.calls && !has_wrappers(parser) &&
        !may_open_thought(parser))
        release_gap(parser);
}

/* Passes a marker of thoughts, and goes on with `next`. */
static void pass_marker(struct reply_parser *parser, size_t length, reply_step *next) {
    parser->at += length;
    if (parser->syntax.keeps_thoughts)
        reply_keep_text(parser, parser->at - length);
    else
        parser->follows_marker = true;
    if (next != parser->step) parser->has_text = false;
    parser->step = next;
    parser->has_thought |= next == read_thought;
}

/* ---- Steps ---- */

static enum marker_verdict take_marker(struct reply_parser *parser, const char *const *markers,
                                       reply_step *next) {
    struct marker_match match;
    const enum marker_verdict verdict = reply_match_any(parser, markers, &match);
    if (verdict == MARKER_YES) pass_marker(parser, match.length, next);
    return verdict;
}

/* Reads one byte of text, or the marker that `find` takes there. */
static bool read_on(struct reply_parser *parser, enum marker_verdict (*find)(struct reply_parser *)) {
    if (parser->at == parser->input.length) return false;
    if (marker_is_space(parser->input.data[parser->at])) {
        read_space(parser);
        return true;
    }
    const enum marker_verdict verdict = find(parser);
    if (verdict == MARKER_NO) reply_keep_text(parser, parser->at++);
    return verdict != MARKER_MAYBE;
}

static enum marker_verdict find_in_thought(struct reply_parser *parser) {
    const struct thought_form *form = parser->syntax.thoughts;
    const enum marker_verdict verdict =
        take_marker(parser, (const char *[]){form->close, NULL}, reply_read_text);
    if (verdict != MARKER_NO || parser->has_text) return verdict;
    /* A model may open the thought that its prompt has opened. */
    return take_marker(parser, (const char *[]){form->open, NULL}, read_thought);
}

static enum marker_verdict find_in_text(struct reply_parser *parser) {
    const struct thought_form *form = parser->syntax.thoughts;
    enum marker_verdict verdict = MARKER_NO;
    if (may_open_thought(parser))
        verdict = take_marker(parser, (const char *[]){form->open, NULL}, read_thought);
    if (verdict == MARKER_NO) verdict = reply_open_call(parser);
    if (verdict == MARKER_NO && form && has_wrappers(parser))
        verdict = take_marker(parser, form->wrappers, reply_read_text);
    return verdict;
}

static bool read_thought(struct reply_parser *parser) {
    return read_on(parser, find_in_thought);
}

bool reply_read_text(struct reply_parser *parser) {
    return read_on(parser, find_in_text);
}

/* ---- The parser ---- */

struct reply_parser *reply_parser_new(const struct reply_syntax *syntax) {
    struct reply_parser *parser = calloc(1, sizeof *parser);
    if (!parser) return NULL;
    parser->syntax = *syntax;
    if (syntax->calls) parser->family = call_form_family(syntax->calls, &parser->family_size);
    parser->has_thought = syntax->thoughts && syntax->start == REPLY_THINKS;
    parser->step = parser->has_thought ? read_thought : reply_read_text;
    return parser;
}

void reply_parser_free(struct reply_parser *parser) {
    if (!parser) return;
    for (size_t i = 0; i < parser->parts.call_count; i++) {
        buffer_free(&parser->parts.calls[i].name);
        buffer_free(&parser->parts.calls[i].arguments);
    }
    free(parser->parts.calls);
    buffer_free(&parser->parts.thought);
    buffer_free(&parser->parts.text);
    buffer_free(&parser->input);
    free(parser);
}

bool reply_parser_push(struct reply_parser *parser, ud_text text, bool is_last) {
    if (text.length) buffer_append(&parser->input, text.data, text.length);
    parser->has_ended = is_last;
    parser->failed |= parser->input.failed;
    while (!parser->failed && parser->step(parser)) continue;
    if (is_last && !parser->follows_marker) release_gap(parser);
    return !parser->failed && !parser->parts.thought.failed && !parser->parts.text.failed;
}

struct reply_parts *reply_parser_parts(struct reply_parser *parser) {
    return &parser->parts;
}

bool reply_parser_is_thinking(const struct reply_parser *parser) {
    return parser->step == read_thought;
}

/* ---- The prompt ---- */

/* Where the marker's last occurrence ends, or 0. */
static size_t last_end(ud_text text, const char *marker) {
    const size_t length = strlen(marker);
    for (size_t end = text.length; end >= length; end--)
        if (memcmp(text.data + end - length, marker, length) == 0) return end;
    return 0;
}

enum reply_start reply_start_after(const struct thought_form *form, const struct tokenizer *tokenizer,
                                   const struct token_list *prompt, size_t continued) {
    if (!form) return REPLY_ANSWERS;
    /* A token has a byte or more, so these cover the message and a marker before it. */
    const size_t count = MIN(prompt->count, continued + MAX_MARKER_BYTES);
    struct buffer text = {0};
    if (count) tokenizer_decode(tokenizer, prompt->ids + prompt->count - count, count, false, &text);
    const ud_text whole = {buffer_string(&text), text.length};
    const size_t opened = last_end(whole, form->open), closed = last_end(whole, form->close);

    /* A marker before this place belongs to an earlier message. */
    const size_t reply =
        jinja_trim((ud_text){whole.data, whole.length - MIN(continued, whole.length)}, false, true).length;
    buffer_free(&text);
    if (MAX(opened, closed) >= MAX(reply, (size_t)1)) return opened > closed ? REPLY_THINKS : REPLY_ANSWERS;
    return continued ? REPLY_ANSWERS : REPLY_MAY_THINK;
}
