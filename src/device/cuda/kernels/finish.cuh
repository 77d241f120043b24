/* From a panel's sums to its outputs: scales, biases and the gated activation. */
#pragma once

#include "device/cuda/kernels/common.cuh"

/* Unlike fminf, these keep a NaN. */
DEVICE_INLINE float at_most(float x, float limit) {
    return x > limit ? limit : x;
}

DEVICE_INLINE float within(float x, float limit) {
    return -at_most(-at_most(x, limit), limit);
}

DEVICE_INLINE float activate(const activation &rule, float g, float u) {
    const float limit = rule.limit > 0 ? rule.limit : INFINITY, capped = at_most(g, limit);
    switch (rule.kind) {
    case ACTIVATION_NONE: return g + u;
    case ACTIVATION_SWIGLU: return g * sigmoid(g) * u;
    case ACTIVATION_GEGLU: return g * sigmoid(GELU_TANH_SLOPE * g * (1 + GELU_TANH_CUBIC * g * g)) * u;
    case ACTIVATION_SWIGLU_OAI: return capped * sigmoid(rule.alpha * capped) * (within(u, limit) + 1);
    case ACTIVATION_CLAMP_AFTER: return at_most(g * sigmoid(g), limit) * within(u, limit);
    case ACTIVATION_CLAMP_BEFORE: return capped * sigmoid(capped) * within(u, limit);
    case ACTIVATION_SITU:
        return rule.alpha * tanhf(g / rule.alpha) * sigmoid(g) *
               (rule.limit > 0 ? limit * tanhf(u / limit) : u);
    default: return NAN;
    }
}

DEVICE_INLINE void scale_and_bias(const product_call &call, size_t first, int row, eight &sums) {
    if (call.row_scales) {
        const float *factors = (const float *)call.matrix.scales + 2 * first;
        const eight scales = load_floats(factors), offsets = load_floats(factors + HALF_PANEL);
        FOR_EIGHT(i) sums.at[i] = sums.at[i] * scales.at[i] * call.row_scales[row] - offsets.at[i];
    }
    if (call.matrix.bias) {
        const eight bias = load_floats(call.matrix.bias + first);
        FOR_EIGHT(i) sums.at[i] += bias.at[i];
    }
}

DEVICE_INLINE void finish_panel(const product_call &call, int group, int panel, int row, eight upper,
                                eight lower) {
    const packed_matrix &matrix = call.matrix;
    const size_t first = ((size_t)group * matrix.panels + panel) * PANEL;
    const int start = group * call.out_part, end = start + matrix.outputs;
    scale_and_bias(call, first, row, upper);
    scale_and_bias(call, first + HALF_PANEL, row, lower);
    if (!matrix.paired) {
        store_eight(call.out, row, start + panel * PANEL, end, upper);
        store_eight(call.out, row, start + panel * PANEL + HALF_PANEL, end, lower);
        return;
    }
    /* The commonest kind is spared a branch for each value. */
    if (matrix.activation.kind == ACTIVATION_SWIGLU) {
        FOR_EIGHT(i) upper.at[i] = activate({ACTIVATION_SWIGLU}, upper.at[i], lower.at[i]);
    } else {
        FOR_EIGHT(i) upper.at[i] = activate(matrix.activation, upper.at[i], lower.at[i]);
    }
    store_eight(call.out, row, start + panel * HALF_PANEL, end, upper);
}
