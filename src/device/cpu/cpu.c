/* Opening the CPU device, its buffers, and the operations that work row by row. Operations run at once, on
 * the pool, so there is never anything to await. */
#include "device/cpu/cpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/machine.h"
#include "checkpoint/tensor_read.h"
#include "device/cpu/internal.h"
#include "device/cpu/levels.h"

enum { VALUES_PER_TASK = 8192, DEFAULT_L2_BYTES = 512 << 10 };

struct row_job {
    task_function *function;
    void *context;
    int rows, rows_per_task;
};

static void run_rows(void *context, int task, int thread) {
    const struct row_job *job = context;
    int first = task * job->rows_per_task, end = MIN(job->rows, first + job->rows_per_task);
    for (int row = first; row < end; row++) job->function(job->context, row, thread);
}

void cpu_for_rows(struct cpu_device *cpu, int rows, int row_width, task_function *function, void *context) {
    struct row_job job = {function, context, rows, DIV_UP(VALUES_PER_TASK, row_width)};
    thread_pool_run(cpu->pool, DIV_UP(rows, job.rows_per_task), run_rows, &job);
}

static struct device_vector *load_vector(struct device *device, const struct tensor *tensor,
                                         ud_error *error) {
    struct arena *arena = &cpu_of(device)->weights;
    struct device_vector *vector = arena_alloc(arena, 1, sizeof *vector, tensor->name, error);
    if (!vector) return NULL;
    vector->values = arena_alloc(arena, tensor->columns, sizeof(float), tensor->name, error);
    return vector->values && tensor_read_floats(tensor, vector->values, error) ? vector : NULL;
}

static struct device_buffer *new_buffer(struct device *device, int rows, int width, bool precise,
                                        ud_error *error) {
    (void)precise;
    struct arena *arena = &cpu_of(device)->scratch;
    struct device_buffer *buffer = arena_alloc(arena, 1, sizeof *buffer, "activations", error);
    if (!buffer) return NULL;
    cpu_note_buffer(cpu_of(device), rows, width);
    size_t row_bytes = padded_row_bytes(width * sizeof(float));
    *buffer = (struct device_buffer){arena_alloc(arena, rows, row_bytes, "activations", error),
                                     row_bytes / sizeof(float), width};
    return buffer->values ? buffer : NULL;
}

static bool reserve(struct device *device, int max_rows, struct head_shape widest, ud_error *error) {
    struct cpu_device *cpu = cpu_of(device);
    if (!cpu_reserve_linear(cpu, max_rows, widest.heads, error) || !cpu_reserve_route(cpu, error) ||
        !cpu_reserve_patches(cpu, error))
        return false;
    return widest.heads == 0 ||
           (cpu_reserve_split_qkv(cpu, widest, error) && cpu_reserve_attention(cpu, max_rows, widest, error));
}

/* A copy between rows, each side with its own stride. */
struct copy_job {
    float *out;
    const float *in;
    size_t out_stride, in_stride;
    const int32_t *chosen; /* the input row for each output row, or NULL for the same */
    int width;
};

static void copy_row(void *context, int row, int thread) {
    (void)thread;
    const struct copy_job *job = context;
    const float *in = job->in + (job->chosen ? job->chosen[row] : row) * job->in_stride;
    memcpy(job->out + row * job->out_stride, in, job->width * sizeof *in);
}

static void write_rows(struct device *device, struct device_buffer *buffer, int rows, const float *values) {
    struct copy_job job = {buffer->values, values, buffer->stride, buffer->width, NULL, buffer->width};
    cpu_for_rows(cpu_of(device), rows, job.width, copy_row, &job);
}

static bool read_rows(struct device *device, const struct device_buffer *buffer, int rows, float *values,
                      ud_error *error) {
    (void)error;
    struct copy_job job = {values, buffer->values, buffer->width, buffer->stride, NULL, buffer->width};
    cpu_for_rows(cpu_of(device), rows, job.width, copy_row, &job);
    return true;
}

static float *host_rows(const struct device_buffer *buffer, size_t *stride) {
    *stride = buffer->stride;
    return buffer->values;
}

static void gather_rows(struct device *device, const struct device_buffer *in, const int32_t *chosen,
                        int rows, struct device_buffer *out) {
    struct copy_job job = {out->values, in->values, out->stride, in->stride, chosen, in->width};
    cpu_for_rows(cpu_of(device), rows, job.width, copy_row, &job);
}

static void copy_columns(struct device *device, int rows, int width, struct column_range from,
                         struct column_range to) {
    struct copy_job job = {to.buffer->values + to.first,
                           from.buffer->values + from.first,
                           to.buffer->stride,
                           from.buffer->stride,
                           NULL,
                           width};
    cpu_for_rows(cpu_of(device), rows, width, copy_row, &job);
}

struct norm_job {
    const struct cpu_kernels *kernels;
    const struct add_norm_op *op;
};

