/* Paged attention on the matrix units, with a running softmax. A warp takes 16 of a tile's queries, and the
 * block walks the keys together: values arrive while scores are made, and the next keys while values are
 * added. When tiles are too few to fill the card, each one's keys are split among blocks, and merged
 * afterwards. */
#include "device/cuda/kernels/query_tile.cuh"
#include "device/cuda/kernels/tensor_core.cuh"

namespace {

constexpr int THREADS = TILE_QUERIES / 16 * WARP, PAD = 8; /* which spreads rows over the banks */
constexpr int MAX_SPLITS = WARP, BLOCKS_PER_PROCESSOR = 3;
constexpr float LOG2_E = 1.44269504f;

/* ---- Loading ---- */

/* Out of line, which keeps the usual path short and in registers. */
template <class Pairs>
__device__ __noinline__ uint4 convert_eight(const head_rows &from, int64_t at, int count, bool aligned) {
    eight values;
    if (aligned && from.dtype == DTYPE_E4M3) {
        const uint64_t codes = *(const uint64_t *)((const char *)from.data + at);
        FOR_EIGHT(i)
        values.at[i] = __half2float(__nv_cvt_fp8_to_halfraw((uint8_t)(codes >> 8 * i), __NV_E4M3));
    } else {
        FOR_EIGHT(i) values.at[i] = i < count ? load_value(from.data, from.dtype, at + i) : 0;
    }
    return pack_eight<Pairs>(values);
}

/* Fills rows of `width` with heads of `size`, and zeros. `start_of` gives a row's first element, or less than
 * 0. */
template <class Pairs, int ROWS, class Start>
DEVICE_INLINE void load_tile(uint16_t *to, int width, const head_rows &from, int size, Start start_of) {
    const bool aligned = (size | from.head_stride) % 8 == 0;
    const unsigned per_row = width / 8;
    if (aligned && from.dtype == Pairs::TYPE) {
#pragma unroll 8
        for (unsigned first = 0; first < ROWS * per_row; first += THREADS) {
            const int row = (first + threadIdx.x) / per_row, column = (first + threadIdx.x) % per_row * 8;
            if (ROWS * per_row % THREADS && row >= ROWS) break;
            const int64_t start = start_of(row);
            const bool wanted = start >= 0 && column < size;
            start_copy(to + row * (width + PAD) + column,
                       (const uint16_t *)from.data + (wanted ? start + column : 0), wanted);
        }
        return;
    }
#pragma unroll 1
    for (unsigned at = threadIdx.x; at < ROWS * per_row; at += THREADS) {
        const int row = at / per_row, column = at % per_row * 8;
        const int64_t start = start_of(row);
        *(uint4 *)(to + row * (width + PAD) + column) =
            start >= 0 && column < size ? convert_eight<Pairs>(from, start + column, size - column, aligned)
                                        : uint4{};
    }
}

/* ---- A warp's work. A lane has two queries, eight apart ---- */

/* Scores become logits in base 2, or minus infinity where a query does not see. */
template <int OCTETS>
DEVICE_INLINE void mask_scores(const attention_call &call, const query_tile &tile, const sight (&sights)[2],
                               int first, int end, float (&scores)[OCTETS][4]) {
    const int own = first + threadIdx.x % 4 * 2, query = threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4;
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; i++) scores[i / 4][i % 4] *= call.scale * LOG2_E;
#pragma unroll
    for (int q = 0; q < 2; q++) {
        if (!call.relative_bias.data && first >= sights[q].begin && first + 8 * OCTETS <= sights[q].end)
            continue;
#pragma unroll
        for (int i = 0; i < 2 * OCTETS; i++)
            if (!sights[q].has(own + i / 2 * 8 + i % 2)) scores[i / 2][2 * q + i % 2] = -INFINITY;
        if (!call.relative_bias.data) continue;
        const uint16_t *terms = (const uint16_t *)call.relative_bias.data +
                                place_in(call.relative_bias, tile.row_of(query + 8 * q),
                                         tile.head_of(query + 8 * q) * (call.grid_height + call.grid_width));
#pragma unroll
        for (int i = 0; i < 2 * OCTETS; i++) {
            const unsigned position = min(own + i / 2 * 8 + i % 2, end - 1),
                           line = position / call.grid_width;
            const uint32_t both = terms[line] | terms[call.grid_height + position - line * call.grid_width]
                                                    << 16;
            const float2 bias =
                call.relative_bias.dtype == DTYPE_BF16 ? bf16_pairs::unpack(both) : f16_pairs::unpack(both);
            scores[i / 2][2 * q + i % 2] += (bias.x + bias.y) * LOG2_E;
        }
    }
}

