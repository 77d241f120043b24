/* preprocessor_config.json and video_preprocessor_config.json, or processor_config.json, which holds
 * DeepSeek-OCR's settings, and since transformers 5 both of Qwen's. */
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json_file.h"
#include "checkpoint/vision/readers.h"

enum { MAX_PIXELS = 1 << 30, MAX_FRAME_TOKENS = 1 << 20 };

typedef bool processor_reader(struct vision_config *vision, struct config_fields *fields,
                              struct buffer *unknown, ud_error *error);

static bool read_channels(struct config_fields *fields, const char *key, double min, float values[3],
                          ud_error *error) {
    const json_t *given = config_value(fields, key);
    for (size_t i = 0; given && i < 3; i++) {
        const json_t *value = json_array_size(given) == 3 ? json_array_get(given, i) : given;
        values[i] = (float)json_number_value(value);
        if (!json_is_number(value) || values[i] < min || values[i] > 1)
            return FAIL_KEY(fields, key, error, UD_ERR_INVALID,
                            "must be a number from %g to 1, or a list of three", min);
    }
    return true;
}

static bool read_scaling(struct config_fields *fields, const char *switch_key, struct pixel_scaling *scaling,
                         ud_error *error) {
    bool rescales = true, normalizes = true;
    double scale = scaling->scale;
    if (!config_bool(fields, "do_rescale", &rescales, error) ||
        !config_bool(fields, switch_key, &normalizes, error) ||
        !config_real(fields, "rescale_factor", 1e-6, 1, &scale, error) ||
        !read_channels(fields, "image_mean", 0, scaling->mean, error) ||
        !read_channels(fields, "image_std", 1e-3, scaling->deviation, error))
        return false;
    if (!normalizes) *scaling = (struct pixel_scaling){.deviation = {1, 1, 1}};
    scaling->scale = rescales ? (float)scale : 1;
    return true;
}

static bool check_repeated(struct config_fields *fields, const char *key, int wanted, ud_error *error) {
    return config_check_size(fields, key, wanted, "the encoder's", error);
}

/* The two "edges" are areas. The older keys take their place where both are given. */
static bool read_bounds(struct config_fields *fields, struct pixel_bounds *bounds, ud_error *error) {
    struct config_fields size;
    int min = (int)bounds->min, max = (int)bounds->max;
    bool read = config_open_nested(fields, "size", &size, error) &&
                config_int(&size, "shortest_edge", 1, MAX_PIXELS, &min, error) &&
                config_int(&size, "longest_edge", 1, MAX_PIXELS, &max, error);
    struct config_fields *const places[] = {&size, fields};
    for (size_t i = 0; i < COUNT_OF(places); i++)
        read = read && config_int(places[i], "min_pixels", 1, MAX_PIXELS, &min, error) &&
               config_int(places[i], "max_pixels", 1, MAX_PIXELS, &max, error);
    config_fields_close(&size);
    *bounds = (struct pixel_bounds){min, max};
    return read && (min <= max ||
                    FAIL(error, UD_ERR_INVALID, "the least area, %d, is above the greatest, %d", min, max));
}

static bool finish_qwen(const struct vision_config *vision, struct config_fields *fields,
                        struct buffer *unknown, ud_error *error) {
    /* clang-format off */
    static const struct fixed_key fixed[] = {
        {"do_resize", "true"}, {"resample", "3"}, {"do_center_crop", "false"}, {"do_pad", "false"},
        {"processor_class", NULL}, {"image_processor_type", NULL}, {"video_processor_type", NULL},
        {"do_convert_rgb", NULL}, {"crop_size", NULL}, {"pad_size", NULL}, {"default_to_square", NULL},
        {"data_format", NULL}, {"input_data_format", NULL}, {"device", NULL}, {"disable_grouping", NULL},
        {"return_tensors", NULL}, {"return_metadata", NULL}, {"video_metadata", NULL},
        /* A video comes as its frames, all of which are used. */
        {"do_sample_frames", NULL}, {"fps", NULL}, {"num_frames", NULL}, {"min_frames", NULL}, {"max_frames", NULL},
        {0}};
    /* clang-format on */
    return check_repeated(fields, "patch_size", vision->patch_size, error) &&
           check_repeated(fields, "merge_size", vision->merge_size, error) &&
           check_repeated(fields, "temporal_patch_size", vision->frames, error) &&
           config_finish_nested(fields, fixed, unknown, error);
}

