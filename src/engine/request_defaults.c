#include "engine/request_defaults.h"

#include <stdlib.h>
#include <string.h>

#include "engine/media.h"

const char *const media_kind_names[MEDIA_KINDS] = {"image", "video"};

static bool read_whitelist(struct request_defaults *defaults, const json_t *list, int vocab_size,
                           ud_error *error) {
    defaults->whitelist_count = list ? 0 : -1;
    if (json_array_size(list) > MAX_WHITELIST)
        return FAIL(error, UD_ERR_INVALID, "--no-repeat-whitelist-token-ids may have at most %d ids",
                    MAX_WHITELIST);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *text = json_string_value(json_array_get(list, i));
        if (strcmp(text, "none") == 0) continue;
        char *end;
        const long token = strtol(text, &end, 10);
        if (*end || token < 0 || token >= vocab_size)
            return FAIL(
                error, UD_ERR_INVALID,
                "--no-repeat-whitelist-token-ids has '%.40s', but takes none, or ids from 0 to %d with "
                "spaces between",
                text, vocab_size - 1);
        defaults->whitelist[defaults->whitelist_count++] = (int32_t)token;
    }
    return true;
}

/* SGLang has a third kind, audio, of which no prompt here can hold any. */
static bool check_kinds(const char *flag, json_t *by_kind, ud_error *error) {
    const char *key;
    json_t *value;
    json_object_foreach(by_kind, key, value) {
        if (strcmp(key, "image") != 0 && strcmp(key, "video") != 0 && strcmp(key, "audio") != 0)
            return FAIL(error, UD_ERR_INVALID, "--%s has the key '%.40s', but takes image and video", flag,
                        key);
    }
    return true;
}

static bool read_kind(struct request_defaults *defaults, const struct media_settings *media,
                      enum media_kind kind, ud_error *error) {
    const char *name = media_kind_names[kind];
    const json_t *most = json_object_get(media->limits, name);
    if (most && (!json_is_integer(most) || json_integer_value(most) < 0))
        return FAIL(error, UD_ERR_INVALID, "--limit-mm-data-per-request: %s must be an integer, 0 or more",
                    name);
    defaults->most[kind] = most ? (size_t)json_integer_value(most) : SIZE_MAX;

    ud_image_options *options = &defaults->options[kind];
    if (!image_options_from_json(options, json_object_get(media->process_config, name), error))
        return FAIL_IN(error, "--mm-process-config: %s", name);
    if (kind == MEDIA_IMAGE && media->image_mode) options->image_mode = media->image_mode;
    return media_check_defaults(defaults, kind, error) ||
           FAIL_IN(error, "%s",
                   options->image_mode == media->image_mode && media->image_mode ? "--image-mode"
                                                                                 : "--mm-process-config");
}

bool request_defaults_init(struct request_defaults *defaults, const struct settings *settings,
                           const struct model_config *config, ud_error *error) {
    const struct media_settings *media = &settings->media;
    const struct no_repeat_settings *rule = &settings->no_repeat;
    *defaults = (struct request_defaults){.vision = &config->vision,
                                          .max_image_pixels = media->max_pixels,
                                          .ngram_size = (int32_t)rule->ngram_size,
                                          .window_size = (int32_t)rule->window_size};
    if (rule->window_size < rule->ngram_size)
        return FAIL(error, UD_ERR_INVALID,
                    "--no-repeat-window-size is %d, but must be at least --no-repeat-ngram-size, %d",
                    defaults->window_size, defaults->ngram_size);
    return read_whitelist(defaults, rule->whitelist, config->vocab_size, error) &&
           check_kinds("limit-mm-data-per-request", media->limits, error) &&
           check_kinds("mm-process-config", media->process_config, error) &&
           read_kind(defaults, media, MEDIA_IMAGE, error) && read_kind(defaults, media, MEDIA_VIDEO, error);
}
