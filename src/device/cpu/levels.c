#include "device/cpu/levels.h"

#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>

/* __builtin_cpu_supports also checks that the system saves the registers. */
static bool has_avx2(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static bool has_avx512_vnni(void) {
    return __builtin_cpu_supports("avx512vnni");
}

static bool has_avx512_bf16(void) {
    return __builtin_cpu_supports("avx512bf16");
}

/* By published figures the bf16 dot product has twice the rate of fused multiply-adds on Zen, and half of it
 * on Xeons. The choice cannot come from timing, or the answer would vary from one start to the next. */
static bool is_amd(void) {
    return __builtin_cpu_is("amd");
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

static bool has_neon_dot(void) {
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}
#endif

const struct cpu_level cpu_levels[] = {
    {"portable", NULL, NULL, kernels_add_portable},
#if defined(__x86_64__)
    {"avx2", has_avx2, NULL, kernels_add_avx2},
    {"avx512", has_avx512, NULL, kernels_add_avx512},
    {"avx512-vnni", has_avx512_vnni, NULL, kernels_add_avx512_vnni},
    {"avx512-bf16", has_avx512_bf16, is_amd, kernels_add_avx512_bf16},
#elif defined(__aarch64__)
    {"neon", NULL, NULL, kernels_add_neon},
    {"neon-dot", has_neon_dot, NULL, kernels_add_neon_dot},
#endif
};
const int cpu_level_count = COUNT_OF(cpu_levels);

const struct cpu_level *cpu_level_choose(const char *name, struct cpu_kernels *kernels, ud_error *error) {
    const struct cpu_level *best = cpu_levels;
    for (const struct cpu_level *level = cpu_levels; level < cpu_levels + cpu_level_count; level++) {
        if ((level->present && !level->present()) || (!name && level->pays && !level->pays())) break;
        level->add_kernels(kernels);
        best = level;
        if (name && strcmp(name, level->name) == 0) return level;
    }
    if (!name) return best;
    error_set(error, UD_ERR_UNSUPPORTED,
              "--cpu-level %s: this processor lacks those instructions; its best level is %s", name,
              best->name);
    return NULL;
}
