#pragma once

#include "cli/ocr/document.h"

/* Writes a document whose pages have all been tried, with its figures and drawings. Each file appears whole
 * or not at all, and the result comes last. If no page has any text there is nothing to write, and `*path` is
 * NULL; otherwise the caller frees it. */
bool result_write(struct document *document, char **path, bool *whole, ud_error *error);
