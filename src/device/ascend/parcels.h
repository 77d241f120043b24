/* What a rank sends in an exchange, or what it receives, as HCCL takes it: runs of elements. Blocks that are
 * no such runs are packed before they leave, and unpacked when they have come. */
#pragma once

#include "device/ascend/operations.h"

struct parcels {
    struct view rows; /* the buffer, or none */
    const struct block *blocks;
    int count;

    enum { PARCELS_IN_PLACE, PARCELS_PACKED, PARCELS_CODED } form;
    struct view memory;       /* lasts until the next exchange */
    uint64_t *sizes, *starts; /* of each block's run there */
};

static inline int64_t block_size(struct block block) {
    return (int64_t)block.rows * block.columns;
}

/* Leaves the blocks where they are if each is a run, and otherwise gives them room end to end. */
void parcels_lay_out_freely(struct npu *npu, struct parcels *parcels, aclDataType type);
/* For an all-gather, which wants `size` elements for each block, one after another. */
void parcels_lay_out_evenly(struct npu *npu, struct parcels *parcels, aclDataType type, int64_t size);
/* For whole rows that travel as int8. */
void parcels_lay_out_coded(struct npu *npu, struct parcels *parcels, int width);

/* From the buffer to the runs if `packing`, and otherwise back. */
void parcels_move(struct npu *npu, const struct parcels *parcels, bool packing);
