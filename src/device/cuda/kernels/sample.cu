/* Draws a token from each row of logits, by the rules of the host's sampler. A block takes a row.
 *
 * Logits have 16 bits, so top-k and top-p need no sort: counting the tokens that have each value gives both
 * the number and the weight of those above it. */
#include "device/cuda/kernels/common.cuh"

namespace {

constexpr int THREADS = 1024, BINS_PER_THREAD = 8, BINS = THREADS * BINS_PER_THREAD;

struct rule_list {
    static constexpr int MOST = 128;
    draw_rule rules[MOST];
};

/* A key sorts as its logit does. NaNs lie beyond both infinities. */
DEVICE_INLINE int key_of(unsigned bits) {
    return bits > 0x8000 ? 0xFFFF - bits : bits | 0x8000;
}

struct logit_row {
    const uint4 *vectors;
    int size;
    dtype type;
    float largest, inverse_temperature;

    DEVICE_INLINE float logit(int key) const {
        const uint32_t bits = key & 0x8000 ? key & 0x7FFF : 0xFFFF - key;
        return (type == DTYPE_BF16 ? bf16_pairs::unpack(bits) : f16_pairs::unpack(bits)).x;
    }

    DEVICE_INLINE float weight(int key) const {
        return __expf((logit(key) - largest) * inverse_temperature);
    }

    /* Calls visit(token, key) for the tokens of some vectors of eight. */
    template <class Visit> DEVICE_INLINE void each(int first, int end, int step, Visit visit) const {
#pragma unroll 4
        for (int vector = first; vector < end; vector += step) {
            const uint4 v = vectors[vector];
            const uint32_t words[] = {v.x, v.y, v.z, v.w};
            FOR_EIGHT(i)
            if (vector * 8 + i < size) visit(vector * 8 + i, key_of(words[i / 2] >> i % 2 * 16 & 0xFFFF));
        }
    }

