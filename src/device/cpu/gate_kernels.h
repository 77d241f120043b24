/* Compiles the includer's inline `gate` once for each activation. */
#pragma once

#define GATE_KERNEL(name, kind)                                                                              \
    static void name(const struct gate_block *block) {                                                       \
        gate(kind, block);                                                                                   \
    }

GATE_KERNEL(gate_swiglu, ACTIVATION_SWIGLU)
GATE_KERNEL(gate_geglu, ACTIVATION_GEGLU)
GATE_KERNEL(gate_swiglu_oai, ACTIVATION_SWIGLU_OAI)
GATE_KERNEL(gate_clamp_after, ACTIVATION_CLAMP_AFTER)
GATE_KERNEL(gate_clamp_before, ACTIVATION_CLAMP_BEFORE)
GATE_KERNEL(gate_situ, ACTIVATION_SITU)

static void add_gate_kernels(struct cpu_kernels *kernels) {
    kernels->gate[ACTIVATION_SWIGLU] = gate_swiglu;
    kernels->gate[ACTIVATION_GEGLU] = gate_geglu;
    kernels->gate[ACTIVATION_SWIGLU_OAI] = gate_swiglu_oai;
    kernels->gate[ACTIVATION_CLAMP_AFTER] = gate_clamp_after;
    kernels->gate[ACTIVATION_CLAMP_BEFORE] = gate_clamp_before;
    kernels->gate[ACTIVATION_SITU] = gate_situ;
}
