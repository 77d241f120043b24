/* What passes between the loader's two stages: loader.c notes these, and loader_device.c carries them out. */
#pragma once

#include "layers/loader.h"

struct pending_load {
    struct sliced_spec spec; /* a vector is its first weight */
    enum dtype dtype;
    struct device_vector **vector;
    struct device_matrix **matrix;
    bool elsewhere; /* only other ranks load it */
};