static bool read_qwen_images(struct vision_config *vision, struct config_fields *fields,
                             struct buffer *unknown, ud_error *error) {
    return read_scaling(fields, "do_normalize", &vision->image_scaling, error) &&
           read_bounds(fields, &vision->image_pixels, error) && finish_qwen(vision, fields, unknown, error);
}

static bool read_qwen_videos(struct vision_config *vision, struct config_fields *fields,
                             struct buffer *unknown, ud_error *error) {
    bool capped = false;
    int tokens = 768;
    const bool read = read_scaling(fields, "do_normalize", &vision->video_scaling, error) &&
                      read_bounds(fields, &vision->video_pixels, error) &&
                      config_bool(fields, "cap_pixels_per_frame", &capped, error) &&
                      config_int(fields, "max_video_tokens", 1, MAX_FRAME_TOKENS, &tokens, error);
    vision->max_frame_tokens = capped ? tokens : 0;
    return read && finish_qwen(vision, fields, unknown, error);
}

static bool read_qwen_both(struct vision_config *vision, struct config_fields *fields, struct buffer *unknown,
                           ud_error *error) {
    static const struct fixed_key inert[] = {{"processor_class", NULL}, {0}};
    struct config_fields images = {0}, videos = {0};
    const bool read = config_open_nested(fields, "image_processor", &images, error) &&
                      config_open_nested(fields, "video_processor", &videos, error) &&
                      (!images.object || read_qwen_images(vision, &images, unknown, error)) &&
                      (!videos.object || read_qwen_videos(vision, &videos, unknown, error)) &&
                      config_finish_nested(fields, inert, unknown, error);
    config_fields_close(&images);
    config_fields_close(&videos);
    return read;
}

static bool read_deepseek(struct vision_config *vision, struct config_fields *fields, struct buffer *unknown,
                          ud_error *error) {
    /* clang-format off */
    static const struct fixed_key inert[] = {
        {"processor_class", NULL}, {"candidate_resolutions", NULL}, {"image_token", NULL}, {"pad_token", NULL},
        {"add_special_token", NULL}, {"sft_format", NULL}, {"mask_prompt", NULL}, {"ignore_id", NULL}, {0}};
    /* clang-format on */
    return read_scaling(fields, "normalize", &vision->image_scaling, error) &&
           check_repeated(fields, "patch_size", vision->patch_size, error) &&
           check_repeated(fields, "downsample_ratio", vision->merge_size, error) &&
           config_finish_nested(fields, inert, unknown, error);
}

static bool load_file(struct vision_config *vision, const char *path, processor_reader *reader,
                      const struct logger *logger, ud_error *error) {
    json_t *root = json_file_load(path, error);
    if (!root) return false;
    struct config_fields fields;
    struct buffer unknown = {0};
    const bool read =
        config_fields_open(&fields, root, NULL, error) && reader(vision, &fields, &unknown, error);
    if (!read)
        error_prefix(error, "%s", path);
    else if (unknown.length)
        log_line(logger, LOG_WARNING, "%s: ignoring unknown keys: %s", path, buffer_string(&unknown));
    buffer_free(&unknown);
    config_fields_close(&fields);
    json_decref(root);
    return read;
}

bool vision_config_load_processor(struct vision_config *vision, const char *folder,
                                  const struct logger *logger, ud_error *error) {
    static const struct {
        enum vision_kind kind;
        const char *name;
        processor_reader *reader;
    } files[] = {
        {VISION_QWEN3_VL, "preprocessor_config.json", read_qwen_images},
        {VISION_QWEN3_VL, "video_preprocessor_config.json", read_qwen_videos},
        {VISION_QWEN3_VL, "processor_config.json", read_qwen_both},
        {VISION_DEEPSEEK_OCR, "processor_config.json", read_deepseek},
    };
    bool read = true;
    for (size_t i = 0; read && i < COUNT_OF(files); i++) {
        if (files[i].kind != vision->kind) continue;
        char *path = path_join(folder, files[i].name);
        bool found;
        read = path ? path_find(path, &found, error) &&
                          (!found || load_file(vision, path, files[i].reader, logger, error))
                    : FAIL_MEMORY(error, "a path");
        free(path);
    }
    return read;
}
