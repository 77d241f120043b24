/* What writes the KV cache: the step from projections to heads, and copies of slots. */
#include "device/cuda/kernels/common.cuh"

namespace {

constexpr int WARPS = 4, COPY_THREADS = 256;

DEVICE_INLINE float normalized(const head_move &move, size_t start, int at, float factor) {
    const float value = load_value(move.from.data, move.from.dtype, start + at);
    return move.norm ? value * factor * move.norm[at] : value;
}

/* As on the CPU, float16 saturates. */
DEVICE_INLINE void store_head_value(const head_rows &to, size_t at, float value) {
    store_value(to.data, to.dtype, at,
                to.dtype == DTYPE_F16 && fabsf(value) > F16_MAX ? copysignf(F16_MAX, value) : value);
}

/* A warp takes a head, of any size. Without a norm it may stay in place. */
__global__ void split(const __grid_constant__ split_call call) {
    release_next_kernel();
    const int row = blockIdx.x, lane = threadIdx.x % WARP;
    int head = blockIdx.y * WARPS + threadIdx.x / WARP, which = 0;
    for (; which < 2 && head >= call.moves[which].heads; which++) head -= call.moves[which].heads;
    const head_move move = call.moves[which];
    const size_t from = (size_t)row * move.from.stride + head * move.from.head_stride;
    const size_t to =
        (size_t)(move.to.by_slot ? call.step.slots[row] : row) * move.to.stride + head * move.to.head_stride;
    await_earlier_kernels();
    if (head >= move.heads) return;

    float squares = 0;
#pragma unroll 4
    for (int at = lane; move.norm && at < move.size; at += WARP) {
        const float value = load_value(move.from.data, move.from.dtype, from + at);
        squares += value * value;
    }
    const float factor = rsqrtf(across_lanes(squares, add_values()) / (float)move.size + call.epsilon);

    const float *angles = (const float *)call.angles.data + place_in(call.angles, row, 0);
    const int turned = move.rotary_size / 2;
    for (int pair = lane; 2 * pair < move.size; pair += WARP) {
        const bool apart = pair < turned && !call.interleaved;
        const int first = apart ? pair : 2 * pair,
                  second = apart ? pair + turned : min(first + 1, move.size - 1);
        const float cosine = pair < turned ? angles[pair] : 1,
                    sine = pair < turned ? angles[turned + pair] : 0;
        const float x = normalized(move, from, first, factor), y = normalized(move, from, second, factor);
        store_head_value(move.to, to + first, x * cosine - y * sine);
        store_head_value(move.to, to + second, y * cosine + x * sine);
    }
}

/* A thread takes one place in every slot, in the order that lets the two runs overlap. */
__global__ void copy_slots(uint4 *cache, size_t layer_size, size_t slot_size, int from, int to, int count) {
    begin_kernel();
    uint4 *layer = cache + blockIdx.x * layer_size;
    for (size_t at = threadIdx.x; at < slot_size; at += blockDim.x) {
        for (int i = 0; i < count; i++) {
            const int offset = to < from ? i : count - 1 - i;
            layer[(to + offset) * slot_size + at] = layer[(from + offset) * slot_size + at];
        }
    }
}

} // namespace

cudaError_t launch_split(const launcher *on, const split_call *call) {
    const int heads = call->moves[0].heads + call->moves[1].heads + call->moves[2].heads;
    return launch(on, split, {dim3(call->step.rows, DIV_UP(heads, WARPS)), WARPS * WARP}, *call);
}

cudaError_t launch_copy_slots(const launcher *on, char *cache, int layers, size_t layer_bytes,
                              size_t slot_bytes, int from, int to, int count) {
    return launch(on, copy_slots, {dim3(layers), COPY_THREADS}, (uint4 *)cache, layer_bytes / sizeof(uint4),
                  slot_bytes / sizeof(uint4), from, to, count);
}
