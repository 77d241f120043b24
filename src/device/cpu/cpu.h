#pragma once

#include "device/device.h"

struct device *cpu_open(const struct device_options *options, ud_error *error);
