/* The public functions that need no engine. */
#include "engine/options.h"

#include <stdlib.h>

#include "engine/internal.h"

const char *ud_version(void) {
    return UPDRAFT_VERSION;
}

void ud_free(const void *memory) {
    free((void *)memory);
}

ud_options *ud_options_new(void) {
    ud_error error;
    ud_options *options = allocate_zeroed(1, sizeof *options, "options", &error);
    if (options && settings_init(&options->settings, &error)) return options;
    ud_options_free(options);
    return NULL;
}

void ud_options_free(ud_options *options) {
    if (options) settings_free(&options->settings);
    free(options);
}

bool ud_options_set(ud_options *options, const char *name, const char *value, ud_error *error) {
    return settings_set(&options->settings, name, value, error);
}

bool ud_options_read_environment(ud_options *options, char *const *environment, ud_error *error) {
    return settings_read_environment(&options->settings, environment, error);
}

ud_engine *ud_engine_open(const ud_options *options, ud_error *error) {
    settings_log_inert(&options->settings);
    struct settings settings = options->settings;
    settings.hub.cancelled = &options->cancelled;
    ud_engine *engine = engine_open(&settings, error);
    if (engine) engine->settings.hub.cancelled = NULL;
    return engine;
}

void ud_options_cancel(ud_options *options) {
    options->cancelled = true;
}
