/* What the flags say about images and the no-repeat rule, checked against the model. */
#pragma once

#include "checkpoint/config.h"
#include "settings/settings.h"

enum { MAX_WHITELIST = 1024 };

enum media_kind { MEDIA_IMAGE, MEDIA_VIDEO, MEDIA_KINDS };

/* "image" and "video". */
extern const char *const media_kind_names[MEDIA_KINDS];

struct request_defaults {
    const struct vision_config *vision;
    int64_t max_image_pixels;
    ud_image_options options[MEDIA_KINDS];
    size_t most[MEDIA_KINDS]; /* in one prompt */

    int32_t ngram_size, window_size;
    int32_t whitelist[MAX_WHITELIST];
    int whitelist_count; /* -1 leaves it to the tokenizer */
};

/* Both arguments must outlive the defaults. */
bool request_defaults_init(struct request_defaults *defaults, const struct settings *settings,
                           const struct model_config *config, ud_error *error);
