/* The devices that this program has. */
#include <string.h>

#include "device/cpu/cpu.h"

static const struct {
    const char *name;
    struct device *(*open)(const struct device_options *options, ud_error *error);
} back_ends[] = {
    {"cpu", cpu_open},
};

struct device *device_open(const struct device_options *options, ud_error *error) {
    for (size_t i = 0; i < COUNT_OF(back_ends); i++)
        if (!options->name || strcmp(options->name, back_ends[i].name) == 0)
            return back_ends[i].open(options, error);
    error_set(error, UD_ERR_UNSUPPORTED, "--device %s is not built into this program; leave the flag out",
              options->name);
    return NULL;
}
