/* PNG, JPEG and WebP files as upright RGB images. A file is opened first, which takes no large memory, so
 * that its size can be judged before it is decoded. */
#pragma once

#include "image/image.h"

/* Spans of the file, or empty. */
struct image_notes {
    ud_text exif, xmp;
};

enum pixel_layout { PIXELS_RGB, PIXELS_RGBA, PIXELS_INVERTED_CMYK };

/* The pixels as the file stores them. */
struct raster {
    int width, height;
    enum pixel_layout layout;
};

struct image_file {
    int width, height; /* once it is upright */

    ud_text bytes; /* the caller's */
    const struct image_format *format;
    struct raster raster;
    int orientation; /* EXIF's, from 1 to 8 */
};

/* Whether the bytes begin as a PNG, JPEG or WebP file does. */
bool image_format_is_known(ud_text bytes);

/* Needs no freeing. An image of more than `max_pixels` is refused. */
bool image_file_open(struct image_file *file, ud_text bytes, int64_t max_pixels, ud_error *error);

/* What is transparent is laid on white. Of an animation, this is the first frame. A large image is searched
 * for damage before memory is taken for it. */
bool image_file_decode(const struct image_file *file, struct image *image, ud_error *error);
