/* The images and videos of a request's body, read into the engine's form. */
#pragma once

#include "engine/media.h"
#include "server/batch.h"
#include "server/download.h"

/* What one request has used up, and the media of the prompt at hand. */
struct attachments {
    const ud_engine *engine;
    struct download download;
    struct media_cost spent; /* by earlier prompts */
    ud_media *media;         /* NULL until something is added */
};

/* Whether a body has any, so that it may keep a worker for long. */
bool attachments_present(const json_t *body);

/* Whether a part of a message's content is an image or a video. Otherwise the result is MEDIA_KINDS. */
enum media_kind attachments_kind_of(const json_t *part);

/* Errors begin with `name`. */
bool attachments_add_part(struct attachments *attachments, const json_t *body, const json_t *part,
                          const char *name, ud_error *error);

/* Makes `media` that of one prompt of /generate, from image_data and video_data. */
bool attachments_pick(struct attachments *attachments, const json_t *body, const struct batch *batch,
                      size_t index, ud_error *error);

/* Frees `media`, and adds its cost to `spent`. */
void attachments_end_prompt(struct attachments *attachments);

/* Replaces a prompt's tokens with those that the model reads. `media` may be NULL. */
bool attachments_expand(const ud_media *media, struct token_list *tokens, ud_error *error);
