/* NVIDIA cards. The back end is a module, so that the program needs neither CUDA nor a driver. */
#pragma once

#include "device/device.h"

/* Fails with UD_ERR_NOT_FOUND if the machine has no driver or no card. */
struct device *cuda_open(const struct device_options *options, ud_error *error);
void cuda_describe(const struct device_options *options, struct buffer *text);
