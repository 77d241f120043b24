/* The public split_qkv: checks on the caller's struct, sizes and pointers. */
#include "device/host_qkv.h"
#include "engine/kernels/arguments.h"
#include "engine/kernels/experts.h"
#include "engine/sized_struct.h"

static bool check_sizes(const ud_qkv *qkv, ud_error *error) {
    if (!check_count("tokens", qkv->tokens, 0, MAX_KERNEL_TOKENS, error) ||
        !check_count("head_dim", qkv->head_dim, 1, MAX_KERNEL_WIDTH, error) ||
        !check_count("q_hidden_size", qkv->q_hidden_size, 1, MAX_KERNEL_WIDTH, error) ||
        !check_count("kv_hidden_size", qkv->kv_hidden_size, 1, MAX_KERNEL_WIDTH, error))
        return false;
    if (qkv->q_hidden_size % qkv->head_dim || qkv->kv_hidden_size % qkv->head_dim)
        return FAIL(error, UD_ERR_INVALID,
                    "q_hidden_size is %zu and kv_hidden_size is %zu, but head_dim, %zu, must divide both",
                    qkv->q_hidden_size, qkv->kv_hidden_size, qkv->head_dim);
    return (qkv->rope_dim % 2 == 0 && qkv->rope_dim <= qkv->head_dim) ||
           FAIL(error, UD_ERR_INVALID,
                "rope_dim, the width of sin and cos, is %zu, but must be even and at most head_dim, %zu",
                qkv->rope_dim, qkv->head_dim);
}

static bool check_qkv_arrays(const ud_qkv *qkv, ud_error *error) {
    const size_t column = qkv->tokens * dtype_size((enum dtype)qkv->dtype),
                 head = qkv->head_dim * sizeof(float);
    const size_t q = column * qkv->q_hidden_size, kv = column * qkv->kv_hidden_size;
    const size_t angles = qkv->tokens * qkv->rope_dim * dtype_size((enum dtype)qkv->angle_dtype);
    const struct array arrays[] = {
        {"input", qkv->input, q + 2 * kv, false},
        {"sin", qkv->sin, angles, false},
        {"cos", qkv->cos, angles, false},
        {"q_weight", qkv->q_weight, qkv->q_weight ? head : 0, false},
        {"k_weight", qkv->k_weight, qkv->k_weight ? head : 0, false},
        {"q_bias", qkv->q_bias, qkv->q_bias ? head : 0, false},
        {"k_bias", qkv->k_bias, qkv->k_bias ? head : 0, false},
        {"q", qkv->q, q, true},
        {"k", qkv->k, kv, true},
        {"v", qkv->v, kv, true},
    };
    return check_arrays(arrays, COUNT_OF(arrays), error);
}

static bool read_qkv(ud_qkv *qkv, const ud_qkv *given, ud_error *error) {
    static const struct sized_struct kind = {"ud_qkv", "UD_QKV_INIT",
                                             offsetof(ud_qkv, interleaved) + sizeof(bool), sizeof(ud_qkv)};
    if (!given) return FAIL(error, UD_ERR_INVALID, "qkv is NULL");
    if (!sized_struct_read(&kind, qkv, given, error)) return false;
    if (!(qkv->eps >= 0 && isfinite(qkv->eps)))
        return FAIL(error, UD_ERR_INVALID, "eps is %g, but must be finite and at least 0", qkv->eps);
    return check_dtype("dtype", qkv->dtype, error) && check_dtype("angle_dtype", qkv->angle_dtype, error) &&
           check_sizes(qkv, error) && check_qkv_arrays(qkv, error);
}

bool ud_split_qkv_rmsnorm_rope(ud_compute *compute, const ud_qkv *qkv, ud_error *error) {
    ud_qkv call = UD_QKV_INIT;
    bool ran = read_qkv(&call, qkv, error);
    pthread_mutex_lock(&compute->turn);
    ran = ran && host_split_qkv(compute->device, &call, error);
    pthread_mutex_unlock(&compute->turn);
    return ran || FAIL_IN(error, "split_qkv_rmsnorm_rope");
}
