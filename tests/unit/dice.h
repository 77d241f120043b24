/* Seeded draws for property tests. */
#pragma once

#include "base/macros.h"
#include "base/random.h"

struct dice {
    uint64_t seed, rolls;
};

/* From 0 to sides - 1. */
static inline int roll(struct dice *dice, int sides) {
    return (int)(random_at(dice->seed, dice->rolls++) % (uint64_t)sides);
}

static inline double roll_unit(struct dice *dice) {
    return random_unit(random_at(dice->seed, dice->rolls++));
}

#define ONE_OF(dice, type, ...) ((type[]){__VA_ARGS__})[roll(dice, COUNT_OF(((type[]){__VA_ARGS__})))]
