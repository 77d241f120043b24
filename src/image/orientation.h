/* Cameras store the sensor's rows, and note which way was up. */
#pragma once

#include "image/decode.h"

/* From 1 to 8. Notes that are missing or broken give 1, which is upright. */
int orientation_read(const struct image_notes *notes);

static inline bool orientation_swaps_sides(int orientation) {
    return orientation >= 5;
}

/* Replaces the image. On failure it is freed. */
bool orientation_apply(int orientation, struct image *image, ud_error *error);
