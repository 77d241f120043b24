/* The activations: fused where CANN has the same formula, and otherwise composed in float32. */
#include <float.h>

#include "device/ascend/operations.h"

#define COMPOSED "the activation is composed"

static struct view at_most(struct npu *npu, struct view x, float limit) {
    return limit ? npu_clamp(npu, x, -FLT_MAX, limit) : x;
}

static struct view within(struct npu *npu, struct view x, float limit) {
    return limit ? npu_clamp(npu, x, -limit, limit) : x;
}

static struct view softly_within(struct npu *npu, struct view x, float limit) {
    return limit ? npu_times(npu, npu_tanh(npu, npu_times(npu, x, 1.0 / limit)), limit) : x;
}

static struct view swish(struct npu *npu, struct view x, float alpha) {
    return npu_multiply(npu, x, npu_sigmoid(npu, npu_times(npu, x, alpha)));
}

static struct view gelu(struct npu *npu, struct view x, bool tanh_form) {
    const struct view out = npu_temporary(npu, x.type, x.shape);
    LAUNCH(npu, GeluV2, T(x), tanh_form, T(out));
    return out;
}

static struct view gate_term(struct npu *npu, struct activation activation, struct view gate) {
    switch (activation.kind) {
    case ACTIVATION_GEGLU: return gelu(npu, gate, true);
    case ACTIVATION_SWIGLU_OAI: return swish(npu, at_most(npu, gate, activation.limit), activation.alpha);
    case ACTIVATION_CLAMP_AFTER: return at_most(npu, swish(npu, gate, 1), activation.limit);
    case ACTIVATION_CLAMP_BEFORE: return swish(npu, at_most(npu, gate, activation.limit), 1);
    case ACTIVATION_SITU: {
        const struct view bounded = softly_within(npu, gate, activation.alpha);
        return npu_multiply(npu, bounded, npu_sigmoid(npu, gate));
    }
    default: return swish(npu, gate, 1);
    }
}

static struct view up_term(struct npu *npu, struct activation activation, struct view up) {
    switch (activation.kind) {
    case ACTIVATION_SWIGLU_OAI: return npu_plus(npu, within(npu, up, activation.limit), 1);
    case ACTIVATION_CLAMP_AFTER:
    case ACTIVATION_CLAMP_BEFORE: return within(npu, up, activation.limit);
    case ACTIVATION_SITU: return softly_within(npu, up, activation.limit);
    default: return up;
    }
}

static bool activate_fused(struct npu *npu, struct activation activation, struct view both, struct view out) {
    const bool oai = activation.kind == ACTIVATION_SWIGLU_OAI;
    if (activation.kind == ACTIVATION_SWIGLU) {
        if (!npu_prefers(npu, OPERATOR_SwiGlu, COMPOSED)) return false;
        LAUNCH(npu, SwiGlu, T(both), -1, T(out));
    } else if (activation.kind == ACTIVATION_GEGLU) {
        if (!npu_prefers(npu, OPERATOR_GeGluV3, COMPOSED)) return false;
        const struct view gates = npu_temporary(npu, out.type, out.shape);
        LAUNCH(npu, GeGluV3, T(both), -1, 1, true, T(out), T(gates));
    } else if ((oai || activation.kind == ACTIVATION_CLAMP_BEFORE) && activation.limit) {
        if (!npu_prefers(npu, OPERATOR_ClippedSwiglu, COMPOSED)) return false;
        LAUNCH(npu, ClippedSwiglu, T(both), NULL, -1, oai ? activation.alpha : 1, activation.limit, oai,
               false, T(out));
    } else {
        work_detour(&npu->notes, COMPOSED ", as CANN has no operator for it");
        return false;
    }
    return true;
}

void npu_activate(struct npu *npu, struct activation activation, struct view both, struct view out) {
    if (activate_fused(npu, activation, both, out)) return;
    const struct view halves = view_split(npu_as(npu, ACL_FLOAT, both), 1, view_width(out));
    const struct view gate = gate_term(npu, activation, view_at(halves, 1, 0));
    npu_copy(npu, out, npu_multiply(npu, gate, up_term(npu, activation, view_at(halves, 1, 1))));
}

void npu_gelu(struct device *device, int rows, enum gelu_kind kind, struct device_buffer *buffer) {
    static const float QUICK_SLOPE = 1.702F;
    struct npu *npu = npu_begin_operation(device);
    const struct view x = buffer_rows(buffer, rows);
    if (rows == 0) return;
    npu_copy(npu, x,
             kind == GELU_QUICK ? swish(npu, npu_as(npu, ACL_FLOAT, x), QUICK_SLOPE)
                                : gelu(npu, x, kind == GELU_TANH));
}
