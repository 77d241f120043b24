// CANN's element types. Elements are addressed by index, because some take half a byte.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum type {
    F32 = 0,
    F16 = 1,
    I8 = 2,
    I32 = 3,
    U8 = 4,
    I16 = 6,
    U16 = 7,
    U32 = 8,
    I64 = 9,
    U64 = 10,
    F64 = 11,
    BOOL = 12,
    BF16 = 27,
    I4 = 29,
    E5M2 = 35,
    E4M3 = 36,
    E8M0 = 37,
    E2M1 = 40,
    E1M2 = 41,
    TYPE_LIMIT
};

// Sets of types.
#define ONLY(type) (UINT64_C(1) << (type))
#define HALVES (ONLY(F16) | ONLY(BF16))
#define FLOATS (HALVES | ONLY(F32))
#define INDICES (ONLY(I32) | ONLY(I64))
#define INTEGERS (INDICES | ONLY(I8) | ONLY(U8) | ONLY(I16))
#define NUMBERS (FLOATS | ONLY(F64) | INTEGERS)
#define ARITHMETIC (NUMBERS | ONLY(BOOL))
#define UNSIGNED_WORDS (ONLY(U16) | ONLY(U32) | ONLY(U64))
#define WORDS_64 (ONLY(U64) | ONLY(I64))
#define FP8 (ONLY(E5M2) | ONLY(E4M3))
#define FP4 (ONLY(E2M1) | ONLY(E1M2))
#define MICROSCALING (FP8 | FP4 | ONLY(E8M0))

static inline bool type_in(enum type type, uint64_t set) {
    return set >> type & 1;
}

bool type_exists(int type);
const char *type_name(enum type type);
// The names of a set's types, in scratch memory.
const char *type_names(uint64_t set);
int type_bits(enum type type);
bool type_is_float(enum type type);
// The type in which two are combined.
enum type type_promoted(enum type a, enum type b);
// The largest finite value of a float type of 16 bits or fewer, BF16 and E8M0 apart.
double type_largest(enum type type);

uint64_t number_encode(enum type type, double value); // rounds to nearest even; truncates for integers
double number_decode(enum type type, uint64_t bits);
double number_rounded(enum type type, double value);

uint64_t bits_load(enum type type, const void *data, int64_t index);
void bits_store(enum type type, void *data, int64_t index, uint64_t bits);
