#include "engine/ranks/layout.h"

/* A window is one message, and MPI takes none of 2 GiB. */
enum { MOST_WINDOW_BYTES = 1 << 30 };

/* A window holds a whole step of decodes if another stage or head would otherwise have to wait. */
static int window_slices(const struct rank_layout *layout) {
    if (layout->stages * layout->heads == 1) return 1;
    const int decodes =
        DIV_UP(layout->bounds.sequences, layout->stages) * (layout->format.parts / layout->heads);
    const size_t slice_bytes = MAX(LOGIT_SLICE_ROWS * logits_row_bytes(layout), 1);
    return MIN(DIV_UP(decodes + 1, LOGIT_SLICE_ROWS), MAX((int)(MOST_WINDOW_BYTES / slice_bytes), 1));
}

struct rank_layout rank_layout_of(const struct rank_place *place, struct step_bounds bounds,
                                  const struct model_facts *facts) {
    const int parts = place->along[AXIS_ATTENTION_DATA].size;
    struct rank_layout layout = {
        .stages = place->along[AXIS_STAGE].size,
        .stage_ranks = place->along[AXIS_TENSOR].size,
        .heads = place->own_lm_head ? parts : 1,
        .format = {bounds.page_size, parts, facts->feature_width},
        .bounds = bounds,
        .logit_counts = {facts->logit_count, facts->draft ? facts->draft->logit_count : 0},
    };
    layout.window_rows = window_slices(&layout) * LOGIT_SLICE_ROWS;
    return layout;
}
