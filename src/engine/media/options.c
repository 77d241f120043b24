#include <ctype.h>
#include <math.h>
#include <string.h>

#include "engine/media/internal.h"
#include "engine/sized_struct.h"

static const double MIN_FPS = 1e-3;

static bool read_count(const char *key, const json_t *value, int32_t *count, ud_error *error) {
    const double number = json_number_value(value);
    if (number < 1 || number > INT32_MAX || number != trunc(number))
        return FAIL(error, UD_ERR_INVALID, "%s must be an integer from 1 to %d", key, INT32_MAX);
    *count = (int32_t)number;
    return true;
}

static bool read_member(ud_image_options *options, const char *key, const json_t *value, ud_error *error) {
    if (strcmp(key, "max_tiles") == 0) return read_count(key, value, &options->max_tiles, error);
    if (strcmp(key, "min_pixels") == 0) return read_count(key, value, &options->min_pixels, error);
    if (strcmp(key, "max_pixels") == 0) return read_count(key, value, &options->max_pixels, error);
    if (strcmp(key, "image_mode") == 0)
        return (options->image_mode = json_string_value(value)) ||
               FAIL(error, UD_ERR_INVALID, "image_mode must be a string");
    if (strcmp(key, "fps") == 0)
        return (options->fps = json_number_value(value)) >= MIN_FPS ||
               FAIL(error, UD_ERR_INVALID, "fps must be a number, %g or more", MIN_FPS);
    return FAIL(error, UD_ERR_INVALID,
                "the key '%.40s' is none of image_mode, max_tiles, min_pixels, max_pixels and fps", key);
}

bool image_options_from_json(ud_image_options *options, json_t *object, ud_error *error) {
    *options = (ud_image_options)UD_IMAGE_OPTIONS_INIT;
    if (object && !json_is_object(object)) return FAIL(error, UD_ERR_INVALID, "it must be an object");
    const char *key;
    json_t *value;
    json_object_foreach(object, key, value) {
        if (!json_is_null(value) && !read_member(options, key, value, error)) return false;
    }
    return true;
}

bool image_options_resolve(ud_image_options *options, const ud_image_options *given,
                           const ud_image_options *defaults, ud_error *error) {
    static const struct sized_struct kind = {"ud_image_options", "UD_IMAGE_OPTIONS_INIT",
                                             offsetof(ud_image_options, fps) + sizeof(double),
                                             sizeof(ud_image_options)};
    *options = (ud_image_options)UD_IMAGE_OPTIONS_INIT;
    if (given && !sized_struct_read(&kind, options, given, error)) return false;
    if (!options->image_mode) options->image_mode = defaults->image_mode;
    if (!options->max_tiles) options->max_tiles = defaults->max_tiles;
    if (!options->max_pixels) options->max_pixels = defaults->max_pixels;
    if (!options->min_pixels)
        options->min_pixels =
            MIN(defaults->min_pixels, options->max_pixels ? options->max_pixels : INT32_MAX);
    if (options->fps == 0) options->fps = defaults->fps;
    return options->fps == 0 || options->fps >= MIN_FPS ||
           FAIL(error, UD_ERR_INVALID, "fps is %g, but must be %g or more", options->fps, MIN_FPS);
}

/* Callers bound each frame, and the processor a whole video. */
static int64_t total_pixels(int32_t each, int frames, const struct vision_config *config) {
    return frames ? MIN((int64_t)each * ROUND_UP(frames, config->frames), config->video_pixels.max) : each;
}

bool image_options_plan(const ud_image_options *options, const struct vision_config *config, int width,
                        int height, int frames, struct picture_plan *plan, ud_error *error) {
    if (options->fps != 0 && config->video_token < 0)
        return FAIL(error, UD_ERR_INVALID, "fps is for video, which the model does not take");
    char mode[32] = "";
    for (size_t i = 0; options->image_mode && options->image_mode[i] && i + 1 < sizeof mode; i++)
        mode[i] = (char)tolower((unsigned char)options->image_mode[i]);
    const struct picture_options own = {.mode = options->image_mode ? mode : NULL,
                                        .max_tiles = options->max_tiles,
                                        .min_pixels = total_pixels(options->min_pixels, frames, config),
                                        .max_pixels = total_pixels(options->max_pixels, frames, config),
                                        .video_frames = frames};
    return picture_plan(config, &own, width, height, plan, error);
}

bool media_check_defaults(const struct request_defaults *defaults, enum media_kind kind, ud_error *error) {
    const struct vision_config *config = defaults->vision;
    struct picture_plan plan;
    if (config->kind == VISION_NONE || (kind == MEDIA_VIDEO && config->video_token < 0)) return true;
    return image_options_plan(&defaults->options[kind], config, 1, 1,
                              kind == MEDIA_VIDEO ? config->frames : 0, &plan, error);
}
