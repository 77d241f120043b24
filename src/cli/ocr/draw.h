#pragma once

#include "cli/ocr/regions.h"
#include "image/image.h"

/* Tints and frames each box, in a colour that follows from its label, and writes the label above it. */
void draw_regions(const struct image *page, const struct regions *regions);
