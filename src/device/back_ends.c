/* The devices that this program has. */
#include <string.h>

#include "device/ascend/ascend.h"
#include "device/cpu/cpu.h"
#include "device/cuda/cuda.h"
#include "device/host.h"

/* In the order of detection. */
static const struct back_end {
    const char *name;
    struct device *(*open)(const struct device_options *options, ud_error *error);
    void (*describe)(const struct device_options *options, struct buffer *text);
} back_ends[] = {
    {"npu", ascend_open, ascend_describe},
    {"cuda", cuda_open, cuda_describe},
    {HOST_DEVICE, cpu_open, NULL},
};

/* An accelerator whose software is installed but does not start is worth a warning. A flag that is wrong for
 * it is an error: whoever gave it did not mean the CPU. */
static struct device *detect(const struct device_options *options, ud_error *error) {
    for (const struct back_end *back_end = back_ends;; back_end++) {
        ud_error reason;
        if (back_end == back_ends + COUNT_OF(back_ends) - 1) return back_end->open(options, error);
        struct device *device = back_end->open(options, &reason);
        if (!device && reason.status == UD_ERR_INVALID) *error = reason;
        if (device || reason.status == UD_ERR_INVALID) return device;
        if (reason.status != UD_ERR_NOT_FOUND)
            log_line(options->logger, LOG_WARNING, "not using --device %s: %s", back_end->name,
                     reason.message);
    }
}

struct device *device_open(const struct device_options *options, ud_error *error) {
    if (!options->name) return detect(options, error);
    for (size_t i = 0; i < COUNT_OF(back_ends); i++)
        if (strcmp(options->name, back_ends[i].name) == 0) return back_ends[i].open(options, error);
    error_set(error, UD_ERR_UNSUPPORTED, "--device %s is not built into this program; leave the flag out",
              options->name);
    return NULL;
}

void device_describe_all(const struct device_options *options, struct buffer *text) {
    for (size_t i = 0; i < COUNT_OF(back_ends); i++) {
        if (!back_ends[i].describe) continue;
        buffer_printf(text, "%s:\n", back_ends[i].name);
        back_ends[i].describe(options, text);
    }
}
