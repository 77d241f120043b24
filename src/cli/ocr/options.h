#pragma once

#include "settings/settings.h"

struct ocr_options {
    json_t *files;
    char *output, *format, *prompt;
    bool draw_boxes, overwrite;
    int64_t dpi, max_new_tokens, batch_size;
    double render_timeout;
};

/* What holds for every file of a run. */
struct ocr_setup {
    const struct ocr_options *options;
    const struct settings *settings;
};