DEVICE_INLINE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

template <int VALUE_OCTETS> struct running_softmax {
    float largest[2] = {-INFINITY, -INFINITY}, total[2] = {}; /* a total is this lane's share */
    float sums[VALUE_OCTETS][4] = {};

    /* Turns logits into weights. */
    template <int OCTETS> DEVICE_INLINE void weigh(float (&scores)[OCTETS][4]) {
#pragma unroll
        for (int q = 0; q < 2; q++) {
            float most = largest[q];
#pragma unroll
            for (int n = 0; n < OCTETS; n++)
                most = fmaxf(most, fmaxf(scores[n][2 * q], scores[n][2 * q + 1]));
            most = across_lanes(most, max_values(), 4);
            const float base = most == -INFINITY ? 0 : most, fade = power_of_two(largest[q] - base);
            largest[q] = most;
            total[q] *= fade;
#pragma unroll
            for (int i = 0; i < 2 * OCTETS; i++) {
                float &score = scores[i / 2][2 * q + i % 2];
                total[q] += score = power_of_two(score - base);
            }
#pragma unroll
            for (int n = 0; n < VALUE_OCTETS; n++) sums[n][2 * q] *= fade, sums[n][2 * q + 1] *= fade;
        }
    }

    template <class Pairs, int OCTETS>
    DEVICE_INLINE void add(const float (&weights)[OCTETS][4], const uint16_t *values) {
        constexpr int PITCH = VALUE_OCTETS * 8 + PAD;
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int k = 0; k < OCTETS; k += 2) {
            const float(&w)[4] = weights[k], (&x)[4] = weights[k + 1];
            const uint4 a = {Pairs::pack(w[0], w[1]), Pairs::pack(w[2], w[3]), Pairs::pack(x[0], x[1]),
                             Pairs::pack(x[2], x[3])};
#pragma unroll
            for (int n = 0; n < VALUE_OCTETS; n += 2) {
                const uint4 b =
                    load_matrices<true>(values + (k * 8 + lane % 16) * PITCH + n * 8 + lane / 16 * 8);
                multiply_add<Pairs>(sums[n], a, b.x, b.y);
                multiply_add<Pairs>(sums[n + 1], a, b.z, b.w);
            }
        }
    }
};

/* For 16 of the heads' columns, at which `keys` starts. */
template <class Pairs, int OCTETS>
DEVICE_INLINE void add_scores(float (&scores)[OCTETS][4], uint4 queries, const uint16_t *keys, int pitch) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int n = 0; n < OCTETS; n += 2) {
        const uint4 b = load_matrices(keys + (n * 8 + lane / 16 * 8 + lane % 8) * pitch + lane / 8 % 2 * 8);
        multiply_add<Pairs>(scores[n], queries, b.x, b.y);
        multiply_add<Pairs>(scores[n + 1], queries, b.z, b.w);
    }
}

/* ---- Results ---- */

DEVICE_INLINE float share_of(const attention_call &call, int head, float largest, float total) {
    return 1 / (call.sinks ? total + exp2f(call.sinks[head] * LOG2_E - largest) : total);
}

/* A split's result is its sums, in whole pairs, and then its largest logit and its total. */
__host__ DEVICE_INLINE int partial_sums(const attention_call &call) {
    return ROUND_UP(call.value_size, 2);
}

DEVICE_INLINE float *partial_at(const attention_call &call, int row, int head, int split) {
    return call.partials +
           (((size_t)row * call.heads + head) * call.splits + split) * (partial_sums(call) + 2);
}

template <class Pairs, int OCTETS>
DEVICE_INLINE void store_results(const attention_call &call, const query_tile &tile,
                                 const running_softmax<OCTETS> &softmax, int first_column, int split) {
    const int own = first_column + threadIdx.x % 4 * 2;
#pragma unroll
    for (int q = 0; q < 2; q++) {
        const int query = threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4 + 8 * q;
        const float total = across_lanes(softmax.total[q], add_values(), 4);
        if (query >= tile.count) continue;
        const int row = tile.row_of(query), head = tile.head_of(query);
        if (call.splits > 1) {
            float *partial = partial_at(call, row, head, split);
            if (own == 0) *(float2 *)(partial + partial_sums(call)) = {softmax.largest[q], total};
#pragma unroll
            for (int n = 0; n < OCTETS; n++)
                if (own + n * 8 < call.value_size)
                    *(float2 *)(partial + own + n * 8) = {softmax.sums[n][2 * q], softmax.sums[n][2 * q + 1]};
            continue;
        }
        uint16_t *out =
            (uint16_t *)call.out.data + (size_t)row * call.out.stride + head * call.out.head_stride + own;
        const float share = share_of(call, head, softmax.largest[q], total);
#pragma unroll
        for (int n = 0; n < OCTETS; n++) {
            const uint32_t both =
                Pairs::pack(softmax.sums[n][2 * q] * share, softmax.sums[n][2 * q + 1] * share);
            const int left = call.value_size - own - n * 8;
            if (left > 0 && call.value_size % 2 == 0) {
                *(uint32_t *)(out + n * 8) = both;
            } else if (left > 0) {
                out[n * 8] = (uint16_t)both;
                if (left > 1) out[n * 8 + 1] = (uint16_t)(both >> 16);
            }
        }
    }
}

