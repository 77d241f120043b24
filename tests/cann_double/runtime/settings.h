// The variables, read once, when the first symbol is looked up.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { MAX_CARDS = 64 };

// Bits, so that a rule can name several. A chip with none of them has a runtime but no kernels.
enum chip { CHIP_A2 = 1, CHIP_A3 = 2, CHIP_950 = 4, CHIP_910 = CHIP_A2 | CHIP_A3 };

struct settings {
    const char *soc_name;
    enum chip chip;
    int cards; // that are visible
    int physical_cards[MAX_CARDS];
    int faulty_card; // or -1 for all
    int64_t memory;
    bool old_release;       // `starred` is hidden
    int64_t skip_math_from; // the number of a kernel, or 0
    bool skip_math;

    // From HCCL's own variables.
    int64_t communicator_bytes;
    int connect_seconds, collective_seconds; // 0 is for ever
    bool vector_collectives;
};

extern struct settings settings;

void settings_load(void);

static inline bool on_950(void) {
    return settings.chip == CHIP_950;
}
