/* The one name that the CUDA module exports. */
#pragma once

#include "device/device.h"

/* The module shares the library's internal types, so both must come from one build. */
#define CUDA_BUILD_MARK                                                                                      \
    { UPDRAFT_VERSION, sizeof(struct device_ops) }

struct cuda_entry {
    struct build_mark {
        const char *version;
        size_t table_bytes;
    } mark;
    struct device *(*open)(const struct device_options *options, ud_error *error);
    void (*describe)(struct buffer *text);
};
