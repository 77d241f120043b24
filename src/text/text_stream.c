#include "text/text_stream.h"

#include <stdlib.h>

#include "text/stop_scan.h"
#include "text/tokenizer/decoder.h"

struct text_stream {
    struct decoding decoding;
    struct stop_scan *scan;
    bool keep_stop, has_ended;
    struct buffer reply; /* all of it, since a pattern may look behind */
    size_t released;     /* how much of it has left */
    ud_text matched;
};

struct text_stream *text_stream_new(const struct text_stream_options *options) {
    struct text_stream *stream = calloc(1, sizeof *stream);
    if (!stream) return NULL;
    stream->decoding = decoding_begin(tokenizer_decoder(options->tokenizer), options->skip_special_tokens,
                                      options->prompt, options->prompt_length);
    stream->keep_stop = options->keep_stop;
    stream->scan = stop_scan_new(options->stops);
    if (stream->scan && buffer_reserve(&stream->reply, 0)) return stream;
    text_stream_free(stream);
    return NULL;
}

void text_stream_free(struct text_stream *stream) {
    if (!stream) return;
    stop_scan_free(stream->scan);
    buffer_free(&stream->reply);
    free(stream);
}

static void release(struct text_stream *stream, size_t end, struct buffer *text) {
    if (end <= stream->released) return;
    buffer_append(text, stream->reply.data + stream->released, end - stream->released);
    stream->released = end;
}

/* Unsure characters are searched too: a stop among them ends the reply, which makes them final. */
static enum text_status advance(struct text_stream *stream, bool took_back, struct buffer *text,
                                ud_error *error) {
    if (took_back) stop_scan_rewind(stream->scan, stream->released);
    struct stop_match match;
    enum text_status status =
        stop_scan_advance(stream->scan, (ud_text){stream->reply.data, stream->reply.length}, &match, error);
    if (status == TEXT_STOPPED) {
        stream->matched = match.stop;
        release(stream, stream->keep_stop ? match.end : match.start, text);
    } else if (status == TEXT_MORE && stream->decoding.unsure_length == 0) {
        release(stream, match.start, text);
    }
    return status;
}

enum text_status text_stream_push(struct text_stream *stream, int32_t token, struct buffer *text,
                                  ud_error *error) {
    bool took_back = decoding_push(&stream->decoding, token, &stream->reply);
    enum text_status status = stream->reply.failed ? TEXT_FAILED : advance(stream, took_back, text, error);
    if (stream->reply.failed || text->failed) {
        error_set(error, UD_ERR_MEMORY, "out of memory for the reply's text");
        status = TEXT_FAILED;
    }
    stream->has_ended = status != TEXT_MORE;
    return status;
}

void text_stream_finish(struct text_stream *stream, struct buffer *text) {
    if (stream->has_ended) return;
    stream->has_ended = true;
    size_t length = stream->reply.length;
    bool took_back = decoding_finish(&stream->decoding, &stream->reply);
    text->failed |= stream->reply.failed;
    /* A last U+FFFD may complete a stop. */
    ud_error ignored;
    if ((took_back || stream->reply.length > length) &&
        advance(stream, took_back, text, &ignored) == TEXT_STOPPED)
        return;
    release(stream, stream->reply.length, text);
}

ud_text text_stream_matched(const struct text_stream *stream) {
    return stream->matched;
}
