/* A prompt's images and videos, from their files to their places among its tokens. All of it runs on the
 * caller's thread. */
#pragma once

#include "engine/request_defaults.h"
#include "image/image.h"
#include "text/tokenizer.h"

/* The work of decoding that one ud_media may ask for. A file of a few kilobytes can hold a vast blank. */
#define MAX_MEDIA_PIXELS (INT64_C(1) << 31)

enum { MAX_VIDEO_FRAMES = 4096, PICTURE_DIGEST_BYTES = 32 };

/* A picture never changes, and is shared by the media and the requests that have it. */
struct placed_picture {
    int start, length; /* its run of placeholders in the prompt */
    const struct picture *picture;
    uint8_t digest[PICTURE_DIGEST_BYTES]; /* of all that the encoder sees: pixels and geometry */
    struct shared_picture *shared;
};

/* A prompt as the model reads it; {0} is an empty one. */
struct expanded_prompt {
    struct token_list tokens;
    struct placed_picture *pictures; /* in order */
    size_t picture_count;
};

/* Gives each placeholder its picture's length, unless the prompt has them at that length already.
 * expanded_prompt_free is safe either way. */
bool media_expand(const ud_media *media, const int32_t *prompt, size_t length,
                  struct expanded_prompt *expanded, ud_error *error);
void expanded_prompt_free(struct expanded_prompt *expanded);

/* Whether the model takes images. */
bool media_is_taken(const ud_engine *engine);

/* As ud_media_add_image, for pixels that are at hand. */
bool media_add_pixels(ud_media *media, const struct image *image, const ud_image_options *options,
                      ud_error *error);

struct media_cost {
    int64_t pixels, tokens, bytes; /* decoded, to be encoded, and kept */
};

struct media_cost media_cost(const ud_media *media);

/* Whether the media was made for the engine that has these defaults. */
bool media_belongs_to(const ud_media *media, const struct request_defaults *defaults);

/* Reads an object with the fields of ud_image_options, or NULL. The options then point into it. */
bool image_options_from_json(ud_image_options *options, json_t *object, ud_error *error);

/* Whether the model can work with the default options of this kind. */
bool media_check_defaults(const struct request_defaults *defaults, enum media_kind kind, ud_error *error);

/* Appends the text that stands for an image or a video in a prompt, if the model has any. */
void media_write_placeholder(const ud_engine *engine, enum media_kind kind, struct buffer *text);
