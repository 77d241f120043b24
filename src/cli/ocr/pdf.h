/* PDFs, through poppler's programs. */
#pragma once

#include "cli/ocr/options.h"
#include "image/image.h"

/* Paths must be absolute, so that poppler takes none for a flag or an address. */
bool pdf_count_pages(const struct ocr_setup *setup, const char *path, int *count, ud_error *error);

/* Pages count from 1. A page that was drawn in spite of a fault leaves that in `error`, and UD_OK otherwise.
 */
bool pdf_render(const struct ocr_setup *setup, const char *path, int page, struct image *image,
                ud_error *error);
