#include "checkpoint/quant/layouts.h"

/* clang-format off */
const struct layout layouts[LAYOUT_COUNT] = {
    [LAYOUT_INT8] = {
        .codes = {"", "I8"}, .scales = {"_scale"}, .zero_points = {"_zero_point", "I8"}, .groups = "_g_idx",
        .byte_each = true, .twos_complement = true},
    [LAYOUT_PACKED_INT] = {
        .codes = {"_packed", "I32"}, .scales = {"_scale"},
        .zero_points = {"_zero_point", "I32", {.packed_down = true}}, .groups = "_g_idx"},
    [LAYOUT_FP8] = {
        .kind = CODES_E4M3, .codes = {"", "F8_E4M3"}, .scales = {"_scale"}},
    [LAYOUT_BLOCK_FP8] = {
        .kind = CODES_E4M3, .codes = {"", "F8_E4M3"}, .scales = {"_scale_inv"}}, /* which still multiplies */
    [LAYOUT_PACKED_MXFP4] = {
        .kind = CODES_E2M1, .codes = {"_packed", "U8"}, .scales = {"_scale"}},
    [LAYOUT_GPT_OSS_MXFP4] = {
        .kind = CODES_E2M1, .codes = {"_blocks", "U8"}, .scales = {"_scales"}, .split_blocks = true},
    [LAYOUT_MODELSLIM_STATIC] = {
        .codes = {"", "I8"}, .scales = {".deq_scale"}, .twos_complement = true, .includes_input = true},
    [LAYOUT_MODELSLIM_INT4] = {
        .codes = {"", "I8", {.packed_down = true}}, .scales = {"_scale"}, .twos_complement = true},
    [LAYOUT_MODELSLIM_MXFP4] = {
        .kind = CODES_E2M1, .codes = {"", "U8"}, .scales = {"_scale"}},
    [LAYOUT_AWQ] = {
        .codes = {".qweight", "I32", {.transposed = true, .evens_first = true}},
        .scales = {".scales", NULL, {.transposed = true}},
        .zero_points = {".qzeros", "I32", {.transposed = true, .evens_first = true}}},
    [LAYOUT_GPTQ] = {
        .codes = {".qweight", "I32", {.transposed = true, .packed_down = true}},
        .scales = {".scales", NULL, {.transposed = true}},
        .zero_points = {".qzeros", "I32", {.transposed = true}}, .groups = ".g_idx"},
};
/* clang-format on */
