/* From images to what an encoder takes. A picture is one run of placeholder tokens: a still image with all
 * its tiles, or `frames` consecutive frames of a video. Any thread may call these. */
#pragma once

#include "checkpoint/vision_config.h"
#include "image/image.h"

enum { MAX_TILES = 9 };

/* Zero is the model's default. An option that is not for this model is refused. */
struct picture_options {
    const char *mode; /* DeepSeek-OCR: tiny, small, base, large or gundam */
    int max_tiles;
    int64_t min_pixels, max_pixels; /* Qwen3-VL; for a video, of all its frames together */
    int video_frames;               /* in the whole video; 0 for a still image */
};

/* All that sizes alone decide. It has no padding, so its bytes can be hashed. */
struct picture_plan {
    int32_t token_count;
    int32_t width, height;             /* of the whole view, in pixels */
    int32_t padded;                    /* that view keeps the image's proportions, on grey */
    int32_t tile_columns, tile_rows;   /* 0 without tiles */
    int32_t token_columns, token_rows; /* of the whole view */
    int32_t video;
};

struct picture {
    struct picture_plan plan;
    uint8_t *pixels; /* of each of its views in turn; see views.h */
    size_t bytes;
};

bool picture_plan(const struct vision_config *config, const struct picture_options *options, int width,
                  int height, struct picture_plan *plan, ud_error *error);

/* Takes one frame, or for a video up to config->frames. They stay the caller's. */
struct picture *picture_new(const struct vision_config *config, const struct picture_plan *plan,
                            const struct image *frames, int frame_count, ud_error *error);
void picture_free(struct picture *picture);
