#include <setjmp.h>
#include <stdio.h> /* jpeglib.h needs FILE */
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>

#include "image/codecs/codec.h"

/* Each scan of a progressive file passes over the whole image, however few bytes it has. Encoders write about
 * ten. */
enum { MAX_SCANS = 100, MARKER_APP1 = JPEG_APP0 + 1 };

struct reader {
    struct jpeg_decompress_struct jpeg; /* first, so that a callback can cast */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    struct image_notes notes;
    ud_error *error;
};

static void on_error(j_common_ptr jpeg) {
    struct reader *reader = (struct reader *)jpeg;
    char message[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, message);
    error_set(reader->error, jpeg->err->msg_code == JERR_OUT_OF_MEMORY ? UD_ERR_MEMORY : UD_ERR_CORRUPT, "%s",
              message);
    longjmp(reader->escape, 1);
}

/* After these warnings libjpeg would make pixels up. The others are about harmless quirks of real cameras. */
static void on_message(j_common_ptr jpeg, int level) {
    const int code = jpeg->err->msg_code;
    if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
                      code == JWRN_MUST_RESYNC))
        on_error(jpeg);
}

static void on_progress(j_common_ptr jpeg) {
    struct reader *reader = (struct reader *)jpeg;
    if (reader->jpeg.input_scan_number <= MAX_SCANS) return;
    error_set(reader->error, UD_ERR_CORRUPT, "it has more than %d scans", MAX_SCANS);
    longjmp(reader->escape, 1);
}

static bool begins_with(ud_text text, const char *label) {
    return text.length > strlen(label) && memcmp(text.data, label, strlen(label) + 1) == 0;
}

/* The source is the whole file in memory, so a note can be left where it is. */
static boolean on_note(j_decompress_ptr jpeg) {
    struct image_notes *notes = &((struct reader *)jpeg)->notes;
    const uint8_t *at = jpeg->src->next_input_byte;
    const size_t left = jpeg->src->bytes_in_buffer, length = left < 2 ? 2 : MAX(at[0] << 8 | at[1], 2);
    if (length > left) ERREXIT(jpeg, JERR_INPUT_EOF);
    const ud_text note = {(const char *)at + 2, length - 2};
    if (!notes->exif.length && begins_with(note, "Exif")) notes->exif = note;
    if (begins_with(note, "http://ns.adobe.com/xap/1.0/")) notes->xmp = note;
    jpeg->src->skip_input_data(jpeg, (long)length);
    return TRUE;
}

/* Huffman coding spends at least a bit on each block. */
static bool check_length(const struct jpeg_decompress_struct *jpeg, ud_error *error) {
    const size_t blocks = (size_t)jpeg->comp_info->width_in_blocks * jpeg->comp_info->height_in_blocks;
    return jpeg->arith_code || blocks / 8 <= jpeg->src->bytes_in_buffer ||
           FAIL(error, UD_ERR_CORRUPT, "it is cut short, with too little data for its size");
}

/* Several scans can be decoded only into memory for the whole image, so of those it checks that they end. */
static void skip_rows(struct jpeg_decompress_struct *jpeg) {
    if (jpeg_has_multiple_scans(jpeg)) {
        if (!memmem(jpeg->src->next_input_byte, jpeg->src->bytes_in_buffer, (uint8_t[]){0xFF, JPEG_EOI}, 2))
            ERREXIT(jpeg, JERR_INPUT_EOF);
        return;
    }
    jpeg->scale_denom = DCTSIZE; /* the cheapest transform */
    jpeg_start_decompress(jpeg);
    JSAMPARRAY row = jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE,
                                             jpeg->output_width * jpeg->output_components, 1);
    while (jpeg->output_scanline < jpeg->output_height) jpeg_read_scanlines(jpeg, row, 1);
}

/* Without `raster` it is a trial. */
static bool read_guarded(struct reader *reader, ud_text bytes, struct raster *raster, uint8_t *pixels) {
    struct jpeg_decompress_struct *jpeg = &reader->jpeg;
    if (setjmp(reader->escape)) return false;
    jpeg_create_decompress(jpeg);
    jpeg->progress = &reader->progress;
    jpeg_mem_src(jpeg, (const unsigned char *)bytes.data, bytes.length);
    jpeg_set_marker_processor(jpeg, MARKER_APP1, on_note);
    jpeg_read_header(jpeg, TRUE);
    if (!raster) {
        skip_rows(jpeg);
        return true;
    }
    const bool inks = jpeg->out_color_space == JCS_CMYK;
    *raster = (struct raster){(int)jpeg->image_width, (int)jpeg->image_height,
                              inks ? PIXELS_INVERTED_CMYK : PIXELS_RGB};
    if (!pixels) return check_length(jpeg, reader->error);

    if (!inks) jpeg->out_color_space = JCS_RGB;
    jpeg_start_decompress(jpeg);
    while (jpeg->output_scanline < jpeg->output_height)
        jpeg_read_scanlines(jpeg, &(JSAMPROW){pixels + jpeg->output_scanline * raster_row_bytes(raster)}, 1);
    return true;
}

bool image_read_jpeg(ud_text bytes, struct raster *raster, struct image_notes *notes, uint8_t *pixels,
                     ud_error *error) {
    struct reader reader = {.progress.progress_monitor = on_progress, .error = error};
    reader.jpeg.err = jpeg_std_error(&reader.errors);
    reader.errors.error_exit = on_error;
    reader.errors.emit_message = on_message;
    const bool read = read_guarded(&reader, bytes, raster, pixels);
    jpeg_destroy_decompress(&reader.jpeg);
    *notes = reader.notes;
    return read;
}

bool image_try_jpeg(ud_text bytes, ud_error *error) {
    return image_read_jpeg(bytes, NULL, &(struct image_notes){0}, NULL, error);
}
