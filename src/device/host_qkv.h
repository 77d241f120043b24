/* split_qkv on a caller's arrays, with the CPU's kernels. */
#pragma once

#include "device/device.h"
#include "updraft/qkv.h"

/* The device is a CPU, and the arrays have been checked. */
bool host_split_qkv(struct device *device, const ud_qkv *qkv, ud_error *error);
