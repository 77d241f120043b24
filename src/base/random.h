/* Counter-based randomness: a value is a function of its coordinates, not of how many were drawn before. */
#pragma once

#include <stdint.h>
#include <sys/random.h>

#include "base/clock.h"

/* Element `counter` of the SplitMix64 stream that starts at `key`. Nest calls for more coordinates. */
static inline uint64_t random_at(uint64_t key, uint64_t counter) {
    uint64_t bits = key + (counter + 1) * 0x9E3779B97F4A7C15u;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    return bits ^ bits >> 31;
}

/* Uniform in [0, 1). */
static inline double random_unit(uint64_t bits) {
    return (double)(bits >> 11) * 0x1p-53;
}

/* Fresh bits from the system, for seeds and ids. */
static inline uint64_t random_entropy(void) {
    uint64_t bits;
    if (getrandom(&bits, sizeof bits, 0) == sizeof bits) return bits;
    return random_at((uint64_t)(clock_seconds() * 1e9), 0);
}
