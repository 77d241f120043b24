/* Where the pictures go in a prompt, as the models' own processors lay it out:
 *
 *     an image   IMAGE              becomes  IMAGE x its tokens
 *     a video    START VIDEO END    becomes  "<0.2 seconds>" START VIDEO x its tokens END   for each piece
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/internal.h"
#include "engine/media/internal.h"

struct expansion {
    const ud_media *media;
    const struct vision_config *config;
    struct expanded_prompt *out;
    size_t used[MEDIA_KINDS]; /* pieces */
    ud_error *error;
};

static int32_t placeholder_of(const struct vision_config *config, enum media_kind kind) {
    return kind == MEDIA_IMAGE ? config->image_token : config->video_token;
}

/* MEDIA_KINDS for any other token. */
static enum media_kind kind_of(const struct vision_config *config, int32_t token) {
    if (token < 0) return MEDIA_KINDS;
    return token == config->image_token   ? MEDIA_IMAGE
           : token == config->video_token ? MEDIA_VIDEO
                                          : MEDIA_KINDS;
}

static void write_token(const ud_engine *engine, int32_t token, struct buffer *text) {
    const struct tokenizer *tokenizer = engine->text.tokenizer;
    if (tokenizer && token >= 0) tokenizer_decode(tokenizer, &token, 1, false, text);
}

void media_write_placeholder(const ud_engine *engine, enum media_kind kind, struct buffer *text) {
    const struct vision_config *config = &engine->config.vision;
    if (config->kind == VISION_NONE) return;
    write_token(engine, config->start_token, text);
    write_token(engine, placeholder_of(config, kind), text);
    write_token(engine, config->end_token, text);
}

static bool append(const struct expansion *expansion, int32_t token, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!token_list_append(&expansion->out->tokens, token))
            return FAIL_MEMORY(expansion->error, "the prompt");
    return true;
}

/* Appends the placeholders of the next piece of this kind. */
static bool place(struct expansion *expansion, enum media_kind kind) {
    struct shared_picture *shared = expansion->media->lists[kind].pieces[expansion->used[kind]++].shared;
    struct placed_picture *placed = &expansion->out->pictures[expansion->out->picture_count++];
    *placed = (struct placed_picture){.start = (int)expansion->out->tokens.count,
                                      .length = shared->picture->plan.token_count,
                                      .picture = shared->picture,
                                      .shared = shared};
    memcpy(placed->digest, shared->digest, sizeof placed->digest);
    atomic_fetch_add(&shared->references, 1);
    return append(expansion, placeholder_of(expansion->config, kind), placed->length);
}

static bool append_time(const struct expansion *expansion, double seconds) {
    const struct tokenizer *tokenizer = engine_tokenizer(expansion->media->engine, expansion->error);
    char text[64];
    const int length = snprintf(text, sizeof text, "<%.1f seconds>", seconds);
    text[1 + strspn(text + 1, "0123456789")] = '.'; /* whatever the caller's locale */
    return tokenizer &&
           tokenizer_encode(tokenizer, text, length, false, &expansion->out->tokens, expansion->error);
}

static bool place_video(struct expansion *expansion) {
    const struct media_piece *piece =
        &expansion->media->lists[MEDIA_VIDEO].pieces[expansion->used[MEDIA_VIDEO]];
    do {
        if (!append_time(expansion, piece->seconds) ||
            !append(expansion, expansion->config->start_token, 1) || !place(expansion, MEDIA_VIDEO) ||
            !append(expansion, expansion->config->end_token, 1))
            return false;
    } while (piece++->goes_on);
    return true;
}

/* DeepSeek-OCR's processor opens with exactly one of these, whatever a template or the tokenizer adds. */
static int32_t opening_token(const struct expansion *expansion) {
    const struct tokenizer *tokenizer = expansion->media->engine->text.tokenizer;
    return tokenizer && expansion->config->kind == VISION_DEEPSEEK_OCR
               ? tokenizer_single_token(tokenizer, "<｜begin▁of▁sentence｜>")
               : -1;
}

