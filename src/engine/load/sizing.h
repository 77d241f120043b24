/* Chooses the sizes that the settings leave open, from the model and the device's memory. */
#pragma once

#include "device/fallback.h"
#include "engine/load/device_flags.h"
#include "engine/step.h"
#include "models/model.h"
#include "settings/settings.h"

/* All are those of one attention group. */
struct sizes {
    int rank;                /* in the world */
    size_t memory_of_others; /* of the host's free memory, what is left to its other ranks */
    int context_length;
    struct kv_layout kv;
    int pages;
    size_t page_bytes;
    double weight_bytes;    /* as they are kept */
    double available_bytes; /* where the pool is, before anything was loaded */
    int prefill_rows;
    struct step_bounds bounds;
};

/* Tells the device the model's type, from which the cache's follows. */
bool sizes_choose_types(struct kv_layout *layout, const struct settings *settings,
                        const struct model_facts *facts, struct device *device, ud_error *error);

/* The rest, once `rank`, `kv` and `memory_of_others` are set. Fails, before any weight is read, if the model
 * cannot fit. */
bool sizes_choose(struct sizes *sizes, const struct settings *settings, const struct model_config *config,
                  const struct model_facts *facts, const struct fallback *fallback, int threads,
                  ud_error *error);

/* To what another rank has chosen. */
void sizes_lower(struct sizes *sizes, int pages, int prefill_rows);
