#include <webp/decode.h>
#include <webp/demux.h>

#include "image/codecs/codec.h"

static ud_text find_chunk(const WebPDemuxer *file, const char *type) {
    WebPChunkIterator found;
    if (!WebPDemuxGetChunk(file, type, 1, &found)) return (ud_text){0};
    const ud_text chunk = {(const char *)found.chunk.bytes, found.chunk.size};
    WebPDemuxReleaseChunkIterator(&found);
    return chunk;
}

/* That of an animation may cover only a part of the canvas. The demuxer has checked that it fits. */
static bool read_first_frame(const WebPDemuxer *file, const struct raster *raster, uint8_t *pixels) {
    WebPIterator frame;
    if (!WebPDemuxGetFrame(file, 1, &frame)) return false;
    const size_t row = raster_row_bytes(raster);
    const size_t start = frame.y_offset * row + frame.x_offset * (row / raster->width);
    const bool read = (raster->layout == PIXELS_RGBA ? WebPDecodeRGBAInto : WebPDecodeRGBInto)(
        frame.fragment.bytes, frame.fragment.size, pixels + start, raster->height * row - start, (int)row);
    WebPDemuxReleaseIterator(&frame);
    return read;
}

bool image_read_webp(ud_text bytes, struct raster *raster, struct image_notes *notes, uint8_t *pixels,
                     ud_error *error) {
    const WebPData data = {(const uint8_t *)bytes.data, bytes.length};
    WebPBitstreamFeatures features;
    WebPDemuxer *file =
        WebPGetFeatures(data.bytes, data.size, &features) == VP8_STATUS_OK ? WebPDemux(&data) : NULL;
    if (!file) return FAIL(error, UD_ERR_CORRUPT, "it is cut short, or its chunks are damaged");
    *raster = (struct raster){(int)WebPDemuxGetI(file, WEBP_FF_CANVAS_WIDTH),
                              (int)WebPDemuxGetI(file, WEBP_FF_CANVAS_HEIGHT),
                              features.has_alpha ? PIXELS_RGBA : PIXELS_RGB};
    *notes = (struct image_notes){find_chunk(file, "EXIF"), find_chunk(file, "XMP ")};
    const bool read = !pixels || read_first_frame(file, raster, pixels);
    WebPDemuxDelete(file);
    return read || FAIL(error, UD_ERR_CORRUPT, "its pixels are damaged");
}
