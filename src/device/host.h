/* The device that every machine has, for those who need it whichever one runs the model. */
#pragma once

#include <string.h>

#include "device/device.h"

#define HOST_DEVICE "cpu"

static inline bool device_is_host(const struct device *device) {
    return strcmp(device->name, HOST_DEVICE) == 0;
}
