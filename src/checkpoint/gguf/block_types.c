#include "checkpoint/gguf/block_types.h"

#include <inttypes.h>

#include "base/buffer.h"
#include "base/minifloat.h"

/* The sizes of a block: in columns, and then in bytes. Loops over constant counts become vector code. */
enum { SMALL = 32, LARGE = 256 };
enum { Q4_0 = 18, Q4_1 = 20, Q5_0 = 22, Q5_1 = 24, Q8_0 = 34, MXFP4 = 17 };
enum { Q2_K = 84, Q3_K = 110, Q4_K = 144, Q5_K = 176, Q6_K = 210, IQ4_XS = 136 };

/* ---- Fields ---- */

/* Every type packs its codes in planes: `count` bytes hold `count` codes in their lowest `width` bits, the
 * next `count` codes in the bits above, and so on. These go to bit `shift` of the codes, on top of any bits
 * below it. */
ALWAYS_INLINE void add_planes(uint8_t *restrict codes, const uint8_t *restrict in, int count, int width,
                              int shift) {
    const int planes = 8 / width;
#pragma GCC unroll 8
    for (int plane = 0; plane < planes; plane++)
        for (int i = 0; i < count; i++) {
            const uint8_t field = (uint8_t)(in[i] >> plane * width) & ((1 << width) - 1);
            codes[plane * count + i] = shift ? codes[plane * count + i] | (uint8_t)(field << shift) : field;
        }
}

/* A whole large block of such planes. */
ALWAYS_INLINE void add_large_planes(uint8_t *codes, const uint8_t *in, int count, int width, int shift) {
    for (int first = 0; first < LARGE; first += count * 8 / width)
        add_planes(codes + first, in + first * width / 8, count, width, shift);
}

/* Bit i of four bytes is the fifth bit of code i. A product spreads eight of them over eight bytes. */
ALWAYS_INLINE void add_fifth_bits(uint8_t *codes, const uint8_t *in) {
    const uint64_t ones = 0x0101010101010101;
    for (int i = 0; i < 4; i++) {
        uint64_t eight;
        memcpy(&eight, codes + 8 * i, sizeof eight);
        eight |= (((in[i] * ones & 0x8040201008040201) + 0x7F * ones) & 0x80 * ones) >> 3;
        memcpy(codes + 8 * i, &eight, sizeof eight);
    }
}

/* Eight scales and eight minimums of six bits, in twelve bytes. */
ALWAYS_INLINE void read_six_bit_pairs(const uint8_t *in, int8_t *scales, uint8_t *minimums) {
    for (int i = 0; i < 4; i++) {
        scales[i] = (int8_t)(in[i] & 63);
        minimums[i] = in[i + 4] & 63;
        scales[i + 4] = (int8_t)((in[i + 8] & 15) | (in[i] >> 6) << 4);
        minimums[i + 4] = (uint8_t)(in[i + 8] >> 4 | (in[i + 4] >> 6) << 4);
    }
}

/* ---- Small blocks, which end in their codes ---- */

ALWAYS_INLINE void decode_small(const uint8_t *in, size_t count, uint8_t *codes, size_t bytes, int bits) {
    for (; count--; in += bytes, codes += SMALL) {
        add_planes(codes, in + bytes - 16, 16, 4, 0);
        if (bits == 5) add_fifth_bits(codes, in + bytes - 20);
    }
}

static void decode_q4_0(const uint8_t *in, size_t count, struct quant_row row) {
    decode_small(in, count, row.codes, Q4_0, 4);
}

static void decode_q4_1(const uint8_t *in, size_t count, struct quant_row row) {
    decode_small(in, count, row.codes, Q4_1, 4);
}

static void decode_q5_0(const uint8_t *in, size_t count, struct quant_row row) {
    decode_small(in, count, row.codes, Q5_0, 5);
}

static void decode_q5_1(const uint8_t *in, size_t count, struct quant_row row) {
    decode_small(in, count, row.codes, Q5_1, 5);
}

static void decode_q8_0(const uint8_t *in, size_t count, struct quant_row row) {
    for (uint8_t codes[SMALL]; count--; in += Q8_0, row.codes += SMALL) {
        for (int i = 0; i < SMALL; i++) codes[i] = in[2 + i] ^ 0x80;
        memcpy(row.codes, codes, SMALL);
    }
}

/* GGUF reads the code of minus zero as zero. */
static void decode_mxfp4(const uint8_t *in, size_t count, struct quant_row row) {
    decode_small(in, count, row.codes, MXFP4, 4);
    for (; count--; row.codes += SMALL)
        for (int i = 0; i < SMALL; i++) row.codes[i] = row.codes[i] == 8 ? 0 : row.codes[i];
}

/* ---- Large blocks, which have groups ---- */

