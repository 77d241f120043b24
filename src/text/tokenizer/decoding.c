/* Runs a decoder over one text. */
#include <string.h>

#include "base/utf8.h"
#include "text/tokenizer/decoder.h"

static bool is_shown(const struct decoding *decoding, int32_t id) {
    int kind = id >= 0 && (size_t)id < decoding->decoder->count ? decoding->decoder->kinds[id] : 0;
    return kind & TOKEN_PRESENT && !(kind & TOKEN_SPECIAL && decoding->skip_special_tokens);
}

struct decoding decoding_begin(const struct decoder *decoder, bool skip_special_tokens, const int32_t *before,
                               size_t before_count) {
    struct decoding decoding = {.decoder = decoder, .skip_special_tokens = skip_special_tokens};
    for (size_t i = 0; i < before_count && !decoding.has_started; i++)
        decoding.has_started = is_shown(&decoding, before[i]);
    decoding.strip_count = decoding.has_started ? 0 : decoder->strip_count;
    return decoding;
}

static void write_character(struct decoding *decoding, const char *bytes, size_t length,
                            struct buffer *text) {
    const struct buffer *strip = &decoding->decoder->strip;
    if (decoding->strip_count > 0 && length == strip->length && memcmp(bytes, strip->data, length) == 0) {
        decoding->strip_count--;
        return;
    }
    decoding->strip_count = 0;
    buffer_append(text, bytes, length);
}

static void write_replacement(struct decoding *decoding, struct buffer *text) {
    write_character(decoding, UTF8_REPLACEMENT, strlen(UTF8_REPLACEMENT), text);
}

/* Writes the character that this byte completes, if any. False if it cannot follow the partial one. */
static bool add_byte(struct decoding *decoding, char byte, struct buffer *text) {
    int32_t code;
    decoding->partial[decoding->partial_length] = byte;
    size_t length = utf8_decode(decoding->partial, decoding->partial_length + 1, &code);
    if (code == UTF8_INVALID) return false;
    decoding->partial_length = code == UTF8_INCOMPLETE ? length : 0;
    if (code >= 0) write_character(decoding, decoding->partial, length, text);
    return true;
}

static void add_bytes(struct decoding *decoding, ud_text bytes, struct buffer *text) {
    for (size_t i = 0; i < bytes.length;) {
        bool was_inside = decoding->partial_length > 0, fits = add_byte(decoding, bytes.data[i], text);
        if (!fits) {
            decoding->partial_length = 0;
            write_replacement(decoding, text);
        }
        i += fits || !was_inside; /* a byte that cuts a character short may start the next */
    }
}

static void break_run(struct decoding *decoding, struct buffer *text) {
    buffer_truncate(text, text->length - decoding->unsure_length);
    decoding->unsure_length = decoding->partial_length = 0;
    decoding->run_is_broken = true;
    for (size_t i = 0; i < decoding->run_tokens; i++) write_replacement(decoding, text);
}

static bool extend_run(struct decoding *decoding, char byte, struct buffer *text) {
    decoding->run_tokens++;
    if (decoding->run_is_broken) {
        write_replacement(decoding, text);
        return false;
    }
    size_t length = text->length;
    bool fits = add_byte(decoding, byte, text);
    decoding->unsure_length += text->length - length;
    if (!fits) break_run(decoding, text);
    return !fits;
}

static bool end_run(struct decoding *decoding, struct buffer *text) {
    bool is_cut_short = decoding->run_tokens > 0 && decoding->partial_length > 0;
    if (is_cut_short) break_run(decoding, text);
    decoding->run_tokens = decoding->unsure_length = 0;
    decoding->run_is_broken = false;
    return is_cut_short;
}

bool decoding_push(struct decoding *decoding, int32_t id, struct buffer *text) {
    if (!is_shown(decoding, id)) return false;
    const struct decoder *decoder = decoding->decoder;
    bool is_first = !decoding->has_started && decoder->first_bytes.count > 0;
    decoding->has_started = true;
    ud_text bytes = text_list_get(is_first ? &decoder->first_bytes : &decoder->bytes, (size_t)id);
    if (decoder->kinds[id] & TOKEN_FALLBACK && bytes.length == 1)
        return extend_run(decoding, bytes.data[0], text);

    bool took_back = end_run(decoding, text);
    add_bytes(decoding, bytes, text);
    return took_back;
}

bool decoding_finish(struct decoding *decoding, struct buffer *text) {
    bool took_back = end_run(decoding, text);
    if (decoding->partial_length > 0) write_replacement(decoding, text);
    decoding->partial_length = 0;
    return took_back;
}