static void add_norm_row(void *context, int row, int thread) {
    (void)thread;
    const struct norm_job *job = context;
    const struct add_norm_op *op = job->op;
    const int width = op->residual->width;
    float *residual = buffer_row(op->residual, row), *out = buffer_row(op->out, row);
    if (op->delta) job->kernels->add_scaled(residual, buffer_row(op->delta, row), op->delta_scale, width);
    job->kernels->rms_norm(out, residual, op->weight->values, op->epsilon, width);
    if (op->bias) job->kernels->add_scaled(out, op->bias->values, 1, width);
    if (op->gain != 1) job->kernels->scale(out, out, op->gain, width);
}

static void add_norm(struct device *device, int rows, const struct add_norm_op *op) {
    struct norm_job job = {&cpu_of(device)->kernels, op};
    cpu_for_rows(cpu_of(device), rows, op->residual->width, add_norm_row, &job);
}

/* Any thread may use any part of the cache and the activations, so those are spread over the nodes. */
static void start_arenas(struct cpu_device *cpu) {
    uint64_t all = 0;
    for (int node = 0; node < cpu->nodes; node++) {
        const uint64_t one = thread_pool_node_mask(cpu->pool, node);
        all |= one;
        for (int thread = 0; thread < cpu->threads; thread++)
            cpu->panels[thread * cpu->nodes + node] = (struct arena){.huge_pages = true, .nodes = one};
    }
    cpu->weights = cpu->cache = (struct arena){.huge_pages = true, .nodes = all};
    cpu->scratch = (struct arena){.nodes = all};
}

static void free_memory(struct cpu_device *cpu) {
    for (int i = 0; i < cpu->threads * cpu->nodes; i++) arena_free(&cpu->panels[i]);
    arena_free(&cpu->weights);
    arena_free(&cpu->cache);
    arena_free(&cpu->scratch);
}

static void clear(struct device *device) {
    struct cpu_device *cpu = cpu_of(device);
    free_memory(cpu);
    *cpu = (struct cpu_device){.base = cpu->base,
                               .kernels = cpu->kernels,
                               .pool = cpu->pool,
                               .l2_bytes = cpu->l2_bytes,
                               .panels = cpu->panels,
                               .threads = cpu->threads,
                               .nodes = cpu->nodes};
    start_arenas(cpu);
}

static void close_device(struct device *device) {
    free_memory(cpu_of(device));
    free(cpu_of(device)->panels);
    free(device);
}

static const struct device_ops ops = {
    .close = close_device,
    .clear = clear,
    .measure_limits = cpu_measure_limits,
    .load_vector = load_vector,
    .load_matrix = cpu_load_matrix,
    .new_buffer = new_buffer,
    .new_routes = cpu_new_routes,
    .new_groups = cpu_new_groups,
    .page_bytes = cpu_page_bytes,
    .new_kv = cpu_new_kv,
    .reserve = reserve,
    .write_rows = write_rows,
    .read_rows = read_rows,
    .host_rows = host_rows,
    .write_routes = cpu_write_routes,
    .write_groups = cpu_write_groups,
    .read_routes = cpu_read_routes,
    .read_groups = cpu_read_groups,
    .embed = cpu_embed,
    .gather_rows = gather_rows,
    .copy_columns = copy_columns,
    .add_norm = add_norm,
    .linear = cpu_linear,
    .split_qkv = cpu_split_qkv,
    .split_latent = cpu_split_latent,
    .attention = cpu_attention,
    .copy_kv = cpu_copy_kv,
    .route = cpu_route,
    .permute = cpu_permute,
    .grouped_linear = cpu_grouped_linear,
    .combine = cpu_combine,
    .mlp = cpu_mlp,
    .vision = &cpu_vision_ops,
};

struct device *cpu_open(const struct device_options *options, ud_error *error) {
    struct cpu_device *cpu = allocate_zeroed(1, sizeof *cpu, "the CPU device", error);
    const struct cpu_level *level = cpu ? cpu_level_choose(options->cpu_level, &cpu->kernels, error) : NULL;
    const int threads = thread_pool_size(options->pool), nodes = thread_pool_nodes(options->pool);
    if (!level ||
        !(cpu->panels = allocate_zeroed(threads, nodes * sizeof *cpu->panels, "the CPU device", error))) {
        free(cpu);
        return NULL;
    }
    long l2_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    cpu->pool = options->pool;
    cpu->l2_bytes = l2_bytes > 0 ? (size_t)l2_bytes : DEFAULT_L2_BYTES;
    cpu->nodes = nodes;
    cpu->threads = threads;
    start_arenas(cpu);
    cpu->base = (struct device){
        .ops = &ops,
        .name = "cpu",
        .free_memory = machine_free_memory(""),
        .pool_share = 0.5, /* the prefix cache fills the pool in time, and a host has other uses */
        .page_multiple = STRIP,
        .step_rows = MIN(MAX(64 * threads, 256), 2048),
        .kv_dtype = DTYPE_F16,
        .host_pool = options->pool,
    };
    snprintf(cpu->base.details, sizeof cpu->base.details, "%s, %d thread%s", level->name, threads,
             threads == 1 ? "" : "s");
    return &cpu->base;
}
