/* Bicubic resizing in two passes, each in fixed point and rounded to bytes. The order of the passes, the
 * precision of the weights and every rounding are part of the result, and are Pillow's. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "image/image.h"

enum { WEIGHT_BITS = 22, HALF = 1 << (WEIGHT_BITS - 1), CUBIC_RADIUS = 2, STRIP = 512 };

/* For each position along one axis of the result, the run of the source that it mixes. */
struct filter {
    int stride; /* weights kept for each */
    int *first, *count;
    int32_t *weights;
};

/* Keys' kernel, with a = -0.5. */
static double cubic(double distance) {
    const double x = fabs(distance);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

static void filter_free(struct filter *filter) {
    free(filter->first);
    free(filter->count);
    free(filter->weights);
}

static bool filter_init(struct filter *filter, int from, int to, ud_error *error) {
    const double step = (double)(float)from / to, stretch = MAX(step, 1), radius = CUBIC_RADIUS * stretch;
    const double squeeze = 1 / stretch;
    *filter = (struct filter){.stride = 2 * (int)ceil(radius) + 1};
    if (!(filter->first = allocate_zeroed(to, sizeof(int), "resizing", error)) ||
        !(filter->count = allocate_zeroed(to, sizeof(int), "resizing", error)) ||
        !(filter->weights = allocate_zeroed((size_t)to * filter->stride, sizeof(int32_t), "resizing", error)))
        return false;

    for (int i = 0; i < to; i++) {
        const double centre = (i + 0.5) * step;
        const int first = filter->first[i] = MAX((int)(centre - radius + 0.5), 0);
        const int count = filter->count[i] = MIN((int)(centre + radius + 0.5), from) - first;
        double total = 0;
        for (int k = 0; k < count; k++) total += cubic((first + k - centre + 0.5) * squeeze);
        for (int k = 0; k < count; k++) {
            const double weight = cubic((first + k - centre + 0.5) * squeeze) / total;
            filter->weights[(size_t)i * filter->stride + k] =
                (int32_t)(weight * (1 << WEIGHT_BITS) + copysign(0.5, weight));
        }
    }
    return true;
}

static inline uint8_t to_byte(int32_t sum) {
    const int32_t value = (sum + HALF) >> WEIGHT_BITS;
    return (uint8_t)MIN(MAX(value, 0), 255);
}

static void mix_columns(const struct image *out, const struct image *in, const struct filter *filter) {
    for (int y = 0; y < out->height; y++)
        for (int x = 0; x < out->width; x++) {
            const int32_t *weights = filter->weights + (size_t)x * filter->stride;
            const uint8_t *pixel = image_at(in, filter->first[x], y);
            int32_t red = 0, green = 0, blue = 0;
            for (int k = 0; k < filter->count[x]; k++, pixel += IMAGE_CHANNELS) {
                red += pixel[0] * weights[k];
                green += pixel[1] * weights[k];
                blue += pixel[2] * weights[k];
            }
            memcpy(image_at(out, x, y), (uint8_t[]){to_byte(red), to_byte(green), to_byte(blue)},
                   IMAGE_CHANNELS);
        }
}

ALWAYS_INLINE void mix_strip(uint8_t *restrict out, const uint8_t *restrict in, size_t row_bytes,
                             const int32_t *weights, int count, size_t length) {
    int32_t sums[STRIP] = {0};
    for (int k = 0; k < count; k++, in += row_bytes)
        for (size_t i = 0; i < length; i++) sums[i] += in[i] * weights[k];
    for (size_t i = 0; i < length; i++) out[i] = to_byte(sums[i]);
}

/* Whole strips have a constant length, which lets the compiler use vectors. */
static void mix_rows(const struct image *out, const struct image *in, const struct filter *filter) {
    const size_t row_bytes = (size_t)out->width * IMAGE_CHANNELS;
    for (int y = 0; y < out->height; y++) {
        const int32_t *weights = filter->weights + (size_t)y * filter->stride;
        const uint8_t *from = image_at(in, 0, filter->first[y]);
        uint8_t *to = image_at(out, 0, y);
        size_t done = 0;
        for (; done + STRIP <= row_bytes; done += STRIP)
            mix_strip(to + done, from + done, row_bytes, weights, filter->count[y], STRIP);
        mix_strip(to + done, from + done, row_bytes, weights, filter->count[y], row_bytes - done);
    }
}

/* Changes one side at most. */
static bool resize_side(struct image *out, const struct image *in, int width, int height, ud_error *error) {
    if (!image_new(out, width, height, error)) return false;
    if (width == in->width && height == in->height) {
        memcpy(out->pixels, in->pixels, image_bytes(in));
        return true;
    }
    const bool across = width != in->width;
    struct filter filter;
    const bool made = filter_init(&filter, across ? in->width : in->height, across ? width : height, error);
    if (made)
        (across ? mix_columns : mix_rows)(out, in, &filter);
    else
        image_free(out);
    filter_free(&filter);
    return made;
}

bool image_resize(struct image *resized, const struct image *source, int width, int height, ud_error *error) {
    if (width == source->width || height == source->height)
        return resize_side(resized, source, width, height, error);

    /* Pillow 13's rule, which keeps the image in between small. Older versions take the width first. */
    const bool height_first = source->height - height > 2 * MAX(source->width - width, 0);
    struct image between;
    *resized = (struct image){0};
    const bool made = resize_side(&between, source, height_first ? source->width : width,
                                  height_first ? height : source->height, error) &&
                      resize_side(resized, &between, width, height, error);
    image_free(&between);
    return made;
}
