#include "image/decode.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "image/codecs/codec.h"
#include "image/orientation.h"

/* A larger image is worth decoding twice. Photographs and scanned pages are mostly smaller. */
enum { MAX_UNTRIED_PIXELS = 16 << 20 };

/* Formats without a codec are here to be named in the error. */
static const struct image_format {
    const char *name;
    size_t offset;
    const char *mark;
    codec_function *codec;
    trial_function *trial;
} formats[] = {
    {"PNG", 0, "\x89PNG", image_read_png, image_try_png},
    {"JPEG", 0, "\xFF\xD8\xFF", image_read_jpeg, image_try_jpeg},
    {"WebP", 8, "WEBP", image_read_webp, NULL},
    {"GIF", 0, "GIF8", NULL, NULL},
    {"BMP", 0, "BM", NULL, NULL},
    {"TIFF", 0, "II*", NULL, NULL},
    {"TIFF", 0, "II+", NULL, NULL},
    {"TIFF", 0, "MM", NULL, NULL},
    {"HEIC", 4, "ftyphe", NULL, NULL},
    {"HEIF", 4, "ftypmif1", NULL, NULL},
    {"HEIF", 4, "ftypmsf1", NULL, NULL},
    {"AVIF", 4, "ftypavi", NULL, NULL},
    {"JPEG 2000", 4, "jP  ", NULL, NULL},
    {"JPEG XL", 0, "\xFF\x0A", NULL, NULL},
    {"JPEG XL", 4, "JXL ", NULL, NULL},
    {"PDF", 0, "%PDF", NULL, NULL},
};

static const struct image_format *format_of(ud_text bytes) {
    for (const struct image_format *format = formats; format < formats + COUNT_OF(formats); format++)
        if (bytes.length >= format->offset + strlen(format->mark) &&
            memcmp(bytes.data + format->offset, format->mark, strlen(format->mark)) == 0)
            return format;
    return NULL;
}

bool image_format_is_known(ud_text bytes) {
    const struct image_format *format = format_of(bytes);
    return format && format->codec;
}

/* libpng and libwebp report a failed allocation as they do a damaged file, so errno must tell them apart.
 * Without `raster` it is the trial. */
static bool run_codec(const struct image_format *format, ud_text bytes, struct raster *raster,
                      struct image_notes *notes, uint8_t *pixels, ud_error *error) {
    errno = 0;
    const bool read =
        raster ? format->codec(bytes, raster, notes, pixels, error) : format->trial(bytes, error);
    return read || (errno == ENOMEM && FAIL_MEMORY(error, "the decoder"));
}

static bool blame_file(ud_text bytes, ud_error *error) {
    return FAIL_IN(error, "cannot decode the %s file", format_of(bytes)->name);
}

bool image_file_open(struct image_file *file, ud_text bytes, int64_t max_pixels, ud_error *error) {
    const struct image_format *format = format_of(bytes);
    if (!format)
        return FAIL(error, UD_ERR_CORRUPT, "these %zu bytes are not a PNG, JPEG or WebP file", bytes.length);
    if (!format->codec)
        return FAIL(error, UD_ERR_UNSUPPORTED, "this is %s %s file; convert it to PNG, JPEG or WebP",
                    *format->name == 'A' ? "an" : "a", format->name);

    struct raster raster = {0};
    struct image_notes notes = {0};
    const bool read = run_codec(format, bytes, &raster, &notes, NULL, error);
    if ((int64_t)raster.width * raster.height > max_pixels)
        return FAIL(
            error, UD_ERR_INVALID,
            "the image is %dx%d, but may have at most %lld pixels (--max-image-pixels); scale it down",
            raster.width, raster.height, (long long)max_pixels);
    if (!read) return blame_file(bytes, error);

    const int orientation = orientation_read(&notes);
    const bool swaps = orientation_swaps_sides(orientation);
    *file = (struct image_file){swaps ? raster.height : raster.width,
                                swaps ? raster.width : raster.height,
                                bytes,
                                format,
                                raster,
                                orientation};
    return true;
}

static inline uint8_t over_255(unsigned value) {
    return (uint8_t)((value + 127) / 255);
}

/* From four bytes a pixel to three, in place. */
static void flatten(enum pixel_layout layout, struct image *image) {
    const uint8_t *in = image->pixels;
    for (uint8_t *out = image->pixels, *end = out + image_bytes(image); out < end; in += 4) {
        const unsigned last = in[3], white = layout == PIXELS_RGBA ? 255 * (255 - last) : 0;
        for (int i = 0; i < IMAGE_CHANNELS; i++) *out++ = over_255(in[i] * last + white);
    }
}

bool image_file_decode(const struct image_file *file, struct image *image, ud_error *error) {
    struct raster raster = file->raster;
    struct image_notes notes = {0};
    const struct image_format *format = file->format;
    *image = (struct image){0};
    if ((int64_t)raster.width * raster.height > MAX_UNTRIED_PIXELS && format->trial &&
        !run_codec(format, file->bytes, NULL, NULL, NULL, error))
        return blame_file(file->bytes, error);
    *image = (struct image){raster.width, raster.height,
                            allocate_zeroed(raster.height, raster_row_bytes(&raster), "an image", error)};
    if (!image->pixels || !run_codec(format, file->bytes, &raster, &notes, image->pixels, error)) {
        image_free(image);
        return blame_file(file->bytes, error);
    }
    if (raster.layout != PIXELS_RGB) flatten(raster.layout, image);
    return orientation_apply(file->orientation, image, error);
}
