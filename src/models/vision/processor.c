#include "models/vision/processor.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "models/vision/views.h"

enum { MAX_ASPECT_RATIO = 200, DEFAULT_MAX_TILES = 6 };

/* ---- DeepSeek-OCR ---- */

static const struct ocr_mode {
    const char *name;
    int side;
    bool padded, tiled;
} ocr_modes[] = {
    {"gundam", 1024, true, true}, {"tiny", 512, false, false},          {"small", 640, false, false},
    {"base", 1024, true, false},  {"large", MAX_OCR_SIDE, true, false},
};

/* The grid whose shape is nearest the image's. Of equals, one with more tiles wins if the image has the
 * pixels to fill half of it. */
static void choose_tiles(int width, int height, int max_tiles, struct picture_plan *plan) {
    double best = INFINITY;
    for (int count = 2; count <= max_tiles; count++) {
        for (int columns = 1; columns <= count; columns++) {
            if (count % columns) continue;
            const int rows = count / columns;
            const double distance = fabs((double)width / height - (double)columns / rows);
            const bool fills = (double)width * height > 0.5 * TILE_SIDE * TILE_SIDE * count;
            if (distance > best || (distance == best && !fills)) continue;
            best = distance;
            plan->tile_columns = columns;
            plan->tile_rows = rows;
        }
    }
}

static bool plan_page(const struct vision_config *config, const struct picture_options *options, int width,
                      int height, struct picture_plan *plan, ud_error *error) {
    const struct ocr_mode *mode = ocr_modes, *end = ocr_modes + COUNT_OF(ocr_modes);
    const int max_tiles = options->max_tiles ? options->max_tiles : DEFAULT_MAX_TILES;
    while (options->mode && mode < end && strcmp(mode->name, options->mode) != 0) mode++;
    if (mode == end)
        return FAIL(error, UD_ERR_INVALID,
                    "the mode is \"%s\", but must be tiny, small, base, large or gundam", options->mode);
    if (max_tiles < 2 || max_tiles > MAX_TILES)
        return FAIL(error, UD_ERR_INVALID, "max_tiles is %d, but must be from 2 to %d", max_tiles, MAX_TILES);
    if (options->video_frames) return FAIL(error, UD_ERR_INVALID, "DeepSeek-OCR takes images, but no video");
    if (options->min_pixels || options->max_pixels)
        return FAIL(error, UD_ERR_INVALID,
                    "min_pixels and max_pixels are for Qwen3-VL; DeepSeek-OCR's sizes are chosen by a mode");

    const int grid = mode->side / token_pixels(config), tile_grid = TILE_SIDE / token_pixels(config);
    plan->width = plan->height = mode->side;
    plan->padded = mode->padded;
    plan->token_columns = plan->token_rows = grid;
    if (mode->tiled && MAX(width, height) > TILE_SIDE) choose_tiles(width, height, max_tiles, plan);
    /* A newline ends each row, and a separator the picture. */
    plan->token_count =
        tile_grid * plan->tile_rows * (tile_grid * plan->tile_columns + 1) + grid * (grid + 1) + 1;
    return true;
}

/* ---- Qwen3-VL ---- */

/* Sides in tokens that keep the proportions, with `frames` times the area within the bounds. */
static void smart_resize(double factor, double frames, struct pixel_bounds bounds, const double sides[2],
                         double tokens[2]) {
    const double area = frames * sides[0] * sides[1], min = (double)bounds.min, max = (double)bounds.max;
    const double rounded = frames * rint(sides[0] / factor) * rint(sides[1] / factor) * factor * factor;
    for (int i = 0; i < 2; i++)
        tokens[i] = rounded > max   ? fmax(1, floor(sides[i] / sqrt(area / max) / factor))
                    : rounded < min ? ceil(sides[i] * sqrt(min / area) / factor)
                                    : rint(sides[i] / factor);
}

static bool choose_bounds(const struct vision_config *config, const struct picture_options *options,
                          struct pixel_bounds *bounds, ud_error *error) {
    const struct pixel_bounds own = options->video_frames ? config->video_pixels : config->image_pixels;
    if (options->mode || options->max_tiles)
        return FAIL(error, UD_ERR_INVALID,
                    "mode and max_tiles are for DeepSeek-OCR; Qwen3-VL takes min_pixels and max_pixels");
    bounds->max = options->max_pixels ? options->max_pixels : own.max;
    bounds->min = options->min_pixels ? options->min_pixels : MIN(own.min, bounds->max);
    if (bounds->max < 1 || bounds->max > own.max)
        return FAIL(error, UD_ERR_INVALID, "max_pixels is %lld, but must be from 1 to the model's %lld",
                    (long long)bounds->max, (long long)own.max);
    if (bounds->min < 1 || bounds->min > bounds->max)
        return FAIL(error, UD_ERR_INVALID, "min_pixels is %lld, but must be from 1 to max_pixels, %lld",
                    (long long)bounds->min, (long long)bounds->max);
    if (options->video_frames && config->max_frame_tokens) {
        const int64_t cap = (int64_t)config->max_frame_tokens * token_pixels(config) * token_pixels(config);
        const int64_t share = MIN(cap, bounds->max / options->video_frames);
        bounds->max = MAX(share, (int64_t)((double)bounds->min * 1.05)) * options->video_frames;
    }
    return true;
}

