#include "nnopbase/numbers.h"

#include "runtime/api.h"

#include <math.h>
#include <stdio.h>

enum family { UNSIGNED, SIGNED, TRUTH, WIDE_FLOAT, SMALL_FLOAT, POWER_OF_TWO };

static const struct format {
    const char *name;
    int bits;
    enum family family;
    // Of a small float. `largest` is the code of its largest finite value, and `nan` is 0 if it has none.
    int fraction_bits, bias;
    unsigned largest, nan;
} formats[TYPE_LIMIT] = {
    [F32] = {.name = "FLOAT", 32, WIDE_FLOAT},
    [F64] = {.name = "DOUBLE", 64, WIDE_FLOAT},
    [BF16] = {.name = "BF16", 16, WIDE_FLOAT},
    [F16] = {.name = "FLOAT16", 16, SMALL_FLOAT, 10, 15, 0x7BFF, 0x7FFF},
    [E5M2] = {.name = "FLOAT8_E5M2", 8, SMALL_FLOAT, 2, 15, 0x7B, 0x7F},
    [E4M3] = {.name = "FLOAT8_E4M3FN", 8, SMALL_FLOAT, 3, 7, 0x7E, 0x7F},
    [E2M1] = {.name = "FLOAT4_E2M1", 4, SMALL_FLOAT, 1, 1, 0x7, 0},
    [E1M2] = {.name = "FLOAT4_E1M2", 4, SMALL_FLOAT, 2, 1, 0x7, 0},
    [E8M0] = {.name = "FLOAT8_E8M0", 8, POWER_OF_TWO},
    [I4] = {.name = "INT4", 4, SIGNED},
    [I8] = {.name = "INT8", 8, SIGNED},
    [I16] = {.name = "INT16", 16, SIGNED},
    [I32] = {.name = "INT32", 32, SIGNED},
    [I64] = {.name = "INT64", 64, SIGNED},
    [U8] = {.name = "UINT8", 8, UNSIGNED},
    [U16] = {.name = "UINT16", 16, UNSIGNED},
    [U32] = {.name = "UINT32", 32, UNSIGNED},
    [U64] = {.name = "UINT64", 64, UNSIGNED},
    [BOOL] = {.name = "BOOL", 8, TRUTH},
};

bool type_exists(int type) {
    return type >= 0 && type < TYPE_LIMIT && formats[type].name;
}

const char *type_name(enum type type) {
    return formats[type].name;
}

const char *type_names(uint64_t set) {
    enum { ROOM = 256 };
    char *text = scratch(ROOM, 1);
    int used = 0;
    for (int type = 0; type < TYPE_LIMIT; type++)
        if (type_in(type, set))
            used += snprintf(text + used, ROOM - used, "%s%s", used ? " or " : "", type_name(type));
    return text;
}

int type_bits(enum type type) {
    return formats[type].bits;
}

bool type_is_float(enum type type) {
    return formats[type].family >= WIDE_FLOAT;
}

enum type type_promoted(enum type a, enum type b) {
    if (a == b || b == BOOL) return a;
    if (a == BOOL) return b;
    if (type_is_float(a) != type_is_float(b)) return type_is_float(a) ? a : b;
    if (type_bits(a) != type_bits(b)) return type_bits(a) > type_bits(b) ? a : b;
    return type_is_float(a) ? F32 : I16; // F16 with BF16; I8 with U8
}

double type_largest(enum type type) {
    return number_decode(type, formats[type].largest);
}

static uint64_t encode_small(const struct format *format, double value) {
    if (isnan(value)) return format->nan;
    uint64_t sign = signbit(value) ? UINT64_C(1) << (format->bits - 1) : 0;
    double size = fmin(fabs(value), 0x1p20);
    int least = 1 - format->bias, exponent = size < ldexp(1, least) ? least : ilogb(size);
    // Codes count up through the exponents, so a fraction that rounds up to 2 carries by itself.
    uint64_t code = (uint64_t)rint(ldexp(size, format->fraction_bits - exponent)) +
                    ((uint64_t)(exponent - least) << format->fraction_bits);
    if (code > format->largest) code = format->largest + (format->nan != 0); // infinity, NaN or saturation
    return sign | code;
}

static double decode_small(const struct format *format, uint64_t bits) {
    unsigned sign_bit = 1U << (format->bits - 1), code = bits & (sign_bit - 1),
             one = 1U << format->fraction_bits;
    int exponent = (int)(code / one);
    double size = exponent ? ldexp(one + code % one, exponent - format->bias - format->fraction_bits)
                           : ldexp(code, 1 - format->bias - format->fraction_bits);
    if (code > format->largest) size = code % one ? NAN : INFINITY;
    return bits & sign_bit ? -size : size;
}

union pun {
    float single;
    uint32_t single_bits;
    double wide;
    uint64_t wide_bits;
};

static uint64_t encode_wide(enum type type, double value) {
    if (type == F64) return (union pun){.wide = value}.wide_bits;
    uint32_t bits = (union pun){.single = (float)value}.single_bits;
    if (type == F32) return bits;
    return isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

uint64_t number_encode(enum type type, double value) {
    switch (formats[type].family) {
    case WIDE_FLOAT: return encode_wide(type, value);
    case SMALL_FLOAT: return encode_small(&formats[type], value);
    case POWER_OF_TWO:
        return isfinite(value) ? (uint64_t)(ilogb(fmin(fmax(fabs(value), 0x1p-127), 0x1p127)) + 127) : 0xFF;
    case TRUTH: return value != 0;
    default: return isnan(value) ? 0 : (uint64_t)(int64_t)fmax(-0x1p63, fmin(value, 0x1p63 - 1024));
    }
}

double number_decode(enum type type, uint64_t bits) {
    int spare = 64 - formats[type].bits;
    switch (formats[type].family) {
    case WIDE_FLOAT:
        if (type == F64) return (union pun){.wide_bits = bits}.wide;
        return (union pun){.single_bits = (uint32_t)(type == BF16 ? bits << 16 : bits)}.single;
    case SMALL_FLOAT: return decode_small(&formats[type], bits);
    case POWER_OF_TWO: return bits == 0xFF ? NAN : ldexp(1, (int)bits - 127);
    case TRUTH: return bits != 0;
    case SIGNED: return (double)((int64_t)(bits << spare) >> spare);
    default: return (double)(bits << spare >> spare);
    }
}

double number_rounded(enum type type, double value) {
    return number_decode(type, number_encode(type, value));
}

uint64_t bits_load(enum type type, const void *data, int64_t index) {
    switch (formats[type].bits) {
    case 4: return ((const uint8_t *)data)[index / 2] >> (index % 2 * 4) & 0xF;
    case 8: return ((const uint8_t *)data)[index];
    case 16: return ((const uint16_t *)data)[index];
    case 32: return ((const uint32_t *)data)[index];
    default: return ((const uint64_t *)data)[index];
    }
}

void bits_store(enum type type, void *data, int64_t index, uint64_t bits) {
    switch (formats[type].bits) {
    case 4: {
        uint8_t *pair = (uint8_t *)data + index / 2;
        *pair = index % 2 ? (*pair & 0x0F) | (bits & 0xF) << 4 : (*pair & 0xF0) | (bits & 0xF);
        break;
    }
    case 8: ((uint8_t *)data)[index] = bits; break;
    case 16: ((uint16_t *)data)[index] = bits; break;
    case 32: ((uint32_t *)data)[index] = bits; break;
    default: ((uint64_t *)data)[index] = bits;
    }
}