static void decode_q2_k(const uint8_t *in, size_t count, struct quant_row row) {
    for (size_t block = 0; block < count; block++, in += Q2_K) {
        for (int i = 0; i < 16; i++) {
            row.group_scales[16 * block + i] = (int8_t)(in[i] & 15);
            row.group_minimums[16 * block + i] = in[i] >> 4;
        }
        add_large_planes(row.codes + LARGE * block, in + 16, 32, 2, 0);
    }
}

static void decode_q3_k(const uint8_t *in, size_t count, struct quant_row row) {
    for (size_t block = 0; block < count; block++, in += Q3_K) {
        uint8_t scales[16];
        add_planes(scales, in + 96, 8, 4, 0);
        add_planes(scales, in + 104, 4, 2, 4);
        for (int i = 0; i < 16; i++) row.group_scales[16 * block + i] = (int8_t)(scales[i] - 32);
        add_large_planes(row.codes + LARGE * block, in + 32, 32, 2, 0);
        add_large_planes(row.codes + LARGE * block, in, 32, 1, 2);
    }
}

static void decode_q4_k(const uint8_t *in, size_t count, struct quant_row row) {
    for (size_t block = 0; block < count; block++, in += Q4_K) {
        read_six_bit_pairs(in + 4, row.group_scales + 8 * block, row.group_minimums + 8 * block);
        add_large_planes(row.codes + LARGE * block, in + 16, 32, 4, 0);
    }
}

static void decode_q5_k(const uint8_t *in, size_t count, struct quant_row row) {
    for (size_t block = 0; block < count; block++, in += Q5_K) {
        read_six_bit_pairs(in + 4, row.group_scales + 8 * block, row.group_minimums + 8 * block);
        add_large_planes(row.codes + LARGE * block, in + 48, 32, 4, 0);
        add_large_planes(row.codes + LARGE * block, in + 16, 32, 1, 4);
    }
}

static void decode_q6_k(const uint8_t *in, size_t count, struct quant_row row) {
    for (size_t block = 0; block < count; block++, in += Q6_K) {
        memcpy(row.group_scales + 16 * block, in + 192, 16);
        add_large_planes(row.codes + LARGE * block, in, 64, 4, 0);
        add_large_planes(row.codes + LARGE * block, in + 128, 32, 2, 4);
    }
}

static void decode_iq4_xs(const uint8_t *in, size_t count, struct quant_row row) {
    for (size_t block = 0; block < count; block++, in += IQ4_XS) {
        for (int i = 0; i < 8; i++) {
            const int low = in[4 + i / 2] >> 4 * (i % 2) & 15, high = in[2 + i / 4] >> 2 * (i % 4) & 3;
            row.group_scales[8 * block + i] = (int8_t)((high << 4 | low) - 32);
        }
        add_large_planes(row.codes + LARGE * block, in + 8, 16, 4, 0);
    }
}

/* ---- The table ---- */

/* clang-format off */
#define PLAIN(text, type, size) {.format = {.name = (text), .block = 1}, .bytes = (size), .dtype = (type)}
#define REFUSED(text) {.format.name = (text)}
#define BLOCKS(name, codes, bits, zero, block, group, scales, bytes, decode, scale_at, minimum_at, adds) \
    {{name, codes, bits, zero, block, group, scales, (minimum_at) == NO_FIELD ? OFFSET_NONE : OFFSET_MINIMUM, \
      INPUT_ANY}, bytes, decode, scale_at, minimum_at, DTYPE_F32, adds}

