/* What the settings say of the device, its threads and its types. */
#pragma once

#include "device/device.h"
#include "settings/settings.h"

struct device_options device_options_of(const struct settings *settings, struct thread_pool *pool,
                                        const struct logger *logger);

/* What --threads says, or else what the machine allows. */
int threads_setting(const struct settings *settings);

/* The type that --dtype or --kv-cache-dtype names, or DTYPE_COUNT for "auto". */
enum dtype dtype_setting(const char *name);
