#include "image/orientation.h"

#include <string.h>

enum { ORIENTATION_TAG = 0x112, ENTRY_BYTES = 12, TYPE_SHORT = 3, TYPE_LONG = 4, BLOCK = 64 };

/* A number in the block's byte order, or 0 beyond its end. */
static uint32_t tiff_number(ud_text tiff, uint64_t offset, size_t size) {
    uint32_t value = 0;
    for (size_t i = 0; offset + size <= tiff.length && i < size; i++)
        value = value << 8 | (uint8_t)tiff.data[offset + (tiff.data[0] == 'M' ? i : size - 1 - i)];
    return value;
}

static uint32_t from_exif(ud_text tiff) {
    static const char label[] = "Exif\0";
    if (tiff.length >= sizeof label && memcmp(tiff.data, label, sizeof label) == 0)
        tiff = (ud_text){tiff.data + sizeof label, tiff.length - sizeof label};
    if (tiff_number(tiff, 2, 2) != 42) return 0;
    const uint64_t directory = tiff_number(tiff, 4, 4);
    for (uint32_t i = 0, count = tiff_number(tiff, directory, 2); i < count; i++) {
        const uint64_t entry = directory + 2 + i * ENTRY_BYTES;
        const uint32_t type = tiff_number(tiff, entry + 2, 2);
        if (tiff_number(tiff, entry, 2) == ORIENTATION_TAG && (type == TYPE_SHORT || type == TYPE_LONG))
            return tiff_number(tiff, entry + 8, type == TYPE_SHORT ? 2 : 4);
    }
    return 0;
}

static uint32_t from_xmp(ud_text xmp) {
    static const char *const openings[] = {"tiff:Orientation=\"", "tiff:Orientation>"};
    for (size_t i = 0; xmp.length && i < COUNT_OF(openings); i++) {
        const char *found = memmem(xmp.data, xmp.length - 1, openings[i], strlen(openings[i]));
        if (found) return (uint32_t)(found[strlen(openings[i])] - '0');
    }
    return 0;
}

int orientation_read(const struct image_notes *notes) {
    uint32_t orientation = from_exif(notes->exif);
    if (orientation == 0) orientation = from_xmp(notes->xmp);
    return orientation >= 1 && orientation <= 8 ? (int)orientation : 1;
}

/* In bands of columns, so that a quarter turn writes to few cache lines at a time. */
static void turn(int orientation, const struct image *stored, const struct image *upright) {
    static const struct {
        bool x, y;
    } mirrors[] = {[2] = {true, false}, [3] = {true, true}, [4] = {false, true},
                   [6] = {false, true}, [7] = {true, true}, [8] = {true, false}};
    for (int left = 0; left < stored->width; left += BLOCK)
        for (int y = 0; y < stored->height; y++)
            for (int x = left; x < MIN(left + BLOCK, stored->width); x++) {
                const int u = mirrors[orientation].x ? stored->width - 1 - x : x;
                const int v = mirrors[orientation].y ? stored->height - 1 - y : y;
                memcpy(orientation_swaps_sides(orientation) ? image_at(upright, v, u)
                                                            : image_at(upright, u, v),
                       image_at(stored, x, y), IMAGE_CHANNELS);
            }
}

bool orientation_apply(int orientation, struct image *image, ud_error *error) {
    if (orientation == 1) return true;
    const bool swaps = orientation_swaps_sides(orientation);
    struct image stored = *image;
    const bool made =
        image_new(image, swaps ? stored.height : stored.width, swaps ? stored.width : stored.height, error);
    if (made) turn(orientation, &stored, image);
    image_free(&stored);
    return made;
}