static const struct block_type types[] = {
    [0]  = PLAIN("F32", DTYPE_F32, 4),
    [1]  = PLAIN("F16", DTYPE_F16, 2),
    [30] = PLAIN("BF16", DTYPE_BF16, 2),
    /*            name      codes      bits zero block group scales       bytes   decoder        scale minimum, added */
    [2]  = BLOCKS("Q4_0",   CODES_LINEAR, 4, 8,   SMALL, 0,  SCALES_F16,  Q4_0,   decode_q4_0,   0,   NO_FIELD, false),
    [3]  = BLOCKS("Q4_1",   CODES_LINEAR, 4, 0,   SMALL, 0,  SCALES_F16,  Q4_1,   decode_q4_1,   0,   2,        true),
    [6]  = BLOCKS("Q5_0",   CODES_LINEAR, 5, 16,  SMALL, 0,  SCALES_F16,  Q5_0,   decode_q5_0,   0,   NO_FIELD, false),
    [7]  = BLOCKS("Q5_1",   CODES_LINEAR, 5, 0,   SMALL, 0,  SCALES_F16,  Q5_1,   decode_q5_1,   0,   2,        true),
    [8]  = BLOCKS("Q8_0",   CODES_LINEAR, 8, 128, SMALL, 0,  SCALES_F16,  Q8_0,   decode_q8_0,   0,   NO_FIELD, false),
    [10] = BLOCKS("Q2_K",   CODES_LINEAR, 2, 0,   LARGE, 16, SCALES_F16,  Q2_K,   decode_q2_k,   80,  82,       false),
    [11] = BLOCKS("Q3_K",   CODES_LINEAR, 3, 4,   LARGE, 16, SCALES_F16,  Q3_K,   decode_q3_k,   108, NO_FIELD, false),
    [12] = BLOCKS("Q4_K",   CODES_LINEAR, 4, 0,   LARGE, 32, SCALES_F16,  Q4_K,   decode_q4_k,   0,   2,        false),
    [13] = BLOCKS("Q5_K",   CODES_LINEAR, 5, 0,   LARGE, 32, SCALES_F16,  Q5_K,   decode_q5_k,   0,   2,        false),
    [14] = BLOCKS("Q6_K",   CODES_LINEAR, 6, 32,  LARGE, 16, SCALES_F16,  Q6_K,   decode_q6_k,   208, NO_FIELD, false),
    [20] = BLOCKS("IQ4_NL", CODES_IQ4_NL, 4, 0,   SMALL, 0,  SCALES_F16,  Q4_0,   decode_q4_0,   0,   NO_FIELD, false),
    [23] = BLOCKS("IQ4_XS", CODES_IQ4_NL, 4, 0,   LARGE, 32, SCALES_F16,  IQ4_XS, decode_iq4_xs, 0,   NO_FIELD, false),
    [39] = BLOCKS("MXFP4",  CODES_E2M1,   4, 0,   SMALL, 0,  SCALES_E8M0, MXFP4,  decode_mxfp4,  0,   NO_FIELD, false),

    [4]  = REFUSED("Q4_2"),       [5]  = REFUSED("Q4_3"),       [9]  = REFUSED("Q8_1"),     [15] = REFUSED("Q8_K"),
    [16] = REFUSED("IQ2_XXS"),    [17] = REFUSED("IQ2_XS"),     [18] = REFUSED("IQ3_XXS"),  [19] = REFUSED("IQ1_S"),
    [21] = REFUSED("IQ3_S"),      [22] = REFUSED("IQ2_S"),      [24] = REFUSED("I8"),       [25] = REFUSED("I16"),
    [26] = REFUSED("I32"),        [27] = REFUSED("I64"),        [28] = REFUSED("F64"),      [29] = REFUSED("IQ1_M"),
    [31] = REFUSED("Q4_0_4_4"),   [32] = REFUSED("Q4_0_4_8"),   [33] = REFUSED("Q4_0_8_8"), [34] = REFUSED("TQ1_0"),
    [35] = REFUSED("TQ2_0"),      [36] = REFUSED("IQ4_NL_4_4"), [37] = REFUSED("IQ4_NL_4_8"),
    [38] = REFUSED("IQ4_NL_8_8"), [40] = REFUSED("NVFP4"),      [41] = REFUSED("Q1_0"),     [42] = REFUSED("Q2_0"),
};
/* clang-format on */

const struct block_type *block_type_find(uint32_t number, ud_error *error) {
    const char *name = number < COUNT_OF(types) ? types[number].format.name : NULL;
    if (name && types[number].bytes) return &types[number];

    struct buffer supported = {0};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (types[i].bytes) buffer_printf(&supported, "%s%s", i ? ", " : "", types[i].format.name);
    error_set(error, UD_ERR_UNSUPPORTED,
              "its type is %s (number %" PRIu32 "), but the supported types are %s; use another "
              "quantization of the model, such as Q4_K_M",
              name ? name : "unknown", number, buffer_string(&supported));
    buffer_free(&supported);
    return NULL;
}

static bool read_halves(const uint8_t *in, size_t count, size_t stride, float sign, float *out) {
    bool finite = true;
    for (size_t i = 0; i < count; i++, in += stride) {
        const uint16_t half = (uint16_t)(in[0] | in[1] << 8);
        finite &= (half & 0x7C00) != 0x7C00;
        out[i] = sign * f16_to_f32(half);
    }
    return finite;
}

static bool read_powers(const uint8_t *in, size_t count, size_t stride, float *out) {
    bool finite = true;
    for (size_t i = 0; i < count; i++, in += stride) {
        finite &= *in != E8M0_NAN;
        out[i] = e8m0_to_f32(*in);
    }
    return finite;
}

bool block_type_decode(const struct block_type *type, const uint8_t *blocks, size_t columns,
                       struct quant_row row) {
    const size_t count = columns / (size_t)type->format.block;
    type->decode(blocks, count, row);
    if (type->format.scales == SCALES_E8M0)
        return read_powers(blocks + type->scale_at, count, type->bytes, row.scales);
    return read_halves(blocks + type->scale_at, count, type->bytes, 1, row.scales) &&
           (!row.minimums || read_halves(blocks + type->minimum_at, count, type->bytes,
                                         type->adds_minimum ? -1 : 1, row.minimums));
}
