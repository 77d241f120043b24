#include "cli/ocr/draw.h"

#include <ctype.h>
#include <string.h>

enum { OPAQUE = 255, TINT = 24, GLYPH_WIDTH = 3, GLYPH_HEIGHT = 5, MAX_LABEL = 24, PIXELS_PER_DOT = 400 };

/* A to Z. Each octal digit is a row of three dots, from the top. */
static const uint16_t glyphs[] = {025755, 065656, 034443, 065556, 074647, 074644, 034553, 055755, 072227,
                                  011152, 055655, 044447, 057755, 065555, 025552, 065644, 025573, 065655,
                                  034216, 072222, 055557, 055552, 055775, 055255, 055222, 071247};

static const uint8_t white[] = {255, 255, 255};

static const uint8_t *colour_of(ud_text label) {
    static const char *const usual[] = {"text", "title", "sub_title", "table", "image", "equation"};
    static const uint8_t colours[][IMAGE_CHANNELS] = {{0, 100, 190}, {200, 30, 40},  {205, 95, 0},
                                                      {0, 130, 70},  {140, 60, 180}, {0, 130, 140},
                                                      {130, 90, 40}, {190, 50, 130}};
    for (size_t i = 0; i < COUNT_OF(usual); i++)
        if (label.length == strlen(usual[i]) && memcmp(label.data, usual[i], label.length) == 0)
            return colours[i];
    return colours[COUNT_OF(usual) + label.length % (COUNT_OF(colours) - COUNT_OF(usual))];
}

static void fill(const struct image *page, struct box box, const uint8_t *colour, int opacity) {
    for (int y = MAX(box.top, 0); y < MIN(box.bottom, page->height); y++)
        for (int x = MAX(box.left, 0); x < MIN(box.right, page->width); x++) {
            uint8_t *pixel = image_at(page, x, y);
            for (int i = 0; i < IMAGE_CHANNELS; i++) pixel[i] += (colour[i] - pixel[i]) * opacity / OPAQUE;
        }
}

static void draw_frame(const struct image *page, struct box box, const uint8_t *colour, int dot) {
    fill(page, box, colour, TINT);
    fill(page, (struct box){box.left, box.top, box.right, box.top + dot}, colour, OPAQUE);
    fill(page, (struct box){box.left, box.bottom - dot, box.right, box.bottom}, colour, OPAQUE);
    fill(page, (struct box){box.left, box.top, box.left + dot, box.bottom}, colour, OPAQUE);
    fill(page, (struct box){box.right - dot, box.top, box.right, box.bottom}, colour, OPAQUE);
}

static void draw_label(const struct image *page, struct box box, ud_text label, const uint8_t *colour,
                       int dot) {
    const int length = (int)MIN(label.length, MAX_LABEL), advance = (GLYPH_WIDTH + 1) * dot;
    const int width = length * advance + dot, height = (GLYPH_HEIGHT + 2) * dot;
    const int left = MAX(MIN(box.left, page->width - width), 0), top = MAX(box.top - height, 0);
    fill(page, (struct box){left, top, left + width, top + height}, colour, OPAQUE);
    for (int i = 0; i < length; i++) {
        const unsigned letter = toupper((unsigned char)label.data[i]) - 'A';
        for (int k = 0; letter < COUNT_OF(glyphs) && k < GLYPH_WIDTH * GLYPH_HEIGHT; k++) {
            const int x = left + i * advance + (1 + k % GLYPH_WIDTH) * dot,
                      y = top + (1 + k / GLYPH_WIDTH) * dot;
            if (glyphs[letter] >> (GLYPH_WIDTH * GLYPH_HEIGHT - 1 - k) & 1)
                fill(page, (struct box){x, y, x + dot, y + dot}, white, OPAQUE);
        }
    }
}

void draw_regions(const struct image *page, const struct regions *regions) {
    const int dot = MAX(MIN(page->width, page->height) / PIXELS_PER_DOT, 2);
    for (const struct region *region = regions->items; region < regions->items + regions->count; region++)
        for (size_t i = 0; i < region->box_count; i++) {
            const struct box box = regions->boxes[region->first_box + i];
            draw_frame(page, box, colour_of(region->label), dot);
            draw_label(page, box, region->label, colour_of(region->label), dot);
        }
}
