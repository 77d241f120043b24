/* A view is what goes through an encoder at one time: one of a picture's tiles, or last the whole of it. */
#pragma once

#include "models/vision/processor.h"

enum { TILE_SIDE = 640, MAX_OCR_SIDE = 1280 };

static inline int token_pixels(const struct vision_config *config) {
    return config->patch_size * config->merge_size;
}

/* Of Qwen3-VL's largest picture. Rounding the sides of a small or thin image up can pass the bounds. */
static inline int max_grid_tokens(const struct vision_config *config) {
    enum { ROUNDING_TOKENS = 400 };
    const int64_t pixels = MAX(config->image_pixels.max, config->video_pixels.max / config->frames);
    return (int)(pixels / token_pixels(config) / token_pixels(config)) + ROUNDING_TOKENS;
}

static inline int picture_view_count(const struct picture_plan *plan) {
    return plan->tile_columns * plan->tile_rows + 1;
}

/* Plain values, which may be sent to another rank. */
struct view {
    int width, height, frames;
    bool video;
    size_t first_byte, bytes; /* of the picture's pixels: frame by frame, as in an image */

    /* Of the picture's features: a row for each of the view's tokens, row by row. DeepSeek-OCR's are followed
     * by the embeddings of a newline and of a separator. */
    int first_row, rows;
};

struct view picture_view(const struct vision_config *config, const struct picture_plan *plan, int index);

int picture_feature_rows(const struct vision_config *config, const struct picture_plan *plan);

/* Which of those a token takes. */
int picture_feature_row(const struct vision_config *config, const struct picture_plan *plan, int token);
