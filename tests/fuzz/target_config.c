/* config.json and the files beside it, with --json-model-override-args. */
#include "fuzz/model_checks.h"

bool fuzz_config(const struct input *input, ud_error *error) {
    scratch_write_parts(input, (const char *const[]){"config.json", "generation_config.json",
                                                     "preprocessor_config.json", "processor_config.json",
                                                     "video_preprocessor_config.json", NULL});
    json_t *overrides = input_json(input, "overrides"), *untouched = json_deep_copy(overrides);
    struct model_config config;
    bool ok = checked(model_config_load(&config, scratch_folder(),
                                        json_is_object(overrides) ? overrides : NULL, NULL, error),
                      error);
    CHECK(!overrides || json_equal(overrides, untouched));
    if (ok) check_config(&config);
    if (ok && is_small(&config)) ok = check_model(&config, checkpoint_open_dummy(config.dtype, error), error);
    model_config_free(&config);
    json_decref(overrides);
    json_decref(untouched);
    return ok;
}
