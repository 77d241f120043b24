/* Pictures in memory, and the few operations that the models' processors need. Each gives the bytes that
 * Pillow gives, since the models were trained on those. */
#pragma once

#include "base/error.h"

enum { IMAGE_CHANNELS = 3 };

/* Rows from the top, without padding, of red, green and blue. {0} is no image. */
struct image {
    int width, height;
    uint8_t *pixels;
};

static inline size_t image_bytes(const struct image *image) {
    return (size_t)image->width * image->height * IMAGE_CHANNELS;
}

static inline uint8_t *image_at(const struct image *image, int x, int y) {
    return image->pixels + ((size_t)y * image->width + x) * IMAGE_CHANNELS;
}

/* A function that makes an image takes sides of at least 1, and leaves {0} on failure. A new one is black. */
bool image_new(struct image *image, int width, int height, ud_error *error);
void image_free(struct image *image);

/* Image.resize with BICUBIC. */
bool image_resize(struct image *resized, const struct image *source, int width, int height, ud_error *error);

/* ImageOps.pad with BICUBIC: as large as fits with its proportions kept, centred on a grey. */
bool image_pad(struct image *padded, const struct image *source, int width, int height, uint8_t grey,
               ud_error *error);
