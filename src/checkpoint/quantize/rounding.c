#include "checkpoint/quantize/rounding.h"

#include "base/minifloat.h"

#define EACH_ROW _Pragma("GCC unroll 2") for (int row = 0; row < ROUNDED_ROWS; row++)
#define LEAST_SCALE 0x1p-100f

enum { EXPONENT_BITS = 0x7F800000 };

struct levels {
    float lowest, highest, last_dense_binade, shift;
};

static struct levels levels_of(const struct quant_target *target) {
    const float binade = target->dense_until / 2;
    return (struct levels){target->lowest, target->highest, binade, 0x1.8p23f * target->unit / binade};
}

/* Adding a number whose last bit is the spacing of the levels rounds to them, with ties to even. */
ALWAYS_INLINE float nearest_level(struct levels levels, float value) {
    value = MAX(value, levels.lowest);
    value = MIN(value, levels.highest);
    const float binade = f32_from_bits(f32_to_bits(value) & EXPONENT_BITS);
    const float magic = MAX(binade, levels.last_dense_binade) * levels.shift;
    return value + magic - magic;
}

/* A power of two rounds up, so that the largest weight stays within its reach. */
static float storable_scale(const struct quant_format *format, float scale) {
    if (!(fabsf(scale) >= LEAST_SCALE)) return LEAST_SCALE;
    if (format->scales == SCALES_E8M0) return f32_from_bits((f32_to_bits(scale) + 0x7FFFFF) & EXPONENT_BITS);
    return bf16_to_f32(f32_to_bf16(scale));
}

/* Sums over a block, each term weighted by its column's cost. */
struct block_fit {
    float level_by_weight[ROUNDED_ROWS], level_by_level[ROUNDED_ROWS];
};

ALWAYS_INLINE struct block_fit fit_block(struct levels levels, const struct weight_column *weights,
                                         const float *costs, size_t count, struct weight_column scales) {
    struct block_fit fit = {0};
    struct weight_column inverses;
    EACH_ROW inverses.rows[row] = 1 / scales.rows[row];
    for (size_t i = 0; i < count; i++) {
        const float cost = costs ? costs[i] : 1;
        EACH_ROW {
            const float level = nearest_level(levels, weights[i].rows[row] * inverses.rows[row]);
            fit.level_by_weight[row] += cost * level * weights[i].rows[row];
            fit.level_by_level[row] += cost * level * level;
        }
    }
    return fit;
}

/* With their signs, where a scale may be negative. */
ALWAYS_INLINE struct weight_column largest_weights(const struct quant_target *target,
                                                   const struct weight_column *weights, size_t count) {
    struct weight_column high = {0}, low = {0};
    for (size_t i = 0; i < count; i++) {
        EACH_ROW high.rows[row] = MAX(high.rows[row], weights[i].rows[row]);
        EACH_ROW low.rows[row] = MIN(low.rows[row], weights[i].rows[row]);
    }
    const float sign = target->lowest == -target->highest ? -1 : 1;
    EACH_ROW high.rows[row] = high.rows[row] >= -low.rows[row] ? high.rows[row] : sign * low.rows[row];
    return high;
}

/* Tries each reach, refits a scale that need not be a power of two by least squares, and keeps the best. */
ALWAYS_INLINE struct weight_column choose_scales(const struct quant_target *target,
                                                 const struct weight_column *weights, const float *costs,
                                                 size_t count) {
    const struct quant_format *format = &target->format;
    const struct weight_column largest = largest_weights(target, weights, count);
    struct weight_column best, scales;
    float best_savings[ROUNDED_ROWS] = {0};
    EACH_ROW best.rows[row] = storable_scale(format, largest.rows[row] / target->reaches[0]);
    for (int i = 0; i < MAX_REACHES && target->reaches[i] != 0 && target->reaches[1] != 0; i++) {
        EACH_ROW scales.rows[row] = storable_scale(format, largest.rows[row] / target->reaches[i]);
        const struct block_fit fit = fit_block(levels_of(target), weights, costs, count, scales);
        EACH_ROW {
            const float scale =
                format->scales == SCALES_E8M0
                    ? scales.rows[row]
                    : storable_scale(format, fit.level_by_weight[row] / fit.level_by_level[row]);
            const float saving = scale * (2 * fit.level_by_weight[row] - scale * fit.level_by_level[row]);
            const bool better = saving > best_savings[row] && isfinite(saving);
            best.rows[row] = better ? scale : best.rows[row];
            best_savings[row] = better ? saving : best_savings[row];
        }
    }
    return best;
}

