/* The activations in double precision, written from their definitions and sharing nothing with the kernels.
 */
#pragma once

#include <math.h>

#include "kernels/trial.h"

static inline double formula_sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

/* Every activation is a function of the gate times a function of the up. */
static inline double formula_of_gate(struct activation activation, double g) {
    const double alpha = activation.alpha, limit = activation.limit > 0 ? activation.limit : INFINITY;
    switch (activation.kind) {
    case ACTIVATION_GEGLU: return 0.5 * g * (1 + tanh(sqrt(2 / M_PI) * (g + 0.044715 * g * g * g)));
    case ACTIVATION_SWIGLU_OAI: return fmin(g, limit) * formula_sigmoid(alpha * fmin(g, limit));
    case ACTIVATION_CLAMP_AFTER: return fmin(g * formula_sigmoid(g), limit);
    case ACTIVATION_CLAMP_BEFORE: return fmin(g, limit) * formula_sigmoid(fmin(g, limit));
    case ACTIVATION_SITU: return alpha * tanh(g / alpha) * formula_sigmoid(g);
    default: return g * formula_sigmoid(g);
    }
}

static inline double formula_of_up(struct activation activation, double u) {
    const double limit = activation.limit;
    if (limit > 0)
        u = activation.kind == ACTIVATION_SITU ? limit * tanh(u / limit) : fmax(-limit, fmin(u, limit));
    return activation.kind == ACTIVATION_SWIGLU_OAI ? u + 1 : u;
}

/* No factor has a slope above 1.2. GELU adds a tanh to 1, and so errs in proportion to the gate. */
static inline struct outcome formula_of_activation(struct activation activation, struct outcome gate,
                                                   struct outcome up) {
    const double left = formula_of_gate(activation, gate.expected),
                 right = formula_of_up(activation, up.expected);
    const double left_range = fabs(left) + (activation.kind == ACTIVATION_GEGLU ? fabs(gate.expected) : 0);
    const double left_bound = 1.2 * gate.bound + 16 * ROUNDING * left_range + 1e-30;
    const double right_bound = up.bound + 8 * ROUNDING * fabs(right);
    return (struct outcome){.expected = left * right,
                            .bound = left_bound * (fabs(right) + right_bound) + fabs(left) * right_bound};
}
