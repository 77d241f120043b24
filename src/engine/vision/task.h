/* A slice of an encoder's work, as the engine thread plans it into a step and the runner carries it out. */
#pragma once

#include "engine/vision/features.h"
#include "models/vision/encoder.h"

struct encoding_task {
    ud_generation *generation; /* a reference, which keeps the picture and its features; NULL for no task */
    const struct picture *picture;
    struct features *features;
    int view;
    struct encoder_slice slice;
    ud_error outcome;
};
