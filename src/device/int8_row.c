#include "device/int8_row.h"

#include <float.h>
#include <math.h>

#include "base/dtype.h"

/* Loops over a constant count are vectorized. */
enum { RUN = 16 };

static float scale_of(float magnitude) {
    const float scale = magnitude / INT8_MAX;
    return scale < FLT_MIN ? FLT_MIN : scale;
}

/* The bits of magnitudes sort as they do, with a NaN above all. */
ALWAYS_INLINE int32_t largest_bits(const float *values, int count, int32_t largest) {
    for (int i = 0; i < count; i++) {
        const int32_t bits = (int32_t)(f32_to_bits(values[i]) & INT32_MAX);
        largest = MAX(largest, bits);
    }
    return largest;
}

ALWAYS_INLINE void round_run(const float *restrict values, int count, float scale, int8_t *restrict codes) {
    const float magic = 0x1.8p23f; /* a sum with this is whole */
    for (int i = 0; i < count; i++) codes[i] = (int8_t)(int32_t)(values[i] / scale + magic - magic);
}

void int8_row_pack(const float *values, int width, char *packed) {
    const int whole = width / RUN * RUN;
    int32_t largest = largest_bits(values + whole, width - whole, 0);
    for (int first = 0; first < whole; first += RUN) largest = largest_bits(values + first, RUN, largest);
    const float magnitude = f32_from_bits((uint32_t)largest), scale = scale_of(magnitude);
    int8_t *codes = (int8_t *)packed + sizeof magnitude;
    memcpy(packed, &magnitude, sizeof magnitude);
    if (!isfinite(magnitude)) {
        memset(codes, INT8_MAX, width);
        return;
    }
    for (int first = 0; first < whole; first += RUN) round_run(values + first, RUN, scale, codes + first);
    round_run(values + whole, width - whole, scale, codes + whole);
}

/* 127 times the scale may miss the magnitude by a bit, and so give another scale. The top code therefore
 * stands for the magnitude itself. */
ALWAYS_INLINE void widen_run(const int8_t *restrict codes, int count, float magnitude,
                             float *restrict values) {
    const float scale = scale_of(magnitude);
    for (int i = 0; i < count; i++) {
        const float code = codes[i], value = code * scale, top = copysignf(magnitude, code);
        values[i] = fabsf(code) == INT8_MAX ? top : value;
    }
}

void int8_row_unpack(const char *packed, int width, float *values) {
    const int whole = width / RUN * RUN;
    float magnitude;
    const int8_t *codes = (const int8_t *)packed + sizeof magnitude;
    memcpy(&magnitude, packed, sizeof magnitude);
    for (int first = 0; first < whole; first += RUN) widen_run(codes + first, RUN, magnitude, values + first);
    widen_run(codes + whole, width - whole, magnitude, values + whole);
}
