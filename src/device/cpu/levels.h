/* The instruction levels of this build, lowest first. Each builds on the one before it. */
#pragma once

#include "device/cpu/kernels.h"

struct cpu_level {
    const char *name;
    bool (*present)(void); /* NULL: always */
    bool (*pays)(void);    /* NULL: wherever it is present; otherwise it must be asked for */
    void (*add_kernels)(struct cpu_kernels *kernels);
};

extern const struct cpu_level cpu_levels[];
extern const int cpu_level_count;

/* Fills the table up to the named level, or with NULL up to the fastest that the processor has. */
const struct cpu_level *cpu_level_choose(const char *name, struct cpu_kernels *kernels, ud_error *error);
