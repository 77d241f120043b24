/* A command line, with an argument on each line, and a YAML file. */
#include "base/file.h"
#include "fuzz/fuzz.h"
#include "settings/arguments.h"
#include "settings/packing.h"

enum { MAX_ARGUMENTS = 256 };

static bool read_flags(struct settings *settings, const struct input *input, ud_error *error) {
    const ud_text lines = input_part(input, "arguments"), yaml = input_part(input, "config.yaml");
    char *copy = lines.data ? strdup(lines.data) : NULL, *rest = copy, *arguments[MAX_ARGUMENTS + 1] = {0};
    for (size_t i = 0; rest && i < MAX_ARGUMENTS; i++) arguments[i] = strsep(&rest, "\n");
    if (yaml.data) scratch_write("config.yaml", yaml);
    char *path = path_join(scratch_folder(), "config.yaml");

    const struct flag_set set = settings_flags(settings);
    json_t *values = arguments_parse(&set, 1, "model-path", arguments, error);
    const bool ok = values && arguments_assign(&set, 1, values, error) &&
                    (!yaml.data || config_file_assign(&set, 1, path, values, error));
    json_decref(values);
    free(path);
    free(copy);
    return checked(ok, error);
}

/* Another rank ends up with the same settings. */
static void check_packing(const struct settings *settings) {
    struct settings unpacked;
    struct buffer sent = {0}, again = {0};
    ud_error error = {0};
    CHECK(settings_init(&unpacked, &error));
    if (checked(settings_pack(settings, true, &sent, &error), &error)) {
        CHECK(settings_unpack(&unpacked, &sent, &error) && settings_pack(&unpacked, true, &again, &error));
        CHECK(buffers_equal(&sent, &again));
    }
    buffer_free(&sent);
    buffer_free(&again);
    settings_free(&unpacked);
}

/* /server_info can be written, and a key has no part in it. */
static void check_description(const struct settings *settings) {
    struct settings keyed;
    ud_error error;
    CHECK(settings_copy(&keyed, settings, &error) && settings_set(&keyed, "api-key", "another key", &error));
    json_t *plain = settings_to_json(settings), *with_key = settings_to_json(&keyed);
    CHECK(json_equal(plain, with_key) && json_dumpb(plain, NULL, 0, 0) > 0);
    json_decref(plain);
    json_decref(with_key);
    settings_free(&keyed);
}

bool fuzz_flags(const struct input *input, ud_error *error) {
    struct settings settings;
    CHECK(settings_init(&settings, error));
    const bool ok = read_flags(&settings, input, error) && checked(settings_check(&settings, error), error);
    if (ok) {
        check_packing(&settings);
        check_description(&settings);
    }
    settings_free(&settings);
    return ok;
}
