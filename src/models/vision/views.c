#include "models/vision/views.h"

enum { NEWLINE, SEPARATOR, MARKS };

struct view picture_view(const struct vision_config *config, const struct picture_plan *plan, int index) {
    const int tile_grid = TILE_SIDE / token_pixels(config),
              marks = config->kind == VISION_DEEPSEEK_OCR ? MARKS : 0;
    const bool whole = index == picture_view_count(plan) - 1;
    struct view view = {.width = whole ? plan->width : TILE_SIDE,
                        .height = whole ? plan->height : TILE_SIDE,
                        .frames = plan->video ? config->frames : 1,
                        .video = plan->video,
                        .first_byte = (size_t)index * TILE_SIDE * TILE_SIDE * IMAGE_CHANNELS,
                        .first_row = index * (tile_grid * tile_grid + marks),
                        .rows =
                            (whole ? plan->token_columns * plan->token_rows : tile_grid * tile_grid) + marks};
    view.bytes = (size_t)view.frames * view.width * view.height * IMAGE_CHANNELS;
    return view;
}

int picture_feature_rows(const struct vision_config *config, const struct picture_plan *plan) {
    const struct view whole = picture_view(config, plan, picture_view_count(plan) - 1);
    return whole.first_row + whole.rows;
}

/* DeepSeek-OCR's tokens are the tiles, stitched into one grid, and then the whole view's grid. A newline ends
 * each row of both, and a separator comes last. */
int picture_feature_row(const struct vision_config *config, const struct picture_plan *plan, int token) {
    if (config->kind != VISION_DEEPSEEK_OCR) return token;
    const struct view whole = picture_view(config, plan, picture_view_count(plan) - 1);
    const int marks = whole.first_row + whole.rows - MARKS, side = TILE_SIDE / token_pixels(config);
    const int tile_tokens = side * plan->tile_rows * (side * plan->tile_columns + 1);
    if (token == plan->token_count - 1) return marks + SEPARATOR;

    const bool tiled = token < tile_tokens;
    const int columns = tiled ? side * plan->tile_columns : plan->token_columns;
    const int place = tiled ? token : token - tile_tokens, y = place / (columns + 1),
              x = place % (columns + 1);
    if (x == columns) return marks + NEWLINE;
    if (!tiled) return whole.first_row + y * columns + x;
    const struct view tile = picture_view(config, plan, y / side * plan->tile_columns + x / side);
    return tile.first_row + y % side * side + x % side;
}
