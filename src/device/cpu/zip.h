/* Transposing, with the 16-byte vectors that every processor has. */
#pragma once

#include <stdint.h>
#include <string.h>

#include "base/macros.h"

enum { VECTOR_BYTES = 16 };

typedef uint8_t zip_vector __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t zip_halves __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t zip_words __attribute__((vector_size(VECTOR_BYTES)));

#ifdef __clang__
#define ZIP_PICK(type, a, b, ...) (zip_vector) __builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__)
#else
#define ZIP_PICK(type, a, b, ...) (zip_vector) __builtin_shuffle((type)(a), (type)(b), (type){__VA_ARGS__})
#endif

/* Alternates the items of two vectors, into two. */
ALWAYS_INLINE void zip(size_t item_bytes, zip_vector a, zip_vector b, zip_vector out[2]) {
    if (item_bytes == 1) {
        out[0] = ZIP_PICK(zip_vector, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        out[1] = ZIP_PICK(zip_vector, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    } else if (item_bytes == 2) {
        out[0] = ZIP_PICK(zip_halves, a, b, 0, 8, 1, 9, 2, 10, 3, 11);
        out[1] = ZIP_PICK(zip_halves, a, b, 4, 12, 5, 13, 6, 14, 7, 15);
    } else {
        out[0] = ZIP_PICK(zip_words, a, b, 0, 4, 1, 5);
        out[1] = ZIP_PICK(zip_words, a, b, 2, 6, 3, 7);
    }
}

/* Takes a vector from byte `at` of as many rows as it has items. Stores the first item of each, then `step`
 * bytes on the second of each, and so on. */
ALWAYS_INLINE void zip_rows(size_t item_bytes, const char *const rows[], size_t at, char *out, size_t step) {
    const int count = VECTOR_BYTES / (int)item_bytes, rounds = __builtin_ctz(count);
    zip_vector vectors[VECTOR_BYTES], zipped[VECTOR_BYTES];
#pragma GCC unroll 16
    for (int i = 0; i < count; i++) memcpy(&vectors[i], rows[i] + at, VECTOR_BYTES);
#pragma GCC unroll 4
    for (int round = 0; round < rounds; round++) {
#pragma GCC unroll 8
        for (int i = 0; i < count; i += 2)
            zip(item_bytes, vectors[i / 2], vectors[(i + count) / 2], zipped + i);
#pragma GCC unroll 16
        for (int i = 0; i < count; i++) vectors[i] = zipped[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < count; i++) memcpy(out + i * step, &vectors[i], VECTOR_BYTES);
}