    template <class Visit> DEVICE_INLINE void each(Visit visit) const {
        each(threadIdx.x, DIV_UP(size, 8), THREADS, visit);
    }
};

/* The tokens above `key` stay, and the first `ties` of those at it. */
struct cutoff {
    int key, ties;
};

/* Goes down from the top key, a window of values at a time, to the first that the filters do not keep whole.
 */
DEVICE_INLINE cutoff find_cutoff(const logit_row &row, const draw_rule &rule, int top_key) {
    __shared__ int counts[BINS];
    double mass_left = INFINITY;
    int tokens_left = rule.top_k < 0 ? row.size : rule.top_k;
    if (rule.top_p < 1) {
        float own = 0;
        row.each([&](int, int key) { own += row.weight(key); });
        mass_left = rule.top_p * across_block((double)own, add_values());
    }
    for (; top_key >= 0 && (rule.top_p < 1 || rule.top_k >= 0); top_key -= BINS) {
        for (int bin = threadIdx.x; bin < BINS; bin += THREADS) counts[bin] = 0;
        __syncthreads();
        row.each([&](int, int key) {
            if ((unsigned)(top_key - key) < BINS) atomicAdd(&counts[top_key - key], 1);
        });
        __syncthreads();

        const int first = threadIdx.x * BINS_PER_THREAD, end = first + BINS_PER_THREAD;
        int own_tokens = 0, all_tokens;
        double own_mass = 0, all_mass;
        for (int bin = first; bin < end; bin++)
            if (counts[bin])
                own_tokens += counts[bin], own_mass += (double)counts[bin] * row.weight(top_key - bin);
        int tokens = tokens_left - sum_before(own_tokens, &all_tokens);
        double mass = mass_left - sum_before(own_mass, &all_mass);

        uint64_t found = 0; /* the key, plus one, above the ties */
        for (int bin = first; bin < end && !found; bin++) {
            if (counts[bin] == 0) continue;
            const double weight = row.weight(top_key - bin);
            const int kept = mass < 0 ? 0 : (int)fmin((double)max(tokens, 0), floor(mass / weight) + 1);
            if (kept < counts[bin]) found = (uint64_t)(top_key - bin + 1) << 32 | kept;
            tokens -= counts[bin], mass -= counts[bin] * weight;
        }
        if ((found = across_block(found, max_values())))
            return {(int)(found >> 32) - 1, (int)(uint32_t)found};
        tokens_left -= all_tokens, mass_left -= all_mass;
    }
    return {-1, 0};
}

/* Each thread weighs a stretch of the tokens, and the one in whose stretch the draw falls walks it again.
 * Returns the token, or -1 where rounding left none. */
DEVICE_INLINE int walk(const logit_row &row, const draw_rule &rule, cutoff cut) {
    const int vectors = DIV_UP(row.size, 8), stretch = DIV_UP(vectors, THREADS);
    const int first = threadIdx.x * stretch, end = min(first + stretch, vectors);
    const auto kept_weight = [&](int key) {
        const float weight = row.weight(key);
        return weight >= rule.min_p ? weight : 0;
    };
    double own = 0, total;
    int own_ties = 0, all_ties;
    row.each(first, end, 1, [&](int, int key) {
        if (key > cut.key) own += kept_weight(key);
        own_ties += key == cut.key;
    });
    int ties_left = cut.ties - sum_before(own_ties, &all_ties);
    if (own_ties) own += (double)max(min(own_ties, ties_left), 0) * kept_weight(cut.key);
    const double before = sum_before(own, &total);

    double left = rule.fraction * total - before;
    int drawn = -1;
    if (left >= 0 && left < own)
        row.each(first, end, 1, [&](int token, int key) {
            const bool kept = key > cut.key || (key == cut.key && ties_left-- > 0);
            if (kept && left >= 0 && (left -= kept_weight(key)) < 0) drawn = token;
        });
    return across_block(drawn + 1, max_values()) - 1;
}

__global__ void __launch_bounds__(THREADS)
    draw(card_rows logits, const __grid_constant__ rule_list list, int32_t *tokens) {
    begin_kernel();
    const draw_rule rule = list.rules[blockIdx.x];
    logit_row row = {(const uint4 *)((const uint16_t *)logits.data + place_in(logits, blockIdx.x, 0)),
                     logits.width, logits.dtype};

    int highest = -1, lowest = 0xFFFF, best = 0;
    row.each([&](int token, int key) {
        if (key > highest) highest = key, best = token;
        lowest = min(lowest, key);
    });
    const uint64_t top =
        across_block(highest < 0 ? 0 : (uint64_t)highest << 32 | ~(uint32_t)best, max_values());
    row.largest = row.logit((int)(top >> 32));
    row.inverse_temperature = 1 / rule.temperature;
    int token = (int)~(uint32_t)top;

    if (__syncthreads_or(highest >= 0 && isnan(row.logit(lowest))) || !isfinite(row.largest)) {
        token = -1;
    } else if (rule.temperature > 0) {
        const int drawn = walk(row, rule, find_cutoff(row, rule, (int)(top >> 32)));
        if (drawn >= 0) token = drawn;
    }
    if (threadIdx.x == 0) tokens[blockIdx.x] = token;
}

} // namespace

cudaError_t launch_draw(const launcher *on, int rows, card_rows logits, const draw_rule *host_rules,
                        int32_t *tokens) {
    cudaError_t status = cudaSuccess;
    for (int first = 0; !status && first < rows; first += rule_list::MOST) {
        const int count = MIN(rows - first, rule_list::MOST);
        rule_list list = {};
        if (host_rules) memcpy(list.rules, host_rules + first, count * sizeof *host_rules);
        status = launch(on, draw, {dim3(count), THREADS}, logits, list, tokens + first);
        logits.data = (uint16_t *)logits.data + (size_t)count * logits.stride;
    }
    return status;
}
