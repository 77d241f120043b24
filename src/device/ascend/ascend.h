/* Huawei's Ascend NPUs, through CANN's aclnn operators. */
#pragma once

#include "device/device.h"

/* UD_ERR_NOT_FOUND means that CANN is not installed. */
struct device *ascend_open(const struct device_options *options, ud_error *error);

void ascend_describe(const struct device_options *options, struct buffer *text);
