/* Choosing experts, and carrying rows to them and back. */
#include "device/cuda/kernels/common.cuh"

namespace {

constexpr int THREADS = 256;

/* ---- Routing: a warp takes a row ---- */

/* Merits sort as these integers do, NaNs too, so a row's choices are distinct whatever it holds. */
constexpr unsigned TAKEN = 0, PASSED_OVER = 1;

DEVICE_INLINE unsigned rank_of(float merit) {
    const unsigned bits = __float_as_uint(merit + 0.0f);
    return max(bits >> 31 ? ~bits : bits | 1u << 31, PASSED_OVER + 1);
}

DEVICE_INLINE float merit_of(unsigned rank) {
    return __uint_as_float(rank >> 31 ? rank & INT32_MAX : ~rank);
}

/* The place of the highest rank, and of equals the first. */
DEVICE_INLINE int take_best(unsigned *ranks, int count) {
    unsigned best = TAKEN;
    int place = 0;
    for (int i = threadIdx.x; i < count; i += WARP)
        if (ranks[i] > best) best = ranks[i], place = i;
    place = __reduce_min_sync(ALL_LANES, best == __reduce_max_sync(ALL_LANES, best) ? place : count);
    if (place % WARP == threadIdx.x) ranks[place] = TAKEN; /* by the one lane that reads it */
    return place;
}

DEVICE_INLINE void score_experts(const routing &rule, const float *logits, float *scores) {
    float largest = -INFINITY, total = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < rule.experts; i += WARP) largest = fmaxf(largest, scores[i] = logits[i]);
    largest = across_lanes(largest, max_values());
    for (int i = threadIdx.x; i < rule.experts; i += WARP) {
        const float x = scores[i];
        total += scores[i] = rule.scoring == SCORING_SOFTMAX   ? expf(x - largest)
                             : rule.scoring == SCORING_SIGMOID ? 1 / (1 + expf(-x))
                                                               : sqrtf(fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
    }
    total = across_lanes(total, add_values());
    for (int i = threadIdx.x; rule.scoring == SCORING_SOFTMAX && i < rule.experts; i += WARP)
        scores[i] /= total;
}

DEVICE_INLINE void drop_weaker_groups(const routing &rule, unsigned *ranks, unsigned *group_ranks) {
    const int size = rule.experts / rule.groups;
    __syncwarp();
    for (int group = threadIdx.x; group < rule.groups; group += WARP) {
        unsigned best = 0, second = 0;
        for (int i = group * size; i < (group + 1) * size; i++) {
            second = max(second, min(best, ranks[i]));
            best = max(best, ranks[i]);
        }
        group_ranks[group] =
            min(rule.group_top, size) > 1 ? rank_of(merit_of(best) + merit_of(second)) : best;
    }
    for (int i = 0; i < rule.kept_groups; i++) take_best(group_ranks, rule.groups);
    __syncwarp();
    for (int i = threadIdx.x; i < rule.experts; i += WARP)
        if (group_ranks[i / size] != TAKEN) ranks[i] = PASSED_OVER;
}

__global__ void route(card_rows logits, routing rule, const float *bias, card_routes routes) {
    extern __shared__ float scores[];
    __shared__ int chosen[MAX_TOP_K];
    unsigned *ranks = (unsigned *)scores + rule.experts;
    begin_kernel();
    score_experts(rule, (const float *)logits.data + place_in(logits, blockIdx.x, 0), scores);
    for (int i = threadIdx.x; i < rule.experts; i += WARP)
        ranks[i] = rank_of(scores[i] + (bias ? bias[i] : 0));
    if (rule.kept_groups < rule.groups) drop_weaker_groups(rule, ranks, ranks + rule.experts);
    __syncwarp();

    float total = 1e-20f;
    for (int i = 0; i < rule.top_k; i++) {
        const int expert = take_best(ranks, rule.experts);
        total += scores[expert];
        if (i % WARP == threadIdx.x) chosen[i] = expert;
    }
    for (int i = threadIdx.x; i < rule.top_k; i += WARP) {
        routes.experts[(size_t)blockIdx.x * rule.top_k + i] = chosen[i];
        routes.weights[(size_t)blockIdx.x * rule.top_k + i] =
            scores[chosen[i]] / (rule.renormalize ? total : 1) * rule.scale;
    }
}

/* ---- Permuting ---- */

/* A block finds where its expert's rows start, and then a place for each, in order. Each warp takes a stretch
 * of the pairs. */
__global__ void place_pairs(int pairs, card_routes routes, card_groups groups) {
    begin_kernel();
    const int expert = blockIdx.x, lane = threadIdx.x % WARP, stretch = DIV_UP(pairs, (int)blockDim.x) * WARP;
    const int begin = threadIdx.x / WARP * stretch, end = min(begin + stretch, pairs);
    int earlier = 0, own = 0, count;
#pragma unroll 4
    for (int pair = begin + lane; pair < end; pair += WARP) {
        earlier += (unsigned)routes.experts[pair] < (unsigned)expert;
        own += routes.experts[pair] == expert;
    }
    const int start = across_block(earlier, add_values());
    int place = start + __shfl_sync(ALL_LANES, sum_before(own, &count), 0);
    if (threadIdx.x == 0) groups.starts[expert + 1] = start + count;
    for (int first = begin; count && first < end; first += WARP) {
        const bool ours = first + lane < end && routes.experts[first + lane] == expert;
        const unsigned lanes = __ballot_sync(ALL_LANES, ours);
        if (ours) routes.places[first + lane] = place + __popc(lanes & ((1u << lane) - 1));
        place += __popc(lanes);
    }
}

/* By one block. */
DEVICE_INLINE void write_tiles(const card_groups &groups) {
    int done = 0;
    for (int base = 0; base < groups.count; base += blockDim.x) {
        const int group = base + threadIdx.x;
        const int begin = groups.starts[min(group, groups.count)],
                  end = groups.starts[min(group + 1, groups.count)];
        int added, tile = done + sum_before(DIV_UP(end - begin, groups.tile_rows), &added);
        for (int first = begin; first < end; first += groups.tile_rows)
            groups.tiles[tile++] = {group, first, min(groups.tile_rows, end - first)};
        done += added;
    }
    for (int tile = done + threadIdx.x; tile < groups.tile_count; tile += blockDim.x) groups.tiles[tile] = {};
}

__global__ void cut_tiles(card_groups groups) {
    begin_kernel();
    write_tiles(groups);
}

/* A block copies a pair's row. One more cuts the tiles meanwhile, which saves a launch. */
__global__ void spread_rows(card_rows in, card_routes routes, card_rows out, card_groups groups) {
    begin_kernel();
    if (blockIdx.x == 0) return write_tiles(groups);
    const int pair = blockIdx.x - 1, place = routes.places[pair];
    if (routes.experts[pair] >= 0) copy_row(in, pair / routes.top_k, out, place);
}

__global__ void __launch_bounds__(THREADS) combine(combine_call call) {
    __shared__ int places[MAX_TOP_K];
    __shared__ float weights[MAX_TOP_K];
    begin_kernel();
    const int row = blockIdx.x, top_k = call.routes.top_k;
    for (int i = threadIdx.x; i < top_k; i += blockDim.x) {
        const size_t pair = (size_t)row * top_k + i;
        const int place = call.routes.places[pair];
        weights[i] = call.routes.weights[pair];
        places[i] = call.routes.experts[pair] < 0 ? -1 : place;
    }
    const card_rows &gate = call.shared_gate;
    const float shared_weight =
        gate.data ? sigmoid(load_value(gate.data, gate.dtype, place_in(gate, row, 0))) : 1;
    __syncthreads();
    for (int column = threadIdx.x * 8; column < call.out.width; column += blockDim.x * 8) {
        eight sums = {};
#pragma unroll 8
        for (int k = 0; k < top_k; k++) {
            const eight values = load_eight(call.expert_rows, max(places[k], 0), column);
            FOR_EIGHT(i) sums.at[i] += places[k] < 0 ? 0 : values.at[i] * weights[k];
        }
        const eight shared = call.shared.data ? load_eight(call.shared, row, column) : eight{};
        FOR_EIGHT(i) sums.at[i] += shared.at[i] * shared_weight;
        store_eight(call.out, row, column, call.out.width, sums);
    }
}

} // namespace

cudaError_t launch_route(const launcher *on, int rows, card_rows logits, const routing *rule,
                         const float *bias, card_routes routes) {
    return launch(on, route, {dim3(rows), WARP, (2 * rule->experts + rule->groups) * sizeof(float)}, logits,
                  *rule, bias, routes);
}

cudaError_t launch_permute(const launcher *on, int rows, card_rows in, card_routes routes, card_rows out,
                           card_groups groups) {
    constexpr int MOST_THREADS = 1024;
    const int pairs = rows * routes.top_k;
    const cudaError_t status =
        launch(on, place_pairs, {dim3(groups.count), threads_for(MAX(pairs, 1), MOST_THREADS)}, pairs, routes,
               groups);
    return status ? status : launch(on, spread_rows, {dim3(pairs + 1), THREADS}, in, routes, out, groups);
}

cudaError_t launch_cut_tiles(const launcher *on, card_groups groups) {
    return launch(on, cut_tiles, {dim3(1), THREADS}, groups);
}

cudaError_t launch_combine(const launcher *on, int rows, const combine_call *call) {
    return launch(on, combine, {dim3(rows), threads_for(call->out.width, THREADS)}, *call);
}
