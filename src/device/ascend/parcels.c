#include "device/ascend/parcels.h"

static struct view block_view(struct view rows, struct block block) {
    return view_narrow(view_narrow(rows, 0, block.first_row, block.rows), 1, block.first_column,
                       block.columns);
}

/* The rows from the first that a block has to the last. */
static struct block hull(const struct block *blocks, int count, int width) {
    int first = INT32_MAX, end = 0;
    for (int i = 0; i < count; i++) {
        if (block_is_empty(blocks[i])) continue;
        first = MIN(first, blocks[i].first_row);
        end = MAX(end, blocks[i].first_row + blocks[i].rows);
    }
    return end ? (struct block){first, end - first, 0, width} : (struct block){0};
}

/* ---- Rows as bytes, each followed by its scale ---- */

static int64_t coded_width(int64_t width) {
    return ROUND_UP(width, (int64_t)sizeof(float)) + (int64_t)sizeof(float);
}

static struct view scales_of(struct view coded) {
    const int64_t words = view_width(coded) / (int64_t)sizeof(float);
    return view_narrow(view_of(view_address(coded), ACL_FLOAT, shape_with(coded.shape, 1, words)), 1,
                       words - 1, 1);
}

static void encode(struct npu *npu, struct view rows, struct view coded) {
    const struct view codes = npu_temporary(npu, ACL_INT8, rows.shape),
                      scales = npu_temporary(npu, ACL_FLOAT, SHAPE(rows.shape.sizes[0]));
    LAUNCH(npu, DynamicQuant, T(rows), NULL, T(codes), T(scales));
    npu_copy(npu, view_narrow(coded, 1, 0, view_width(rows)), codes);
    npu_copy(npu, scales_of(coded), view_lift(scales, 1));
}

static void decode(struct npu *npu, struct view coded, struct view rows) {
    const struct view codes = npu_as(npu, ACL_FLOAT, view_narrow(coded, 1, 0, view_width(rows)));
    npu_copy(npu, rows, npu_multiply(npu, codes, scales_of(coded)));
}

/* ---- Where the blocks lie, and moving them there ---- */

static struct view take_room(struct npu *npu, aclDataType type, int64_t count) {
    return npu_take(npu, &npu->parcels, type, SHAPE(MAX(count, 1)));
}

static struct view run_view(const struct parcels *parcels, int i) {
    const struct block block = parcels->blocks[i];
    return view_reshape(view_narrow(parcels->memory, 0, (int64_t)parcels->starts[i], block_size(block)),
                        SHAPE(block.rows, block.columns));
}

void parcels_lay_out_freely(struct npu *npu, struct parcels *parcels, aclDataType type) {
    bool runs = view_exists(parcels->rows);
    for (int i = 0; runs && i < parcels->count; i++)
        runs = block_is_empty(parcels->blocks[i]) ||
               view_is_dense(block_view(parcels->rows, parcels->blocks[i]));
    uint64_t end = 0;
    for (int i = 0; i < parcels->count; end += parcels->sizes[i++]) {
        const struct block block = parcels->blocks[i];
        parcels->sizes[i] = block_size(block);
        parcels->starts[i] = block_is_empty(block) ? 0
                             : runs                ? (uint64_t)block_view(parcels->rows, block).offset
                                                   : end;
    }
    parcels->form = runs ? PARCELS_IN_PLACE : PARCELS_PACKED;
    parcels->memory = runs ? parcels->rows : take_room(npu, type, (int64_t)end);
}

void parcels_lay_out_evenly(struct npu *npu, struct parcels *parcels, aclDataType type, int64_t size) {
    const int64_t first = block_view(parcels->rows, parcels->blocks[0]).offset;
    bool runs = view_exists(parcels->rows);
    for (int i = 0; i < parcels->count; i++) {
        const struct view block = block_view(parcels->rows, parcels->blocks[i]);
        runs &= shape_count(block.shape) == size && view_is_dense(block) && block.offset == first + i * size;
        parcels->sizes[i] = size;
        parcels->starts[i] = i * size;
    }
    parcels->form = runs ? PARCELS_IN_PLACE : PARCELS_PACKED;
    parcels->memory =
        runs ? block_view(parcels->rows, parcels->blocks[0]) : take_room(npu, type, size * parcels->count);
}

void parcels_lay_out_coded(struct npu *npu, struct parcels *parcels, int width) {
    const struct block all = hull(parcels->blocks, parcels->count, width);
    for (int i = 0; i < parcels->count; i++) {
        const struct block block = parcels->blocks[i];
        parcels->sizes[i] = block_is_empty(block) ? 0 : block.rows * coded_width(width);
        parcels->starts[i] =
            block_is_empty(block) ? 0 : (block.first_row - all.first_row) * coded_width(width);
    }
    parcels->form = PARCELS_CODED;
    parcels->memory = take_room(npu, ACL_INT8, all.rows * coded_width(width));
}

/* Whether the blocks are columns of one size, side by side in order, with no padding in their room. */
static bool is_comb(const struct parcels *parcels) {
    const struct block first = parcels->blocks[0];
    for (int i = 0; i < parcels->count; i++) {
        const struct block block = parcels->blocks[i];
        if (block.first_row != first.first_row || block.rows != first.rows ||
            block.columns != first.columns || block.first_column != first.first_column + i * first.columns ||
            (int64_t)parcels->starts[i] != i * block_size(first))
            return false;
    }
    return !block_is_empty(first);
}

static void move_one(struct npu *npu, bool packing, struct view placed, struct view packed) {
    npu_copy(npu, packing ? packed : placed, packing ? placed : packed);
}

void parcels_move(struct npu *npu, const struct parcels *parcels, bool packing) {
    struct block all = parcels->blocks[0];
    if (parcels->form == PARCELS_IN_PLACE || !view_exists(parcels->rows)) return;
    if (parcels->form == PARCELS_CODED) {
        all = hull(parcels->blocks, parcels->count, (int)view_width(parcels->rows));
        const struct view coded = view_reshape(parcels->memory, SHAPE(all.rows, coded_width(all.columns)));
        if (all.rows && packing) encode(npu, block_view(parcels->rows, all), coded);
        if (all.rows && !packing) decode(npu, coded, block_view(parcels->rows, all));
    } else if (is_comb(parcels)) {
        const struct shape teeth = SHAPE(parcels->count, all.rows, all.columns);
        all.columns *= parcels->count;
        move_one(npu, packing, view_swap(view_split(block_view(parcels->rows, all), 1, teeth.sizes[2]), 0, 1),
                 view_reshape(parcels->memory, teeth));
    } else {
        for (int i = 0; i < parcels->count; i++)
            if (!block_is_empty(parcels->blocks[i]))
                move_one(npu, packing, block_view(parcels->rows, parcels->blocks[i]), run_view(parcels, i));
    }
}
