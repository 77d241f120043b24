#include "checkpoint/quantize/targets.h"

#include <strings.h>

#include "base/minifloat.h"

/* Integer scales are bfloat16, which other loaders cast them to. A 4-bit one may be negative, so that the
 * largest weight can have the level -8 whatever its sign. */
/* clang-format off */
static const struct quant_target targets[] = {
    {.format = {.name = "w8a8_int8", .codes = CODES_LINEAR, .bits = 8, .zero = 128,
                .scales = SCALES_BF16, .input = INPUT_INT8},
     .lowest = -127, .highest = 127, .unit = 1, .dense_until = 256, .reaches = {127},
     .calibration_tokens = 256, .smoothing = 0.5f, .greatest_factor = 16,
     .stored = {"int-quantized", "", "I8", 8}},

    {.format = {.name = "w4a8_int8", .codes = CODES_LINEAR, .bits = 4, .zero = 8, .block = 32,
                .scales = SCALES_BF16, .input = INPUT_INT8},
     .lowest = -8, .highest = 7, .unit = 1, .dense_until = 256, .reaches = {-8, -7, -7.5f, -8.5f, -9, 7},
     .calibration_tokens = 1024, .rank = 16, .smoothing = 0.35f, .greatest_factor = 16,
     .stored = {"pack-quantized", "_packed", "I32", 32}},

    {.format = {.name = "mxfp8", .codes = CODES_E4M3, .bits = 8, .block = MX_BLOCK,
                .scales = SCALES_E8M0, .input = INPUT_MXFP8},
     .lowest = -E4M3_MAX, .highest = E4M3_MAX, .unit = 0x1p-9f, .dense_until = 0x1p-5f, .reaches = {E4M3_MAX},
     .stored = {"mxfp8-quantized", "", "F8_E4M3", 8}},

    {.format = {.name = "mxfp4", .codes = CODES_E2M1, .bits = 4, .block = MX_BLOCK,
                .scales = SCALES_E8M0, .input = INPUT_MXFP8},
     .lowest = -E2M1_MAX, .highest = E2M1_MAX, .unit = 0.5f, .dense_until = 2, .reaches = {E2M1_MAX, 8},
     .calibration_tokens = 1024, .rank = 16, .smoothing = 0.3f, .greatest_factor = 3,
     .stored = {"mxfp4-pack-quantized", "_packed", "U8", 8}},
};
/* clang-format on */

const struct quant_target *quant_target_find(const char *name) {
    for (size_t i = 0; i < COUNT_OF(targets); i++)
        if (strcasecmp(name, targets[i].format.name) == 0) return &targets[i];
    return NULL;
}
