/* Every vector kernel, for the level whose vec.h was included before this. */
#pragma once

#include "device/cpu/simd/activation.h"
#include "device/cpu/simd/attention.h"
#include "device/cpu/simd/elementwise.h"
#include "device/cpu/simd/float_words.h"
#include "device/cpu/simd/matmul.h"
#include "device/cpu/simd/patches.h"

#include "device/cpu/gate_kernels.h"
#include "device/cpu/typed_kernels.h"

static void add_vector_kernels(struct cpu_kernels *kernels) {
    add_typed_kernels(kernels, PANEL_COLUMNS, TILE_ROWS);
    kernels->matmul[DTYPE_BF16].layout.paired_halves = true;
    add_gate_kernels(kernels);
    kernels->add_scaled = add_scaled;
    kernels->scale = scale;
    kernels->rms_norm = rms_norm;
    kernels->rotate_halves = rotate_halves;
    kernels->exponentiate = exponentiate;
    kernels->blend = blend;
    kernels->patches = patch_kernel;
    kernels->center = center;
    kernels->gelu = gelu;
    kernels->read_stream = read_stream;
}
