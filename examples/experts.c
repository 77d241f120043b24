/* Runs two tokens through a layer of three small experts, with the routing already decided. */
#include <stdio.h>

#include <updraft/experts.h>

enum { EXPERTS = 3, HIDDEN = 2, INNER = 1, TOKENS = 2, TOP_K = 2 };

int main(void) {
    static const float w13[EXPERTS][2 * INNER][HIDDEN] = {
        {{1, 0}, {0, 1}}, {{0, 1}, {1, 0}}, {{1, 1}, {1, 1}}};
    static const float w2[EXPERTS][HIDDEN][INNER] = {{{1}, {0}}, {{0}, {1}}, {{1}, {1}}};
    ud_experts_weights weights = UD_EXPERTS_WEIGHTS_INIT;
    weights.experts = EXPERTS;
    weights.hidden_size = HIDDEN;
    weights.intermediate_size = INNER;
    weights.dtype = UD_FLOAT32;
    weights.w13 = w13;
    weights.w2 = w2;
    weights.activation = UD_SWIGLU;

    const float input[TOKENS * HIDDEN] = {1, 2, 3, 4};
    const int32_t ids[TOKENS * TOP_K] = {0, 1, 2, -1};
    const float shares[TOKENS * TOP_K] = {0.75f, 0.25f, 1, 0};
    float output[TOKENS * HIDDEN];

    ud_error error;
    ud_compute *compute = ud_compute_open(NULL, &error);
    ud_experts *layer = compute ? ud_experts_pack(compute, &weights, &error) : NULL;
    bool ran = layer && ud_experts_run(layer, TOKENS, input, TOP_K, ids, shares, output, &error);
    if (ran)
        printf("%.3f %.3f, %.3f %.3f\n", output[0], output[1], output[2], output[3]);
    else
        fprintf(stderr, "%s\n", error.message);
    ud_experts_free(layer);
    ud_compute_close(compute);
    return !ran;
}
