#include "engine/vision/rows.h"

#include "engine/vision/features.h"
#include "models/vision/given_rows.h"
#include "models/vision/views.h"

bool picture_rows_reserve(struct picture_rows *rows, const struct model_config *config, int max_rows,
                          struct arena *arena, ud_error *error) {
    *rows = (struct picture_rows){.config = config};
    return !config ||
           ((rows->positions = arena_alloc(arena, max_rows, sizeof(int32_t), "a step", error)) &&
            (rows->grid_positions = arena_alloc(arena, max_rows, 2 * sizeof(int32_t), "a step", error)) &&
            (rows->features = arena_alloc(arena, max_rows, sizeof *rows->features, "a step", error)));
}

/* In M-RoPE a picture's tokens share one position, to which each adds its row or its column. The text after
 * it goes on from the picture's longer side. */
void picture_rows_add(const struct picture_rows *rows, const ud_generation *generation,
                      struct model_input *input) {
    if (!rows->config) return;
    const struct batch_sequence *sequence = &input->batch.sequences[input->batch.sequence_count - 1];
    const struct placed_picture *pictures = generation->request.prompt.pictures;
    const size_t count = generation->request.prompt.picture_count;
    const bool on_grid = rows->config->vision.kind == VISION_QWEN3_VL;
    size_t next = 0;
    int saved = 0; /* positions, by the pictures before that one */
    input->positions = rows->positions;
    for (int row = sequence->first_row; row < sequence->first_row + sequence->row_count; row++) {
        const int index = input->batch.indices[row];
        for (; next < count && pictures[next].start + pictures[next].length <= index; next++) {
            const struct picture_plan *plan = &pictures[next].picture->plan;
            if (on_grid) saved += plan->token_count - MAX(plan->token_rows, plan->token_columns);
        }
        int32_t *position = &rows->positions[row], *grid = &rows->grid_positions[2 * row];
        *position = grid[0] = grid[1] = index - saved;
        rows->features[row] = NULL;
        if (next == count || index < pictures[next].start) continue;

        const struct picture_plan *plan = &pictures[next].picture->plan;
        const int token = index - pictures[next].start;
        rows->features[row] = generation->features[next]->values +
                              (size_t)picture_feature_row(&rows->config->vision, plan, token) *
                                  config_feature_width(rows->config);
        input->features = rows->features;
        if (!on_grid) continue;
        *position -= token;
        grid[0] = *position + token / plan->token_columns;
        grid[1] = *position + token % plan->token_columns;
        input->grid_positions = rows->grid_positions;
    }
}
