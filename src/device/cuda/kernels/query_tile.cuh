/* Which queries a block of attention takes, and which keys each of them sees.
 *
 * The queries of one sequence that share a key head are laid out row by row and cut into tiles, so prefill,
 * decode and trees are one case. Keys are counted by position. In a draft tree, the positions from its start
 * on are the paths of the tile's rows, end to end, and each row is masked from all but its own. */
#pragma once

#include "device/cuda/kernels/common.cuh"

constexpr int TILE_QUERIES = 64;

/* Each sequence starts a tile at a number that its first row alone decides, so no list is needed. Some tiles
 * stay empty. */
__host__ DEVICE_INLINE int tiles_before(int row, int sequence, int group) {
    return row * group / TILE_QUERIES + sequence;
}

struct sight {
    int begin, end, path_begin, path_end;

    DEVICE_INLINE bool has(int position) const {
        return (position >= begin && position < end) || (position >= path_begin && position < path_end);
    }
};

struct query_tile {
    step_sequence sequence;
    int group, kv_head;
    int first, count; /* among the sequence's queries; the count may be 0 or less */

    /* By the whole block. */
    DEVICE_INLINE query_tile(const attention_call &call, int number, int head)
        : group(call.heads / call.kv_heads), kv_head(head) {
        int found = -1;
        for (int base = 0; base < call.step.sequence_count; base += blockDim.x) {
            const int i = base + threadIdx.x;
            found += __syncthreads_count(i < call.step.sequence_count &&
                                         tiles_before(call.step.sequences[i].first_row, i, group) <= number);
        }
        sequence = call.step.sequences[found];
        first = (number - tiles_before(sequence.first_row, found, group)) * TILE_QUERIES;
        count = min(TILE_QUERIES, sequence.row_count * group - first);
    }

    /* Those past the count stand for the last. */
    DEVICE_INLINE int row_of(int query) const {
        return sequence.first_row + (first + min(query, count - 1)) / group;
    }

    DEVICE_INLINE int head_of(int query) const {
        return kv_head * group + (first + query) % group;
    }

    DEVICE_INLINE sight sight_of(const attention_call &call, int query) const {
        const int row = row_of(query), own_end = call.step.indices[row] + 1, start = sequence.tree_start;
        const int begin = call.window ? max(own_end - call.window, 0) : 0;
        if (start == NO_TREE) return {begin, own_end};
        const int shift = call.step.path_starts[row] - call.step.path_starts[row_of(0)];
        return {begin, start, max(begin, start) + shift, own_end + shift};
    }

    /* The positions that some query sees. */
    DEVICE_INLINE int2 reach(const attention_call &call) const {
        const sight last = sight_of(call, count - 1);
        if (sequence.tree_start == NO_TREE) return {sight_of(call, 0).begin, last.end};
        return {call.window ? max(sequence.tree_start + 1 - call.window, 0) : 0, last.path_end};
    }

    /* A slot or, with no cache, a row. */
    DEVICE_INLINE int place_of(const attention_call &call, int position) const {
        if (!call.keys.by_slot) return sequence.first_key_row + position;
        if (position >= sequence.tree_start)
            return call.step.lists[call.step.path_starts[row_of(0)] + position - sequence.tree_start];
        return call.step.lists[sequence.first_page + position / call.page_size] * call.page_size +
               position % call.page_size;
    }
};
