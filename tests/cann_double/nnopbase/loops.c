#include "nnopbase/loops.h"

#include <string.h>

static float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

// Masks in place of branches, so that it vectorizes.
static float from_half(uint32_t half) {
    int32_t code = (int32_t)(half & 0x7FFF);
    uint32_t tiny = -(uint32_t)(code < 0x400), endless = -(uint32_t)(code >= 0x7C00);
    uint32_t normal = (((uint32_t)code << 13) + ((127 - 15) << 23)) | (endless & 0x7F800000);
    uint32_t subnormal = to_bits((float)code * 0x1p-24F);
    return from_bits((half & 0x8000) << 16 | (subnormal & tiny) | (normal & ~tiny));
}

static const float *table_for(enum type type) {
    static float tables[TYPE_LIMIT][256];
    static bool filled[TYPE_LIMIT];
    for (int code = 0; !filled[type] && code < 1 << type_bits(type); code++)
        tables[type][code] = (float)number_decode(type, code);
    filled[type] = true;
    return tables[type];
}

void loop_widen(enum type type, const void *data, int64_t first, int64_t stride, int64_t count, float *out) {
    const uint16_t *halves = data;
    if (stride == 1 && type == BF16) {
        for (int64_t i = 0; i < count; i++) out[i] = from_bits((uint32_t)halves[first + i] << 16);
    } else if (stride == 1 && type == F16) {
        for (int64_t i = 0; i < count; i++) out[i] = from_half(halves[first + i]);
    } else if (stride == 1 && type == I8) {
        for (int64_t i = 0; i < count; i++) out[i] = ((const int8_t *)data)[first + i];
    } else if (type == F32) {
        for (int64_t i = 0; i < count; i++) out[i] = ((const float *)data)[first + i * stride];
    } else if (type_bits(type) <= 8) {
        const float *table = table_for(type);
        for (int64_t i = 0; i < count; i++) out[i] = table[bits_load(type, data, first + i * stride)];
    } else {
        for (int64_t i = 0; i < count; i++)
            out[i] = (float)number_decode(type, bits_load(type, data, first + i * stride));
    }
}

float loop_dot(const float *a, const float *b, int64_t count, bool backwards) {
    enum { VECTORS = 4, LANES = 4, STEP = VECTORS * LANES };
    typedef float vector
        __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));
    vector sums[VECTORS] = {0};
    int64_t at = 0;
    for (; at + STEP <= count; at += STEP)
        for (int i = 0; i < VECTORS; i++)
            sums[i] += ((const vector *)(a + at))[i] * ((const vector *)(b + at))[i];
    vector lanes = backwards ? sums[3] + sums[2] + sums[1] + sums[0] : sums[0] + sums[1] + sums[2] + sums[3];
    float sum = (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
    for (; at < count; at++) sum += a[at] * b[at];
    return sum;
}

void loop_add_scaled(float *restrict sums, float factor, const float *restrict values, int64_t count) {
    for (int64_t i = 0; i < count; i++) sums[i] += factor * values[i];
}
