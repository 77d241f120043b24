/* What the benchmark needs of the public runner. */
#pragma once

#include "device/device.h"
#include "updraft/experts.h"

struct thread_pool *compute_pool(const ud_compute *compute);
struct device *experts_device(const ud_experts *experts);
