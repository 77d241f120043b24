#include "device/host_qkv.h"

#include <stdlib.h>

#include "device/cpu/internal.h"

struct qkv_job {
    const struct cpu_kernels *kernels;
    const ud_qkv *qkv;
    float *scratch; /* per thread: two heads, and the angles of each half of the rotated values */
    size_t scratch_values;
};

struct row_scratch {
    float *head, *spare;
    float *angles[2]; /* cosines and then sines; the second is NULL if it would be the same */
};

static void read_angles(const ud_qkv *qkv, size_t row, int half, float *angles) {
    const enum dtype dtype = (enum dtype)qkv->angle_dtype;
    const size_t pairs = qkv->rope_dim / 2, start = (2 * row + half) * pairs * dtype_size(dtype);
    dtype_convert(angles, DTYPE_F32, (const char *)qkv->cos + start, dtype, pairs);
    dtype_convert(angles + pairs, DTYPE_F32, (const char *)qkv->sin + start, dtype, pairs);
}

static void rotate(const struct qkv_job *job, const struct row_scratch *scratch) {
    const int size = (int)job->qkv->rope_dim;
    if (scratch->angles[1]) {
        memcpy(scratch->spare, scratch->head, size * sizeof(float));
        cpu_rotate(job->kernels, scratch->spare, scratch->angles[1], size, false);
    }
    cpu_rotate(job->kernels, scratch->head, scratch->angles[0], size, job->qkv->interleaved);
    if (scratch->angles[1])
        memcpy(scratch->head + size / 2, scratch->spare + size / 2, size / 2 * sizeof(float));
}

static void position_heads(const struct qkv_job *job, const struct row_scratch *scratch, const char *in,
                           size_t bytes, const float *weight, const float *bias, char *out) {
    const enum dtype dtype = (enum dtype)job->qkv->dtype;
    const int size = (int)job->qkv->head_dim;
    for (size_t at = 0; at < bytes; at += size * dtype_size(dtype)) {
        dtype_convert(scratch->head, DTYPE_F32, in + at, dtype, size);
        if (weight) job->kernels->rms_norm(scratch->head, scratch->head, weight, job->qkv->eps, size);
        if (bias) job->kernels->add_scaled(scratch->head, bias, 1, size);
        if (job->qkv->rope_dim) rotate(job, scratch);
        dtype_convert(out + at, dtype, scratch->head, DTYPE_F32, size);
    }
}

static void split_row(void *context, int row, int thread) {
    const struct qkv_job *job = context;
    const ud_qkv *qkv = job->qkv;
    float *values = job->scratch + thread * job->scratch_values;
    struct row_scratch scratch = {values, values + qkv->head_dim, {values + 2 * qkv->head_dim, NULL}};
    if (qkv->rope_dim) read_angles(qkv, row, 0, scratch.angles[0]);
    if (qkv->rope_dim && !qkv->interleaved) {
        float *second = values + 3 * qkv->head_dim;
        read_angles(qkv, row, 1, second);
        if (memcmp(scratch.angles[0], second, qkv->rope_dim * sizeof *second) != 0)
            scratch.angles[1] = second;
    }

    const size_t size = dtype_size((enum dtype)qkv->dtype);
    const size_t q_bytes = qkv->q_hidden_size * size, kv_bytes = qkv->kv_hidden_size * size;
    const char *in = (const char *)qkv->input + row * (q_bytes + 2 * kv_bytes);
    position_heads(job, &scratch, in, q_bytes, qkv->q_weight, qkv->q_bias, (char *)qkv->q + row * q_bytes);
    position_heads(job, &scratch, in + q_bytes, kv_bytes, qkv->k_weight, qkv->k_bias,
                   (char *)qkv->k + row * kv_bytes);
    memcpy((char *)qkv->v + row * kv_bytes, in + q_bytes + kv_bytes, kv_bytes);
}

bool host_split_qkv(struct device *device, const ud_qkv *qkv, ud_error *error) {
    struct cpu_device *cpu = cpu_of(device);
    const size_t bytes = padded_row_bytes(4 * qkv->head_dim * sizeof(float)) + CACHE_LINE;
    struct qkv_job job = {&cpu->kernels, qkv,
                          allocate_zeroed(thread_pool_size(cpu->pool), bytes, "a row's heads", error),
                          bytes / sizeof(float)};
    if (!job.scratch) return false;
    cpu_for_rows(cpu, (int)qkv->tokens, (int)(qkv->q_hidden_size + 2 * qkv->kv_hidden_size), split_row, &job);
    free(job.scratch);
    return true;
}
