#pragma once

#include <stdatomic.h>

#include "engine/media.h"
#include "models/vision/processor.h"

struct shared_picture {
    atomic_int references;
    struct picture *picture;
    uint8_t digest[PICTURE_DIGEST_BYTES];
};

void shared_picture_release(struct shared_picture *shared);

/* An image, or a few frames of a video. */
struct media_piece {
    struct shared_picture *shared;
    bool goes_on;   /* the next piece is of the same video */
    double seconds; /* into that video */
};

struct ud_media {
    const ud_engine *engine;
    struct media_list {
        struct media_piece *pieces;
        size_t count, capacity;
        size_t items; /* images or videos */
        int64_t tokens;
    } lists[MEDIA_KINDS];
    int64_t pixels, bytes;
};

/* Lays a caller's options, which may be NULL, over the defaults. */
bool image_options_resolve(ud_image_options *options, const ud_image_options *given,
                           const ud_image_options *defaults, ud_error *error);

/* `frames` is 0 for a still image. */
bool image_options_plan(const ud_image_options *options, const struct vision_config *config, int width,
                        int height, int frames, struct picture_plan *plan, ud_error *error);
