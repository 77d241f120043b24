/* What DeepSeek-OCR writes about a page: text, in which each region opens with its label and its boxes.
 *
 *     <|ref|>title<|/ref|><|det|>[[52, 30, 948, 71]]<|/det|>
 *     # The text of that region
 */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

/* In pixels, from the top left. The right and bottom edges lie just outside. */
struct box {
    int left, top, right, bottom;
};

/* Text that comes before any label makes a region without one. */
struct region {
    ud_text label, text;
    size_t first_box, box_count;
};

/* {0} is an empty one. Its texts point into the model's. */
struct regions {
    struct region *items;
    size_t count, capacity;
    struct box *boxes;
    size_t box_count, box_capacity;
};

/* Marks that are malformed stay in the text, so nothing is lost. regions_free is safe either way. */
bool regions_parse(struct regions *regions, ud_text text, int width, int height, ud_error *error);
void regions_free(struct regions *regions);

bool region_is_figure(const struct region *region);
