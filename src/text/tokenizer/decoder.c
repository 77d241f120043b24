/* Builds a decoder's tables. */
#include "text/tokenizer/decoder.h"

#include <ctype.h>
#include <string.h>

#include "base/utf8.h"
#include "text/tokenizer/byte_alphabet.h"
#include "text/tokenizer/component.h"
#include "text/tokenizer/pre_tokenizer.h"

enum stage { STAGE_TOKENS, STAGE_BYTES, STAGE_FUSED, STAGE_STRIPPED };

struct reader {
    struct decoder *decoder;
    enum stage stage;
    struct pipeline middle, first; /* for a token in the middle of a text, and for its first */
    bool first_differs, byte_level, byte_fallback;
};

static bool enter_stage(struct reader *reader, enum stage latest, enum stage next, ud_error *error) {
    if (reader->stage > latest)
        return FAIL(error, UD_ERR_UNSUPPORTED,
                    "it is not supported at this place; the order is Replace or Metaspace, ByteLevel or "
                    "ByteFallback, Fuse, Strip");
    reader->stage = next;
    return true;
}

static bool add_replace(void *target, const json_t *json, ud_error *error) {
    struct reader *reader = target;
    return enter_stage(reader, STAGE_TOKENS, STAGE_TOKENS, error) &&
           pipeline_add_replace(&reader->middle, json, error) &&
           pipeline_add_replace(&reader->first, json, error);
}

static bool add_metaspace(void *target, const json_t *json, ud_error *error) {
    struct reader *reader = target;
    struct metaspace metaspace;
    if (!enter_stage(reader, STAGE_TOKENS, STAGE_TOKENS, error) || !metaspace_read(&metaspace, json, error))
        return false;
    bool drops = metaspace.scheme != PREPEND_NEVER;
    reader->first_differs |= drops;
    return pipeline_add_substitution(&reader->middle, metaspace.replacement, LITERAL_TEXT(" "), error) &&
           pipeline_add_substitution(&reader->first, metaspace.replacement, (ud_text){" ", !drops}, error);
}

static bool step_strip(const struct step *step, struct piece piece, struct flow *flow) {
    const char *text = piece.text.data, *character = step->content.data;
    size_t size = step->content.length, start = 0, end = piece.text.length;
    for (size_t i = 0; i < step->left && end - start >= size && !memcmp(text + start, character, size); i++)
        start += size;
    for (size_t i = 0; i < step->right && end - start >= size && !memcmp(text + end - size, character, size);
         i++)
        end -= size;
    return flow_pass(flow, step, piece_slice(piece, start, end));
}

static bool strip_tokens(struct pipeline *pipeline, ud_text character, size_t left, size_t right,
                         ud_error *error) {
    struct step *step = pipeline_add(pipeline, step_strip, character, 0, error);
    if (!step) return false;
    step->left = left;
    step->right = right;
    return true;
}

static bool strip_text(struct decoder *decoder, ud_text character, size_t count, ud_error *error) {
    decoder->strip_count = count;
    buffer_append(&decoder->strip, character.data, character.length);
    return !decoder->strip.failed || FAIL_MEMORY(error, "the decoder");
}

static bool add_strip(void *target, const json_t *json, ud_error *error) {
    struct reader *reader = target;
    ud_text character;
    size_t left, right;
    if (!field_character(json, "content", &character, error) || !field_count(json, "start", &left, error) ||
        !field_count(json, "stop", &right, error))
        return false;
    if (reader->stage != STAGE_FUSED)
        return enter_stage(reader, STAGE_TOKENS, STAGE_TOKENS, error) &&
               strip_tokens(&reader->middle, character, left, right, error) &&
               strip_tokens(&reader->first, character, left, right, error);
    if (right > 0) return FAIL(error, UD_ERR_UNSUPPORTED, "\"stop\" is not supported once tokens are fused");
    reader->stage = STAGE_STRIPPED;
    return strip_text(reader->decoder, character, left, error);
}

static bool add_byte_level(void *target, const json_t *json, ud_error *error) {
    (void)json;
    struct reader *reader = target;
    reader->byte_level = true;
    return enter_stage(reader, STAGE_TOKENS, STAGE_FUSED, error);
}

