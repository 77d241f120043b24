/* The one path from generated tokens to a reply's text, streamed or not. It joins tokens into whole
 * characters, looks for stop strings and patterns, and holds back whatever might yet become one. */
#pragma once

#include "text/tokenizer.h"

enum { MAX_STOPS = 256, MAX_STOP_BYTES = 4096, MAX_STOP_REGEXES = 32, MAX_STOP_REGEX_BYTES = 256 };

/* A request's stop strings and patterns, compiled once and shared by its samples. */
struct stop_set;

/* Copies its arguments. An error's message begins with "stop" or "stop_regex". */
struct stop_set *stop_set_new(const ud_text *strings, size_t string_count, const ud_text *patterns,
                              size_t pattern_count, ud_error *error);
void stop_set_free(struct stop_set *stops);

struct text_stream;

struct text_stream_options {
    const struct tokenizer *tokenizer;
    const struct stop_set *stops; /* must outlive the stream; may be NULL */
    bool skip_special_tokens;
    bool keep_stop; /* cut after a stop instead of before it */

    /* The reply continues this text, which decides whether its first token keeps a leading space. */
    const int32_t *prompt;
    size_t prompt_length;
};

/* NULL when out of memory. */
struct text_stream *text_stream_new(const struct text_stream_options *options);
void text_stream_free(struct text_stream *stream);

enum text_status { TEXT_MORE, TEXT_STOPPED, TEXT_FAILED };

/* Adds a token and appends to `text` what is now certain. Push nothing more after TEXT_STOPPED or
 * TEXT_FAILED; the second fills in `error`. */
enum text_status text_stream_push(struct text_stream *stream, int32_t token, struct buffer *text,
                                  ud_error *error);

/* Ends a stream that did not stop by itself: appends what was held back. After TEXT_STOPPED or
 * TEXT_FAILED it does nothing. */
void text_stream_finish(struct text_stream *stream, struct buffer *text);

/* After TEXT_STOPPED: the stop string or the pattern that matched, owned by the stop set. */
ud_text text_stream_matched(const struct text_stream *stream);
