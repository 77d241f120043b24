/* Vectors of bytes. Each operation works within the 16-byte lanes. */
#pragma once

#include "device/cpu/avx2/vec.h"

typedef __m256i bytevec;

ALWAYS_INLINE bytevec bytes_look_up(bytevec table, bytevec codes) {
    return _mm256_shuffle_epi8(table, codes);
}

/* Makes 16-bit words of the first or the second half of each lane. */
ALWAYS_INLINE bytevec bytes_join(bytevec lows, bytevec highs, int half) {
    return half ? _mm256_unpackhi_epi8(lows, highs) : _mm256_unpacklo_epi8(lows, highs);
}

/* The reverse, for words under 256. */
ALWAYS_INLINE bytevec bytes_narrow(bytevec first, bytevec second) {
    return _mm256_packus_epi16(first, second);
}

ALWAYS_INLINE bytevec bytes_max(bytevec a, bytevec b) {
    return _mm256_max_epu8(a, b);
}

/* A bit for each signed byte of `a` that is the greater. */
ALWAYS_INLINE uint64_t bytes_greater(bytevec a, bytevec b) {
    return (uint32_t)_mm256_movemask_epi8(_mm256_cmpgt_epi8(a, b));
}

/* A full tile's sums leave four registers. GCC would keep constants in some, and spill a sum, so the two
 * operations that decide this are written out. */
ALWAYS_INLINE bytevec bytes_mask(bytevec bits, const void *mask) {
    bytevec result;
    __asm__("vpand %2, %1, %0" : "=x"(result) : "x"(bits), "m"(*(const bytevec *)mask));
    return result;
}

ALWAYS_INLINE void vec_add_product(vec *sum, vec a, vec b) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(*sum) : "x"(a), "x"(b));
}