/* Turns the weights into levels. `drift` is U'e. */
ALWAYS_INLINE void round_in_order(struct levels levels, const struct input_profile *profile,
                                  struct weight_column *weights, size_t columns,
                                  const struct weight_column *scales, uint32_t block_size) {
    const int rank = profile->rank;
    struct weight_column drift[MAX_PROFILE_RANK] = {0};
    for (size_t place = 0; place < columns; place++) {
        const uint32_t column = rank ? (uint32_t)profile->order[place] : (uint32_t)place;
        const float *direction = rank ? profile->steps + 2 * place * rank : NULL;
        const struct weight_column weight = weights[column], scale = scales[column / block_size];
        struct weight_column moves[RANK_MULTIPLE] = {0}, level, error;
        for (int i = 0; i < rank; i += RANK_MULTIPLE)
#pragma GCC unroll 4
            for (int k = 0; k < RANK_MULTIPLE; k++)
                EACH_ROW moves[k].rows[row] += direction[rank + i + k] * drift[i + k].rows[row];
        EACH_ROW {
            const float move =
                (moves[0].rows[row] + moves[1].rows[row]) + (moves[2].rows[row] + moves[3].rows[row]);
            level.rows[row] = nearest_level(levels, (weight.rows[row] - move) / scale.rows[row]);
            error.rows[row] = level.rows[row] * scale.rows[row] - weight.rows[row];
        }
        weights[column] = level;
        for (int i = 0; i < rank; i++) EACH_ROW drift[i].rows[row] += direction[i] * error.rows[row];
    }
}

static void write_codes(const struct quant_format *format, const struct weight_column *levels, size_t columns,
                        int row, uint8_t *codes) {
    if (format->codes == CODES_E4M3)
        for (size_t i = 0; i < columns; i++) codes[i] = f32_to_e4m3(levels[i].rows[row]);
    else if (format->codes == CODES_E2M1)
        for (size_t i = 0; i < columns; i++) codes[i] = f32_to_e2m1(levels[i].rows[row]);
    else
        for (size_t i = 0; i < columns; i++) codes[i] = (uint8_t)((int)levels[i].rows[row] + format->zero);
}

size_t rounding_columns(const struct quant_target *target, size_t columns) {
    return columns + DIV_UP(columns, quant_block_size(&target->format, columns));
}

void round_rows(const struct quant_target *target, const struct input_profile *profile,
                struct weight_column *weights, size_t columns, size_t row_count, void *out) {
    const size_t block_size = quant_block_size(&target->format, columns),
                 blocks = DIV_UP(columns, block_size);
    struct weight_column *scales = weights + columns;
    for (size_t block = 0, first = 0; block < blocks; block++, first += block_size)
        scales[block] = choose_scales(target, weights + first, profile->costs ? profile->costs + first : NULL,
                                      MIN(block_size, columns - first));
    round_in_order(levels_of(target), profile, weights, columns, scales, (uint32_t)block_size);
    for (int row = 0; row < (int)row_count; row++) {
        const struct quant_row arrays = quant_row_at(&target->format, columns, out, row);
        for (size_t block = 0; block < blocks; block++) arrays.scales[block] = scales[block].rows[row];
        write_codes(&target->format, weights, columns, row, arrays.codes);
    }
}
