/* How long work tells its caller how far it has come. */
#pragma once

#include <stdint.h>

struct reporter {
    void (*update)(void *context, uint64_t done, uint64_t total);
    void *context;
};

/* NULL is silent. */
static inline void reporter_update(const struct reporter *reporter, uint64_t done, uint64_t total) {
    if (reporter) reporter->update(reporter->context, done, total);
}
