/* Split, norm, rotate and store, in one pass over each row. */
#include "device/cpu/kv.h"

struct split_job {
    const struct cpu_device *cpu;
    const struct batch *batch;
    const struct split_qkv_op *op;
};

bool cpu_reserve_split_qkv(struct cpu_device *cpu, struct head_shape widest, ud_error *error) {
    int threads = thread_pool_size(cpu->pool);
    cpu->head_scratch = arena_alloc(&cpu->scratch, threads, sizeof(float *), "activations", error);
    for (int i = 0; cpu->head_scratch && i < threads; i++) {
        cpu->head_scratch[i] =
            arena_alloc(&cpu->scratch, widest.key_size, 2 * sizeof(float), "activations", error);
        if (!cpu->head_scratch[i]) return false;
    }
    return cpu->head_scratch != NULL;
}

static void position_head(const struct split_job *job, int row, const float *in,
                          const struct device_vector *norm, float *out) {
    const struct cpu_kernels *kernels = &job->cpu->kernels;
    const struct split_qkv_op *op = job->op;
    if (norm)
        kernels->rms_norm(out, in, norm->values, op->epsilon, op->shape.key_size);
    else
        memcpy(out, in, op->shape.key_size * sizeof *out);
    if (op->rotary_size)
        cpu_rotate(kernels, out, buffer_row(op->angles, row), op->rotary_size, op->interleaved);
}

static void split_row(void *context, int row, int thread) {
    const struct split_job *job = context;
    const struct split_qkv_op *op = job->op;
    const struct device_kv *cache = op->kv.cache;
    const size_t key_size = op->shape.key_size, value_size = op->shape.value_size;
    const float *queries = buffer_row(op->qkv, row), *keys = queries + op->shape.heads * key_size;
    const float *values = keys + op->shape.kv_heads * key_size;

    for (int head = 0; head < op->shape.heads; head++)
        position_head(job, row, queries + head * key_size, op->query_norm,
                      buffer_row(op->queries, row) + head * key_size);

    for (int head = 0; head < op->shape.kv_heads; head++) {
        float *key = cache ? job->cpu->head_scratch[thread] : buffer_row(op->kv.keys, row) + head * key_size;
        position_head(job, row, keys + head * key_size, op->key_norm, key);
        if (!cache) continue;
        int slot = job->batch->slots[row];
        strip_write(&job->cpu->kernels, &cache->strip, kv_strip(cache, op->kv.layer, head, slot),
                    slot % STRIP, key, values + head * value_size, key + key_size);
    }
    if (!cache)
        memcpy(buffer_row(op->kv.values, row), values, op->shape.kv_heads * value_size * sizeof *values);
}

void cpu_split_qkv(struct device *device, const struct batch *batch, const struct split_qkv_op *op) {
    struct split_job job = {cpu_of(device), batch, op};
    cpu_for_rows(cpu_of(device), batch->row_count, op->qkv->width, split_row, &job);
}
