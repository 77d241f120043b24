/* The step between attention's projection and attention itself, for use in another engine. It has the names
 * of SGLang's NPU kernel.
 *
 * Later releases add fields only at the end of ud_qkv. */
#ifndef UPDRAFT_QKV_H
#define UPDRAFT_QKV_H

#include "updraft/experts.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Start from UD_QKV_INIT. Arrays are dense and row-major, and the outputs need memory of their own. */
typedef struct ud_qkv {
    size_t size; /* of this struct as the caller was compiled */

    size_t tokens;
    size_t q_hidden_size, kv_hidden_size; /* both are whole heads */
    size_t head_dim;
    size_t rope_dim; /* a head's first values, which are rotated; even */

    ud_dtype dtype;    /* of the input and the outputs */
    const void *input; /* [tokens][q_hidden_size + 2 * kv_hidden_size] */
    void *q, *k, *v;   /* [tokens][q_hidden_size], and [tokens][kv_hidden_size] twice */

    /* Each is [head_dim], or NULL. A head with no weight is not normalized. The bias is added afterwards. */
    const float *q_weight, *k_weight, *q_bias, *k_bias;
    float eps;

    ud_dtype angle_dtype;
    const void *sin, *cos; /* [tokens][rope_dim] */
    /* Value i turns with value i + rope_dim / 2, each by its own angle. Interleaved, value 2i turns with
     * value 2i + 1, both by angle i. */
    bool interleaved;
} ud_qkv;

/* clang-format off */
#define UD_QKV_INIT {.size = sizeof(ud_qkv)}
/* clang-format on */

/* Splits each row into q, k and v, and normalizes and rotates each head of q and k, in float32. */
bool ud_split_qkv_rmsnorm_rope(ud_compute *compute, const ud_qkv *qkv, ud_error *error);

#ifdef __cplusplus
}
#endif

#endif
