/* One file format. Only the files in this folder include the libraries' headers. */
#pragma once

#include "base/buffer.h"
#include "image/decode.h"

/* The errors say what is wrong with the file, and leave its format to the caller. */
struct codec {
    bool (*read_header)(ud_text bytes, struct raster *raster, struct image_notes *notes, ud_error *error);

    /* Fills zeroed rows without padding, of 3 or 4 bytes a pixel as the layout has it. */
    bool (*read_pixels)(ud_text bytes, const struct raster *raster, uint8_t *pixels, ud_error *error);
};

extern const struct codec png_codec, jpeg_codec, webp_codec;

static inline size_t raster_row_bytes(const struct raster *raster) {
    return (size_t)raster->width * (raster->layout == PIXELS_RGB ? 3 : 4);
}

/* Appends a PNG file. */
bool image_write_png(const struct image *image, struct buffer *file, ud_error *error);
