/* Latent attention's counterpart of split_qkv. */
#include "device/cpu/kv.h"

struct latent_job {
    const struct cpu_device *cpu;
    const struct batch *batch;
    const struct split_latent_op *op;
};

static void rotate_into(const struct latent_job *job, int row, const float *in, float *out) {
    const int size = job->op->shape.key_size - job->op->shape.value_size;
    memcpy(out, in, size * sizeof *out);
    cpu_rotate(&job->cpu->kernels, out, buffer_row(job->op->angles, row), size, job->op->interleaved);
}

static void split_row(void *context, int row, int thread) {
    const struct latent_job *job = context;
    const struct split_latent_op *op = job->op;
    const size_t key_size = op->shape.key_size, rank = op->shape.value_size;
    const size_t head_size = op->heads->width / op->shape.heads;
    for (size_t head = 0; head < (size_t)op->shape.heads; head++)
        rotate_into(job, row, buffer_row(op->heads, row) + (head + 1) * head_size - (key_size - rank),
                    buffer_row(op->queries, row) + head * key_size + rank);

    const float *compressed = buffer_row(op->compressed, row);
    const int slot = job->batch->slots[row];
    float *key = job->cpu->head_scratch[thread];
    job->cpu->kernels.rms_norm(key, compressed, op->norm->values, op->epsilon, (int)rank);
    rotate_into(job, row, compressed + rank, key + rank);
    strip_write(&job->cpu->kernels, &op->kv.cache->strip, kv_strip(op->kv.cache, op->kv.layer, 0, slot),
                slot % STRIP, key, NULL, key + key_size);
}

void cpu_split_latent(struct device *device, const struct batch *batch, const struct split_latent_op *op) {
    struct latent_job job = {cpu_of(device), batch, op};
    cpu_for_rows(cpu_of(device), batch->row_count, op->heads->width, split_row, &job);
}
