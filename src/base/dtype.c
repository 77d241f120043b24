#include "base/dtype.h"

#include "base/macros.h"

const char *dtype_name(enum dtype dtype) {
    static const char *const names[KV_DTYPE_END] = {"float32", "float16",
                                                    "bfloat16", [DTYPE_E4M3] = "fp8_e4m3"};
    return names[dtype];
}

/* With constant types and a constant length, the inner loop is vectorized. */
ALWAYS_INLINE void convert(char *restrict out, enum dtype to, const char *restrict in, enum dtype from,
                           size_t count) {
    enum { RUN = 16 };
    for (; count >= RUN; count -= RUN, out += RUN * dtype_size(to), in += RUN * dtype_size(from))
        for (size_t i = 0; i < RUN; i++) dtype_set(to, out, i, dtype_get(from, in, i));
    for (size_t i = 0; i < count; i++) dtype_set(to, out, i, dtype_get(from, in, i));
}

void dtype_convert(void *out, enum dtype to, const void *in, enum dtype from, size_t count) {
    if (to == from)
        memcpy(out, in, count * dtype_size(to));
    else if (to == DTYPE_F32 && from == DTYPE_BF16)
        convert(out, DTYPE_F32, in, DTYPE_BF16, count);
    else if (to == DTYPE_BF16 && from == DTYPE_F32)
        convert(out, DTYPE_BF16, in, DTYPE_F32, count);
    else
        convert(out, to, in, from, count);
}

/* Eight bytes at a time: adding 1 to an exponent of all ones carries into the sign's place. */
bool dtype_all_finite(enum dtype dtype, const void *array, size_t count) {
    static const uint64_t exponents[DTYPE_COUNT] = {0x7F8000007F800000, 0x7C007C007C007C00,
                                                    0x7F807F807F807F80};
    const uint64_t mask = exponents[dtype], ones = mask & ~(mask << 1), carries = mask << 1 & ~mask;
    const size_t bytes = count * dtype_size(dtype), whole = bytes / sizeof mask * sizeof mask;
    uint64_t word = 0, sums = 0;
    memcpy(&word, (const char *)array + whole, bytes - whole);
    for (size_t at = 0; at < whole; at += sizeof word) {
        sums |= (word & mask) + ones;
        memcpy(&word, (const char *)array + at, sizeof word);
    }
    return ((sums | ((word & mask) + ones)) & carries) == 0;
}
