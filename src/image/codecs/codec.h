/* One file format. Only the files in this folder include the libraries' headers. */
#pragma once

#include "base/buffer.h"
#include "image/decode.h"

typedef bool codec_function(ud_text bytes, struct raster *raster, struct image_notes *notes, uint8_t *pixels,
                            ud_error *error);
typedef bool trial_function(ud_text bytes, ud_error *error);

/* Reads the header and the notes. Given `pixels`, it also fills those zeroed rows, which have no padding. An
 * error says what is wrong with the file, and leaves its format to the caller. */
codec_function image_read_png, image_read_jpeg, image_read_webp;

/* Fails where decoding would, as far as the memory of a few rows can tell. libwebp has no way to. */
trial_function image_try_png, image_try_jpeg;

static inline size_t raster_row_bytes(const struct raster *raster) {
    return (size_t)raster->width * (raster->layout == PIXELS_RGB ? 3 : 4);
}

/* Appends a PNG file. */
bool image_write_png(const struct image *image, struct buffer *file, ud_error *error);
