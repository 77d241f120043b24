/* Chooses the sizes that the settings leave open, from the model and the device's memory. */
#pragma once

#include "engine/step.h"
#include "models/model.h"
#include "settings/settings.h"

struct sizes {
    int context_length;
    struct kv_layout kv;
    int pages;
    size_t page_bytes;
    int prefill_rows;
    struct step_bounds bounds;
};

/* Fails, before any weight is read, if the model cannot fit. */
bool sizes_choose(struct sizes *sizes, const struct settings *settings, const struct model_config *config,
                  const struct model_facts *facts, const struct device *device, int threads, ud_error *error);

struct device_options device_options_of(const struct settings *settings, struct thread_pool *pool,
                                        const struct logger *logger);

/* The type that --dtype or --kv-cache-dtype names, or DTYPE_COUNT for "auto". */
enum dtype dtype_setting(const char *name);
