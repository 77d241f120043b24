/* Plain C for quantized weights. */
#include <float.h>

#include "device/cpu/code_panel.h"

enum { COLUMNS = 16, TILE_ROWS = 6, CHUNK_BYTES = COLUMNS * CHUNK };

static float run_scale(const struct code_layout *layout, struct rounding rounding, const float *values) {
    float largest = 0;
    for (int i = 0; i < layout->run; i++) {
        if (!isfinite(values[i])) return NAN;
        largest = MAX(largest, fabsf(values[i]));
    }
    if (rounding.scale != 0) return rounding.scale;
    return layout->carrier == CARRIER_FLOAT ? 1 : MAX(largest / INT8_MAX, FLT_MIN);
}

static void encode(const struct code_layout *layout, struct rounding rounding, const float *values, int runs,
                   char *out) {
    const bool floats = layout->carrier == CARRIER_FLOAT;
    for (int run = 0; run < runs; run++, values += layout->run, out += encoded_run_bytes(layout)) {
        const float scale = run_scale(layout, rounding, values);
        float sum = 0;
        for (int i = 0; i < layout->run; i++) {
            float value = values[i];
            if (!floats || rounding.scale != 0)
                value = rintf(fmaxf(fminf(value / scale + rounding.zero, INT8_MAX), INT8_MIN));
            if (floats)
                ((float *)(out + RUN_HEAD_BYTES))[i] = value;
            else
                ((int8_t *)(out + RUN_HEAD_BYTES))[i] = (int8_t)value;
            sum += value;
        }
        *(int32_t *)out = floats ? 0 : -layout->excess * (int32_t)sum;
        ((struct run_tail *)(out + encoded_run_bytes(layout)))[-1] = (struct run_tail){scale, sum * scale};
    }
}

static void widen_scales(const struct code_layout *layout, const char *panel, float *out) {
    for (int run = 0; run < layout->runs; run++, out += (1 + layout->has_offsets) * COLUMNS) {
        for (int column = 0; column < COLUMNS; column++) {
            const struct unit_scales unit = code_panel_scales(layout, panel, run / layout->unit_runs, column);
            out[column] = unit.scale * layout->factor;
            if (layout->has_offsets)
                out[COLUMNS + column] = -unit.scale * ((float)unit.zero_point + layout->shift) - unit.minimum;
        }
    }
}

static void add_plane(uint8_t *restrict out, const uint8_t *restrict plane, int width, int to) {
    enum { SIZE = CHUNK_BYTES / CHUNK_VECTORS };
    for (int vector = 0; vector < width; vector++, plane += SIZE)
        for (int from = 0; from < 8; from += width, out += SIZE)
            for (int i = 0; i < SIZE; i++) out[i] |= (uint8_t)((plane[i] >> from & ((1 << width) - 1)) << to);
}

static void unpack(const struct tile *tile, void *out) {
    const struct code_layout *layout = tile->layout;
    const int low = low_plane_bits(layout->bits);
    const uint8_t *chunk = tile->panel;
    for (size_t first = 0; first < (size_t)chunk_count(layout) * CHUNK_BYTES; first += CHUNK_BYTES) {
        uint8_t bytes[CHUNK_BYTES] = {0};
        add_plane(bytes, chunk, low, 0);
        add_plane(bytes, chunk + CHUNK_BYTES / 8 * low, layout->bits - low, low);
        chunk += CHUNK_BYTES / 8 * layout->bits;
        for (int i = 0; layout->looks_up && i < CHUNK_BYTES; i++) bytes[i] = layout->table[bytes[i]];
        if (layout->carrier == CARRIER_FLOAT)
            for (int i = 0; i < CHUNK_BYTES; i++)
                ((float *)out)[first + i] = e4m3_to_f32(bytes[i]) / E4M3_SHRINK;
        else
            memcpy((uint8_t *)out + first, bytes, CHUNK_BYTES);
    }
}

static void sum_integers(const uint8_t *bytes, const char *input, int run, float sums[COLUMNS]) {
    const int8_t *values = (const int8_t *)input + RUN_HEAD_BYTES;
    int32_t exact[COLUMNS] = {0};
    for (int k = 0; k < run; k++)
        for (int i = 0; i < COLUMNS; i++) exact[i] += (int16_t)(bytes[k * COLUMNS + i] * values[k]);
    for (int i = 0; i < COLUMNS; i++) sums[i] = (float)(exact[i] + *(const int32_t *)input);
}

static void sum_floats(const float *weights, const char *input, int run, float sums[restrict COLUMNS]) {
    const float *values = (const float *)(input + RUN_HEAD_BYTES);
    for (int k = 0; k < run; k++)
        for (int i = 0; i < COLUMNS; i++) sums[i] += weights[k * COLUMNS + i] * values[k];
}

static void multiply(const struct tile *tile, int rows) {
    const struct code_layout *layout = tile->layout;
    const size_t run_bytes = encoded_run_bytes(layout);
    const int count = layout->run * COLUMNS;
    const bool floats = layout->carrier == CARRIER_FLOAT;
    for (int row = 0; row < rows; row++)
        for (int i = 0; i < COLUMNS; i++)
            tile->out[row * tile->out_stride + i] = tile->bias ? tile->bias[i] : 0;

    for (size_t run = 0; run < (size_t)layout->runs; run++) {
        const float *scales = tile->scales + run * (1 + layout->has_offsets) * COLUMNS;
        for (int row = 0; row < rows; row++) {
            const char *input = (const char *)tile->input + row * tile->input_stride + run * run_bytes;
            const struct run_tail tail = ((const struct run_tail *)(input + run_bytes))[-1];
            float sums[COLUMNS] = {0}, *out = tile->out + row * tile->out_stride;
            if (floats)
                sum_floats((const float *)tile->panel + run * count, input, layout->run, sums);
            else
                sum_integers((const uint8_t *)tile->panel + run * count, input, layout->run, sums);
            for (int i = 0; i < COLUMNS; i++) out[i] += sums[i] * (scales[i] * tail.scale);
            for (int i = 0; layout->has_offsets && i < COLUMNS; i++)
                out[i] += scales[COLUMNS + i] * tail.total;
        }
    }
}

static double run_at_peak(int iterations) {
    static volatile char source = 1;
    uint8_t bytes[MAX_RUN * COLUMNS];
    int32_t input[1 + MAX_RUN / sizeof(int32_t)];
    memset(bytes, source, sizeof bytes);
    memset(input, source, sizeof input);
    float sums[COLUMNS], total = 0;
    const int passes = DIV_UP(iterations, MAX_RUN);
    for (int pass = 0; pass < passes; pass++) {
        bytes[0] = (uint8_t)source;
        sum_integers(bytes, (const char *)input, MAX_RUN, sums);
        for (int i = 0; i < COLUMNS; i++) total += sums[i];
    }
    return total > 0 ? 2.0 * MAX_RUN * COLUMNS * passes : 0;
}

void kernels_add_portable_codes(struct cpu_kernels *kernels) {
    kernels->codes[CARRIER_INT8] = kernels->codes[CARRIER_FLOAT] = (struct code_kernel){
        .columns = COLUMNS,
        .depth_group = 1,
        .tile_rows = TILE_ROWS,
        .encode = encode,
        .widen_scales = widen_scales,
        .unpack = unpack,
        .multiply = multiply,
    };
    kernels->run_int8_at_peak = run_at_peak;
}
