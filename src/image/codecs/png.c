#include <png.h>
#include <string.h>

#include "image/codecs/codec.h"

enum {
    SIGNATURE_BYTES = 8,
    CHUNK_FRAME_BYTES = 12, /* length, type and checksum */
    MAX_DEFLATE_RATIO = 1032,
};

static void on_error(png_structp png, const char *message) {
    error_set(png_get_error_ptr(png), UD_ERR_CORRUPT, "%s", message);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, const char *message) {
    (void)png, (void)message;
}

static void take_bytes(png_structp png, png_bytep out, size_t count) {
    ud_text *rest = png_get_io_ptr(png);
    if (count > rest->length) png_error(png, "it is cut short");
    memcpy(out, rest->data, count);
    *rest = (ud_text){rest->data + count, rest->length - count};
}

/* libpng would reach the notes that follow the pixels only by decoding those. */
static bool walk_chunks(ud_text bytes, double pixel_bytes, struct image_notes *notes, ud_error *error) {
    static const char xmp_key[] = "XML:com.adobe.xmp";
    size_t packed = 0;
    for (size_t at = SIGNATURE_BYTES; at + CHUNK_FRAME_BYTES <= bytes.length;) {
        const char *type = bytes.data + at + 4;
        const ud_text data = {type + 4, png_get_uint_32((png_const_bytep)bytes.data + at)};
        if (memcmp(type, "IEND", 4) == 0 || data.length > bytes.length - at - CHUNK_FRAME_BYTES) break;
        if (memcmp(type, "IDAT", 4) == 0) packed += data.length;
        if (memcmp(type, "eXIf", 4) == 0) notes->exif = data;
        if (memcmp(type, "iTXt", 4) == 0 && data.length > sizeof xmp_key &&
            memcmp(data.data, xmp_key, sizeof xmp_key) == 0)
            notes->xmp = data;
        at += CHUNK_FRAME_BYTES + data.length;
    }
    return pixel_bytes <= (double)packed * MAX_DEFLATE_RATIO ||
           FAIL(error, UD_ERR_CORRUPT, "it is cut short, with too little data for its size");
}

static void read_rows(png_structp png, png_infop info, const struct raster *raster, uint8_t *pixels) {
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    if (png_get_rowbytes(png, info) != raster_row_bytes(raster)) png_error(png, "its layout is unknown");
    for (int pass = 0; pass < passes; pass++)
        for (int y = 0; y < raster->height; y++)
            png_read_row(png, pixels + y * raster_row_bytes(raster), NULL);
}

static void skip_rows(png_structp png, png_infop info) {
    const size_t rows = (size_t)png_set_interlace_handling(png) * png_get_image_height(png, info);
    for (size_t i = 0; i < rows; i++) png_read_row(png, NULL, NULL);
}

/* Without `raster` it is a trial. */
static bool read_guarded(png_structp png, png_infop info, ud_text bytes, struct raster *raster,
                         struct image_notes *notes, uint8_t *pixels, ud_error *error) {
    ud_text rest = bytes;
    if (setjmp(png_jmpbuf(png))) return false;
    png_set_read_fn(png, &rest, take_bytes);
    /* Text and colour profiles are skipped, and so never inflated. */
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_read_info(png, info);
    if (!raster) {
        skip_rows(png, info);
        return true;
    }
    const bool has_alpha =
        (png_get_color_type(png, info) & PNG_COLOR_MASK_ALPHA) || png_get_valid(png, info, PNG_INFO_tRNS);
    *raster = (struct raster){(int)png_get_image_width(png, info), (int)png_get_image_height(png, info),
                              has_alpha ? PIXELS_RGBA : PIXELS_RGB};
    if (!pixels)
        return walk_chunks(bytes, (double)png_get_rowbytes(png, info) * raster->height, notes, error);
    read_rows(png, info, raster, pixels);
    return true;
}

bool image_read_png(ud_text bytes, struct raster *raster, struct image_notes *notes, uint8_t *pixels,
                    ud_error *error) {
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, error, on_error, on_warning);
    png_infop info = png ? png_create_info_struct(png) : NULL;
    const bool read =
        info ? read_guarded(png, info, bytes, raster, notes, pixels, error) : FAIL_MEMORY(error, "libpng");
    png_destroy_read_struct(&png, &info, NULL);
    return read;
}

bool image_try_png(ud_text bytes, ud_error *error) {
    return image_read_png(bytes, NULL, NULL, NULL, error);
}

bool image_write_png(const struct image *image, struct buffer *file, ud_error *error) {
    png_image png = {.version = PNG_IMAGE_VERSION,
                     .width = image->width,
                     .height = image->height,
                     .format = PNG_FORMAT_RGB};
    png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(png);
    if (!buffer_reserve(file, size)) return FAIL_MEMORY(error, "a PNG file");
    if (!png_image_write_to_memory(&png, file->data + file->length, &size, 0, image->pixels, 0, NULL))
        return FAIL(error, UD_ERR_INTERNAL, "cannot encode a PNG file: %s", png.message);
    file->data[file->length += size] = '\0';
    return true;
}
