/* A step's outputs to logits, a slice at a time. Ranks cut the head by tokens. */
#pragma once

#include "layers/pass.h"

/* Logits that stay on the device come in larger slices, so that a batch reads the head once. */
enum { PICK_SLICE_ROWS = 256 };

struct head {
    struct device_matrix *matrix;
    struct cut tokens;
    struct mesh mesh; /* of the ranks that cut it */

    const struct device_buffer *outputs; /* of the last step */
    struct device_buffer *all_outputs;   /* NULL unless the ranks serve several attention groups */
    struct device_buffer *input, *own_logits;
    struct device_buffer *logits; /* NULL if it is not cut */
};

/* Of its buffers: for each row of a step, and for each row of a slice. */
size_t head_row_bytes(const struct pass *pass);
size_t head_slice_row_bytes(const struct head *head, const struct pass *pass);

/* `link` is of the ranks that cut it, or NULL. */
bool head_reserve(struct head *head, const struct pass *pass, struct link *link, int max_rows, int slice_rows,
                  ud_error *error);

/* Takes the outputs of a pass, which has counted its rows as those. */
void head_take(struct head *head, const struct pass *pass, const struct device_buffer *outputs);

/* Returns the logits of `count` outputs from `first`. Only the first rank gets them, unless all do. */
const struct device_buffer *head_run(const struct head *head, int first, int count, bool to_all);
