#include "checkpoint/quant/method.h"

enum { MAX_GROUPS = 1 << 16 };

bool method_screen_keys(struct config_fields *fields, const char *const *inert_keys, ud_error *error) {
    for (const char *const *key = inert_keys; *key; key++) config_value(fields, *key);
    const char *key;
    json_t *value;
    json_object_foreach(fields->unread, key, value) {
        if (!config_is_switched_off(value, 0))
            return FAIL_KEY(fields, key, error, UD_ERR_UNSUPPORTED,
                            "Updraft does not support that key; use a release without it, or delete it if it "
                            "only describes the calibration");
    }
    return true;
}

bool method_read_group_size(struct config_fields *fields, const char *key, struct recipe *recipe,
                            ud_error *error) {
    if (!config_int(fields, key, -1, MAX_QUANT_BLOCK, &recipe->block_columns, error)) return false;
    recipe->block_columns = MAX(recipe->block_columns, 0);
    return true;
}

bool method_read_block(struct config_fields *fields, const char *key, struct recipe *recipe,
                       ud_error *error) {
    const json_t *sizes = config_value(fields, key), *rows = json_array_get(sizes, 0),
                 *columns = json_array_get(sizes, 1);
    if (json_array_size(sizes) != 2 || !config_is_int(rows, 1, MAX_QUANT_BLOCK) ||
        !config_is_int(columns, 1, MAX_QUANT_BLOCK))
        return FAIL_KEY(fields, key, error, UD_ERR_INVALID, "must be a list of two sizes from 1 to %d",
                        MAX_QUANT_BLOCK);
    recipe->block_rows = (int)json_number_value(rows);
    recipe->block_columns = (int)json_number_value(columns);
    return true;
}

bool method_allocate_groups(struct method_config *config, size_t count, ud_error *error) {
    if (count > MAX_GROUPS)
        return FAIL(error, UD_ERR_UNSUPPORTED,
                    "there are %zu groups of layers, but at most %d are supported; join some", count,
                    MAX_GROUPS);
    config->groups = allocate_zeroed(MAX(count, 1), sizeof *config->groups, "the quantization config", error);
    config->group_count = config->groups ? count : 0;
    return config->groups != NULL;
}
