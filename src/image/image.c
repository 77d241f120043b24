#include "image/image.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

bool image_new(struct image *image, int width, int height, ud_error *error) {
    assert(width > 0 && height > 0);
    uint8_t *pixels = allocate_zeroed((size_t)width * height, IMAGE_CHANNELS, "an image", error);
    *image = pixels ? (struct image){width, height, pixels} : (struct image){0};
    return pixels;
}

void image_free(struct image *image) {
    free(image->pixels);
    *image = (struct image){0};
}

/* Python's round(), which takes a tie to the even side. */
static int rounded(double value) {
    return (int)nearbyint(value);
}

bool image_pad(struct image *padded, const struct image *source, int width, int height, uint8_t grey,
               ud_error *error) {
    const double own = (double)source->width / source->height, wanted = (double)width / height;
    /* Pillow fails where a side rounds to nothing. */
    const int fit_width = own < wanted ? MAX(rounded(own * height), 1) : width;
    const int fit_height =
        own > wanted ? MAX(rounded((double)source->height / source->width * width), 1) : height;

    struct image fitted;
    *padded = (struct image){0};
    const bool made = image_resize(&fitted, source, fit_width, fit_height, error) &&
                      image_new(padded, width, height, error);
    if (made) {
        const int left = rounded((width - fit_width) * 0.5), top = rounded((height - fit_height) * 0.5);
        memset(padded->pixels, grey, image_bytes(padded));
        for (int y = 0; y < fit_height; y++)
            memcpy(image_at(padded, left, top + y), image_at(&fitted, 0, y),
                   (size_t)fit_width * IMAGE_CHANNELS);
    }
    image_free(&fitted);
    return made;
}
