#include <webp/decode.h>
#include <webp/demux.h>

#include "image/codecs/codec.h"

static WebPDemuxer *open_file(ud_text bytes, ud_error *error) {
    WebPDemuxer *file = WebPDemux(&(WebPData){(const uint8_t *)bytes.data, bytes.length});
    if (!file) error_set(error, UD_ERR_CORRUPT, "it is cut short, or its chunks are damaged");
    return file;
}

static ud_text find_chunk(const WebPDemuxer *file, const char *type) {
    WebPChunkIterator found;
    if (!WebPDemuxGetChunk(file, type, 1, &found)) return (ud_text){0};
    const ud_text chunk = {(const char *)found.chunk.bytes, found.chunk.size};
    WebPDemuxReleaseChunkIterator(&found);
    return chunk;
}

static bool read_header(ud_text bytes, struct raster *raster, struct image_notes *notes, ud_error *error) {
    WebPDemuxer *file = open_file(bytes, error);
    if (!file) return false;
    WebPBitstreamFeatures features;
    const bool read = WebPGetFeatures((const uint8_t *)bytes.data, bytes.length, &features) == VP8_STATUS_OK;
    *raster = (struct raster){(int)WebPDemuxGetI(file, WEBP_FF_CANVAS_WIDTH),
                              (int)WebPDemuxGetI(file, WEBP_FF_CANVAS_HEIGHT),
                              read && features.has_alpha ? PIXELS_RGBA : PIXELS_RGB};
    *notes = (struct image_notes){find_chunk(file, "EXIF"), find_chunk(file, "XMP ")};
    WebPDemuxDelete(file);
    return read || FAIL(error, UD_ERR_CORRUPT, "its header is damaged");
}

/* The first frame of an animation may cover only a part of the canvas. The demuxer has checked that it fits.
 */
static bool read_frame(const WebPIterator *frame, const struct raster *raster, uint8_t *pixels) {
    const size_t row = raster_row_bytes(raster);
    const size_t start = frame->y_offset * row + frame->x_offset * (row / raster->width);
    return (raster->layout == PIXELS_RGBA ? WebPDecodeRGBAInto : WebPDecodeRGBInto)(
        frame->fragment.bytes, frame->fragment.size, pixels + start, raster->height * row - start, (int)row);
}

static bool read_pixels(ud_text bytes, const struct raster *raster, uint8_t *pixels, ud_error *error) {
    WebPDemuxer *file = open_file(bytes, error);
    if (!file) return false;
    WebPIterator frame;
    const bool read = WebPDemuxGetFrame(file, 1, &frame) && read_frame(&frame, raster, pixels);
    WebPDemuxReleaseIterator(&frame);
    WebPDemuxDelete(file);
    return read || FAIL(error, UD_ERR_CORRUPT, "its pixels are damaged");
}

const struct codec webp_codec = {read_header, read_pixels};
