/* Activations and routing rules as plain values. Any activation goes with any rule. */
#pragma once

#include <stdbool.h>

/* Of a gate g and an up u. clip(u) keeps u within +-limit. */
enum activation_kind {
    ACTIVATION_NONE,
    ACTIVATION_SWIGLU,       /* silu(g) * u */
    ACTIVATION_GEGLU,        /* gelu(g) * u, in the tanh form */
    ACTIVATION_SWIGLU_OAI,   /* h * sigmoid(alpha * h) * (clip(u) + 1), where h = min(g, limit) */
    ACTIVATION_CLAMP_AFTER,  /* min(silu(g), limit) * clip(u) */
    ACTIVATION_CLAMP_BEFORE, /* silu(min(g, limit)) * clip(u) */
    ACTIVATION_SITU,         /* alpha * tanh(g / alpha) * sigmoid(g) * limit * tanh(u / limit) */
    ACTIVATION_COUNT,
};

struct activation {
    enum activation_kind kind;
    float alpha;
    float limit; /* 0 is none, and leaves g and u as they are */
};

enum expert_scoring { SCORING_SOFTMAX, SCORING_SIGMOID, SCORING_SQRT_SOFTPLUS, SCORING_COUNT };

enum { MAX_EXPERTS = 4096, MAX_TOP_K = 256 };

/* Experts are ranked by score plus selection bias, and weighted by score alone. Ties go to the lower id.
 * Top-k and then softmax is softmax with `renormalize`. */
struct routing {
    int experts, top_k;
    enum expert_scoring scoring;
    int groups, kept_groups; /* consecutive groups, of which the best are chosen from; 1 and 1 without */
    int group_top;           /* a group ranks by the sum of this many of its best: 1 or 2 */
    bool renormalize;        /* the chosen weights to a sum of 1 */
    float scale;             /* and then multiply them by this */
};

struct experts_config {
    struct routing routing; /* no experts in a dense model */
    int expert_size;
    int shared_size;        /* of the one MLP that every token also takes; 0 is none */
    bool shared_gate;       /* whose output is weighted by the sigmoid of a projection */
    bool router_bias;       /* added to the router's logits */
    bool selection_bias;    /* e_score_correction_bias */
    bool method_overridden; /* so that tensor may be missing, as zeros, or be stored with no use */
    bool expert_bias;
    bool fused_transposed; /* fused tensors are [expert][input][output], not [expert][output][input] */
    bool interleaved;      /* a fused gate and up alternate, rather than standing in halves */
};