static bool expand(struct expansion *expansion, const int32_t *prompt, size_t length) {
    const struct vision_config *config = expansion->config;
    const int32_t opening = opening_token(expansion);
    bool expanded = opening < 0 || append(expansion, opening, 1);
    size_t at = 0;
    while (opening >= 0 && at < length && prompt[at] == opening) at++;
    while (expanded && at < length) {
        const bool wrapped = length - at >= 3 && kind_of(config, prompt[at + 1]) == MEDIA_VIDEO &&
                             prompt[at] == config->start_token && prompt[at + 2] == config->end_token;
        const enum media_kind kind = kind_of(config, prompt[at + wrapped]);
        expanded = kind == MEDIA_IMAGE   ? place(expansion, kind)
                   : kind == MEDIA_VIDEO ? place_video(expansion)
                                         : append(expansion, prompt[at], 1);
        at += wrapped ? 3 : 1;
    }
    return expanded;
}

/* For a prompt that has just enough placeholders for all the pictures' tokens. */
static bool locate(struct expansion *expansion, const int32_t *prompt, size_t length) {
    const struct token_list *tokens = &expansion->out->tokens;
    for (size_t at; (at = tokens->count) < length;) {
        const enum media_kind kind = kind_of(expansion->config, prompt[at]);
        if (!(kind == MEDIA_KINDS ? append(expansion, prompt[at], 1) : place(expansion, kind))) return false;
        if (tokens->count > length ||
            memcmp(tokens->ids + at, prompt + at, (tokens->count - at) * sizeof *prompt) != 0)
            return FAIL(expansion->error, UD_ERR_INVALID,
                        "prompt must have %zu placeholders in a row from position %zu, for its next %s",
                        tokens->count - at, at, media_kind_names[kind]);
    }
    return true;
}

static bool fail_count(const ud_media *media, enum media_kind kind, size_t found, ud_error *error) {
    const size_t items = media->lists[kind].items;
    struct buffer text = {0};
    media_write_placeholder(media->engine, kind, &text);
    error_set(error, UD_ERR_INVALID,
              "prompt has %zu placeholder%s for %zu %s%s, but must have one for each: %s (token %d)", found,
              found == 1 ? "" : "s", items, media_kind_names[kind], items == 1 ? "" : "s",
              buffer_string(&text), placeholder_of(&media->engine->config.vision, kind));
    buffer_free(&text);
    return false;
}

bool media_expand(const ud_media *media, const int32_t *prompt, size_t length,
                  struct expanded_prompt *expanded, ud_error *error) {
    struct expansion expansion = {media, &media->engine->config.vision, expanded, {0}, error};
    const struct media_list *images = &media->lists[MEDIA_IMAGE], *videos = &media->lists[MEDIA_VIDEO];
    *expanded =
        (struct expanded_prompt){.pictures = allocate_zeroed(images->count + videos->count,
                                                             sizeof *expanded->pictures, "images", error)};
    if (!expanded->pictures) return false;

    size_t found[MEDIA_KINDS + 1] = {0};
    for (size_t i = 0; i < length; i++) found[kind_of(expansion.config, prompt[i])]++;
    if (found[MEDIA_IMAGE] == images->items && found[MEDIA_VIDEO] == videos->items)
        return expand(&expansion, prompt, length);
    if (found[MEDIA_IMAGE] == (size_t)images->tokens && found[MEDIA_VIDEO] == (size_t)videos->tokens)
        return locate(&expansion, prompt, length);
    const enum media_kind kind = found[MEDIA_IMAGE] == images->items ? MEDIA_VIDEO : MEDIA_IMAGE;
    return fail_count(media, kind, found[kind], error);
}

void expanded_prompt_free(struct expanded_prompt *expanded) {
    for (size_t i = 0; i < expanded->picture_count; i++) shared_picture_release(expanded->pictures[i].shared);
    free(expanded->pictures);
    free(expanded->tokens.ids);
    *expanded = (struct expanded_prompt){0};
}