/* A block takes a query. */
__global__ void __launch_bounds__(THREADS) merge_splits(const __grid_constant__ attention_call call) {
    __shared__ float factors[MAX_SPLITS];
    begin_kernel();
    const int row = blockIdx.x, head = blockIdx.y, lane = threadIdx.x;
    if (lane < WARP) {
        const float2 own = lane < call.splits
                               ? *(const float2 *)(partial_at(call, row, head, lane) + partial_sums(call))
                               : float2{-INFINITY, 0};
        const float largest = across_lanes(own.x, max_values()), factor = exp2f(own.x - largest);
        factors[lane] = factor * share_of(call, head, largest, across_lanes(own.y * factor, add_values()));
    }
    __syncthreads();
    for (int column = threadIdx.x; column < call.value_size; column += THREADS) {
        float shares[MAX_SPLITS], sum = 0; /* so that all the loads are under way at once */
#pragma unroll
        for (int i = 0; i < MAX_SPLITS; i++)
            shares[i] = i < call.splits ? partial_at(call, row, head, i)[column] : 0;
#pragma unroll
        for (int i = 0; i < MAX_SPLITS; i++) sum += shares[i] * factors[i];
        store_value(call.out.data, call.out.dtype,
                    (size_t)row * call.out.stride + head * call.out.head_stride + column, sum);
    }
}

/* ---- The kernel ---- */

/* Heads of up to KEY_WIDTH keep their queries in registers; 0 takes any size. Values that are wider than
 * VALUE_WIDTH are sliced among blocks. */