static bool plan_grid(const struct vision_config *config, const struct picture_options *options, int width,
                      int height, struct picture_plan *plan, ud_error *error) {
    const int factor = token_pixels(config), shortest = MIN(width, height);
    double sides[2] = {width, height}, tokens[2];
    struct pixel_bounds bounds;
    if (!choose_bounds(config, options, &bounds, error)) return false;
    for (int i = 0; options->video_frames && shortest < factor && i < 2; i++)
        sides[i] = floor(sides[i] * ((double)factor / shortest));
    if (fmax(sides[0], sides[1]) / fmin(sides[0], sides[1]) > MAX_ASPECT_RATIO)
        return FAIL(error, UD_ERR_INVALID,
                    "the image is %dx%d, but one side may be at most %d times the other; crop or pad it",
                    width, height, MAX_ASPECT_RATIO);
    smart_resize(factor, options->video_frames ? ROUND_UP(options->video_frames, config->frames) : 1, bounds,
                 sides, tokens);
    if (tokens[0] * tokens[1] > max_grid_tokens(config))
        return FAIL(
            error, UD_ERR_INVALID,
            "the image of %dx%d would take %.0f tokens, but the encoder has room for %d; lower min_pixels",
            width, height, tokens[0] * tokens[1], max_grid_tokens(config));
    plan->token_columns = (int)tokens[0];
    plan->token_rows = (int)tokens[1];
    plan->token_count = plan->token_columns * plan->token_rows;
    plan->width = plan->token_columns * factor;
    plan->height = plan->token_rows * factor;
    plan->video = options->video_frames > 0;
    return true;
}

/* ---- Either ---- */

bool picture_plan(const struct vision_config *config, const struct picture_options *options, int width,
                  int height, struct picture_plan *plan, ud_error *error) {
    *plan = (struct picture_plan){0};
    if (config->kind == VISION_NONE) return FAIL(error, UD_ERR_INVALID, "this model takes no images");
    return (config->kind == VISION_DEEPSEEK_OCR ? plan_page : plan_grid)(config, options, width, height, plan,
                                                                         error);
}

static bool cut_tiles(const struct vision_config *config, struct picture *picture, const struct image *source,
                      ud_error *error) {
    const struct picture_plan *plan = &picture->plan;
    const size_t line = (size_t)TILE_SIDE * IMAGE_CHANNELS;
    struct image page;
    if (!image_resize(&page, source, plan->tile_columns * TILE_SIDE, plan->tile_rows * TILE_SIDE, error))
        return false;
    for (int tile = 0; tile < plan->tile_columns * plan->tile_rows; tile++) {
        uint8_t *out = picture->pixels + picture_view(config, plan, tile).first_byte;
        const int left = tile % plan->tile_columns * TILE_SIDE, top = tile / plan->tile_columns * TILE_SIDE;
        for (int y = 0; y < TILE_SIDE; y++) memcpy(out + y * line, image_at(&page, left, top + y), line);
    }
    image_free(&page);
    return true;
}

static bool fit_frame(const struct vision_config *config, const struct picture_plan *plan,
                      const struct image *source, uint8_t *out, ud_error *error) {
    const uint8_t grey = (uint8_t)(config->image_scaling.mean[0] * UINT8_MAX);
    struct image fitted;
    if (plan->padded ? !image_pad(&fitted, source, plan->width, plan->height, grey, error)
                     : !image_resize(&fitted, source, plan->width, plan->height, error))
        return false;
    memcpy(out, fitted.pixels, image_bytes(&fitted));
    image_free(&fitted);
    return true;
}

struct picture *picture_new(const struct vision_config *config, const struct picture_plan *plan,
                            const struct image *frames, int frame_count, ud_error *error) {
    const struct view whole = picture_view(config, plan, picture_view_count(plan) - 1);
    struct picture *picture =
        allocate_zeroed(1, sizeof *picture + whole.first_byte + whole.bytes, "an image", error);
    if (!picture) return NULL;
    *picture = (struct picture){*plan, (uint8_t *)(picture + 1), whole.first_byte + whole.bytes};
    bool made = !plan->tile_rows || cut_tiles(config, picture, frames, error);
    for (int i = 0; made && i < whole.frames; i++)
        made = fit_frame(config, plan, &frames[MIN(i, frame_count - 1)],
                         picture->pixels + whole.first_byte + i * (whole.bytes / whole.frames), error);
    if (made) return picture;
    picture_free(picture);
    return NULL;
}

void picture_free(struct picture *picture) {
    free(picture);
}