static bool add_byte_fallback(void *target, const json_t *json, ud_error *error) {
    (void)json;
    struct reader *reader = target;
    reader->byte_fallback = true;
    return enter_stage(reader, STAGE_TOKENS, STAGE_BYTES, error);
}

static bool add_fuse(void *target, const json_t *json, ud_error *error) {
    (void)json;
    return enter_stage(target, STAGE_FUSED, STAGE_FUSED, error);
}

static bool read_components(struct reader *reader, const json_t *description, ud_error *error) {
    static const struct component_type types[] = {
        {"ByteFallback", add_byte_fallback}, {"ByteLevel", add_byte_level}, {"Fuse", add_fuse},
        {"Metaspace", add_metaspace},        {"Replace", add_replace},      {"Strip", add_strip},
    };
    static const struct component_family family = {"decoder", "decoders", types, COUNT_OF(types)};
    if (field_is_set(description, "decoder")) return components_add(&family, description, reader, error);
    /* Without a decoder, tokens are joined by spaces. */
    reader->first_differs = true;
    return pipeline_add(&reader->middle, step_prepend, LITERAL_TEXT(" "), 0, error);
}

/* A token with any character outside the alphabet stands for itself. */
static void append_spelt_bytes(struct buffer *out, ud_text token) {
    size_t start = out->length;
    for (size_t at = 0; at < token.length;) {
        int32_t code;
        at += utf8_decode(token.data + at, token.length - at, &code);
        if (byte_from_character(code) < 0) {
            buffer_truncate(out, start);
            buffer_append(out, token.data, token.length);
            return;
        }
        buffer_append_byte(out, (char)byte_from_character(code));
    }
}

static bool is_fallback(ud_text token) {
    return token.length == 6 && memcmp(token.data, "<0x", 3) == 0 && isxdigit((uint8_t)token.data[3]) &&
           isxdigit((uint8_t)token.data[4]) && token.data[5] == '>';
}

static bool add_token(const struct reader *reader, ud_text token, struct text_list *list) {
    if (reader->byte_level) {
        append_spelt_bytes(&list->bytes, token);
    } else if (reader->byte_fallback && is_fallback(token)) {
        reader->decoder->kinds[list->count] |= TOKEN_FALLBACK;
        buffer_append_byte(&list->bytes, (char)strtol(token.data + 3, NULL, 16));
    } else {
        buffer_append(&list->bytes, token.data, token.length);
    }
    return text_list_close(list);
}

static bool build_list(const struct reader *reader, const struct pipeline *pipeline, const ud_text *tokens,
                       struct text_list *list, ud_error *error) {
    struct buffer token = {0};
    struct flow flow = {
        .pipeline = pipeline, .sink = flow_append_to_buffer, .context = &token, .error = error};
    bool ok = text_list_init(list, reader->decoder->count) || FAIL_MEMORY(error, "the decoder");
    for (size_t id = 0; ok && id < reader->decoder->count; id++) {
        buffer_truncate(&token, 0);
        ok = flow_run(&flow, (struct piece){.text = tokens[id]}) &&
             ((!token.failed && add_token(reader, (ud_text){token.data, token.length}, list)) ||
              FAIL_MEMORY(error, "the decoder"));
    }
    flow_free(&flow);
    buffer_free(&token);
    return ok;
}

bool decoder_build(struct decoder *decoder, const json_t *description, const ud_text *tokens,
                   ud_error *error) {
    struct reader reader = {.decoder = decoder};
    bool ok =
        read_components(&reader, description, error) &&
        build_list(&reader, &reader.middle, tokens, &decoder->bytes, error) &&
        (!reader.first_differs || build_list(&reader, &reader.first, tokens, &decoder->first_bytes, error));
    pipeline_free(&reader.middle);
    pipeline_free(&reader.first);
    return ok;
}

void decoder_free(struct decoder *decoder) {
    free(decoder->kinds);
    text_list_free(&decoder->bytes);
    text_list_free(&decoder->first_bytes);
    buffer_free(&decoder->strip);
}