template <class Pairs, int KEY_WIDTH, int VALUE_WIDTH, int KEYS>
__global__ void __launch_bounds__(THREADS, KEY_WIDTH ? BLOCKS_PER_PROCESSOR : 1)
    attend(const __grid_constant__ attention_call call) {
    extern __shared__ __align__(16) uint16_t memory[];
    __shared__ int places[2][KEYS]; /* of the keys at hand on one side, and of the next on the other */
    release_next_kernel();
    const int width = KEY_WIDTH ? KEY_WIDTH : ROUND_UP(call.key_size, 16), pitch = width + PAD;
    uint16_t *queries = memory, *keys = queries + TILE_QUERIES * pitch, *values = keys + KEYS * pitch;
    const int lane = threadIdx.x % WARP, first_query = threadIdx.x / WARP * 16,
              first_column = blockIdx.z * VALUE_WIDTH;

    /* A prompt's last tiles see the most, so they go first. */
    const query_tile tile(call, (gridDim.x - 1 - blockIdx.x) / call.kv_heads, blockIdx.x % call.kv_heads);
    if (tile.count <= 0) return await_earlier_kernels();
    const int2 reach = tile.reach(call);
    const int share = DIV_UP(reach.y - reach.x, KEYS * call.splits) * KEYS;
    const int begin = reach.x + blockIdx.y * share, end = min(begin + share, reach.y);
    const sight sights[2] = {tile.sight_of(call, first_query + lane / 4),
                             tile.sight_of(call, first_query + lane / 4 + 8)};

    const auto find_place = [&](int first) {
        return threadIdx.x < KEYS && first + (int)threadIdx.x < end ? tile.place_of(call, first + threadIdx.x)
                                                                    : -1;
    };
    const auto load_heads = [&](uint16_t *to, int to_width, const head_rows &from, int offset, int size,
                                int side) {
        offset += tile.kv_head * from.head_stride;
        load_tile<Pairs, KEYS>(to, to_width, from, size,
                               [&](int key) { return (int64_t)places[side][key] * from.stride + offset; });
    };
    const auto load_keys = [&](int side) { load_heads(keys, width, call.keys, 0, call.key_size, side); };
    const auto load_values = [&](int side) {
        load_heads(values, VALUE_WIDTH, call.values, first_column, call.value_size - first_column, side);
    };

    if (threadIdx.x < KEYS) places[0][threadIdx.x] = find_place(begin);
    __syncthreads();
    await_earlier_kernels();
    running_softmax<VALUE_WIDTH / 8> softmax;
    if (begin >= end) return store_results<Pairs>(call, tile, softmax, first_column, blockIdx.y);
    load_keys(0);
    load_values(0);
    load_tile<Pairs, TILE_QUERIES>(queries, width, call.queries, call.key_size, [&](int query) {
        return query < tile.count ? (int64_t)tile.row_of(query) * call.queries.stride +
                                        tile.head_of(query) * call.queries.head_stride
                                  : -1;
    });
    await_copies();

    const bool has_queries = first_query < tile.count;
    const uint16_t *own_queries = queries + (first_query + lane % 16) * pitch + lane / 16 * 8;
    uint4 kept_queries[KEY_WIDTH ? KEY_WIDTH / 16 : 1];
#pragma unroll
    for (int k = 0; k < KEY_WIDTH / 16; k++) kept_queries[k] = load_matrices(own_queries + k * 16);

    for (int first = begin, side = 0; first < end; first += KEYS, side ^= 1) {
        const int next_place = find_place(first + KEYS);
        if (first > begin) {
            await_copies(); /* the keys are here, and the last values are used up */
            load_values(side);
        }
        float scores[KEYS / 8][4] = {};
        if (has_queries) {
#pragma unroll
            for (int k = 0; k < KEY_WIDTH / 16; k++)
                add_scores<Pairs>(scores, kept_queries[k], keys + k * 16, pitch);
#pragma unroll 4
            for (int k = KEY_WIDTH; k < width; k += 16)
                add_scores<Pairs>(scores, load_matrices(own_queries + k), keys + k, pitch);
        }
        if (threadIdx.x < KEYS) places[side ^ 1][threadIdx.x] = next_place;
        await_copies(); /* the values are here, and the keys are used up */
        if (first + KEYS < end) load_keys(side ^ 1);
        if (!has_queries) continue;
        mask_scores(call, tile, sights, first, end, scores);
        softmax.weigh(scores);
        softmax.template add<Pairs>(scores, values);
    }
    store_results<Pairs>(call, tile, softmax, first_column, blockIdx.y);
}

struct variant {
    int key_width, value_width, keys;
    void (*for_bf16)(attention_call), (*for_f16)(attention_call);
};

template <int... SIZES>
constexpr variant VARIANT = {SIZES..., attend<bf16_pairs, SIZES...>, attend<f16_pairs, SIZES...>};
constexpr variant VARIANTS[] = {VARIANT<64, 64, 64>, VARIANT<128, 128, 64>, VARIANT<0, 256, 32>};

const variant &variant_for(const attention_call *call) {
    const variant *found = VARIANTS;
    while (found->key_width && MAX(call->key_size, call->value_size) > found->key_width) found++;
    return *found;
}

dim3 grid_for(const attention_call *call) {
    const int tiles = tiles_before(call->step.rows, call->step.sequence_count, call->heads / call->kv_heads);
    return dim3(tiles * call->kv_heads, call->splits,
                DIV_UP(call->value_size, variant_for(call).value_width));
}

} // namespace

/* It looks at no length, since a graph must serve them all. */
size_t attention_plan(const launcher *on, attention_call *call) {
    const dim3 grid = grid_for(call);
    const int room = 2 * BLOCKS_PER_PROCESSOR * on->processors / (int)MAX(grid.x * grid.z, 1u);
    call->splits = MAX(MIN(room, MAX_SPLITS), 1);
    return call->splits == 1
               ? 0
               : sizeof(float) * call->step.rows * call->heads * call->splits * (partial_sums(*call) + 2);
}

cudaError_t launch_attention(const launcher *on, const attention_call *call) {
    const variant &chosen = variant_for(call);
    const size_t width = chosen.key_width ? chosen.key_width : ROUND_UP(call->key_size, 16);
    const size_t values =
        (TILE_QUERIES + chosen.keys) * (width + PAD) + chosen.keys * (chosen.value_width + PAD);
    const cudaError_t status =
        launch(on, call->queries.dtype == DTYPE_BF16 ? chosen.for_bf16 : chosen.for_f16,
               {grid_for(call), THREADS, values * sizeof(uint16_t)}, *call);
    if (status || call->splits == 1) return status;
    return launch(on, merge_splits, {dim3(call->step.rows, call->heads), THREADS}, *call);
}
