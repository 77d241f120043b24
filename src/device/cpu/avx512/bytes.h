/* Vectors of bytes. The operations are those of avx2/bytes.h. */
#pragma once

#include "device/cpu/avx512/vec.h"

typedef __m512i bytevec;

ALWAYS_INLINE bytevec bytes_look_up(bytevec table, bytevec codes) {
    return _mm512_shuffle_epi8(table, codes);
}

ALWAYS_INLINE bytevec bytes_join(bytevec lows, bytevec highs, int half) {
    return half ? _mm512_unpackhi_epi8(lows, highs) : _mm512_unpacklo_epi8(lows, highs);
}

ALWAYS_INLINE bytevec bytes_narrow(bytevec first, bytevec second) {
    return _mm512_packus_epi16(first, second);
}

ALWAYS_INLINE bytevec bytes_max(bytevec a, bytevec b) {
    return _mm512_max_epu8(a, b);
}

ALWAYS_INLINE uint64_t bytes_greater(bytevec a, bytevec b) {
    return _mm512_cmpgt_epi8_mask(a, b);
}

ALWAYS_INLINE bytevec bytes_mask(bytevec bits, const void *mask) {
    return _mm512_and_si512(bits, _mm512_loadu_si512(mask));
}

ALWAYS_INLINE void vec_add_product(vec *sum, vec a, vec b) {
    *sum = vec_fma(a, b, *sum);
}
