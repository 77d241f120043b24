/* The public mixture-of-experts runner: the models' own dispatcher and runner. Each layer's weights are on a
 * device of their own, so that they can be freed alone. Layers of one shape share their buffers. */
#include "engine/experts.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/machine.h"
#include "engine/options.h"
#include "layers/moe/dispatcher.h"

/* Longer calls run in slices. Buffers cost memory only as far as they are used. */
enum { SLICE_PAIRS = 4096, MAX_WIDTH = 1 << 20 };

struct workspace {
    struct workspace *next;
    struct device *device;
    struct expert_shape shape;
    struct dispatcher dispatcher;
    struct device_buffer *tokens;
    int64_t slice_list[];
};

struct ud_compute {
    struct thread_pool *pool;
    char *cpu_level;
    pthread_mutex_t turn; /* guards the pool and the workspaces */
    struct workspace *workspaces;
};

struct ud_experts {
    ud_compute *compute;
    struct device *holder; /* of the weights */
    struct expert_shape shape;
    struct expert_weights weights;
    struct workspace *workspace;
};

static const struct {
    enum activation_kind kind;
    bool has_alpha, has_limit;
} activations[] = {
    [UD_SWIGLU] = {ACTIVATION_SWIGLU, false, false},
    [UD_GEGLU] = {ACTIVATION_GEGLU, false, false},
    [UD_SWIGLU_OAI] = {ACTIVATION_SWIGLU_OAI, true, true},
    [UD_SWIGLU_CLAMP_AFTER] = {ACTIVATION_CLAMP_AFTER, false, true},
    [UD_SWIGLU_CLAMP_BEFORE] = {ACTIVATION_CLAMP_BEFORE, false, true},
    [UD_SITU] = {ACTIVATION_SITU, true, true},
};

static const enum dtype dtypes[] = {
    [UD_FLOAT32] = DTYPE_F32, [UD_FLOAT16] = DTYPE_F16, [UD_BFLOAT16] = DTYPE_BF16};

static struct device *open_device(const ud_compute *compute, ud_error *error) {
    return device_open(
        &(struct device_options){.name = "cpu", .cpu_level = compute->cpu_level, .pool = compute->pool},
        error);
}

static bool start_compute(ud_compute *compute, const struct settings *settings, ud_error *error) {
    if (settings->cpu_level && !(compute->cpu_level = strdup(settings->cpu_level)))
        return FAIL_MEMORY(error, "the compute threads");
    compute->pool = thread_pool_new(settings->threads ? (int)settings->threads : machine_cores(""), error);
    struct device *trial = compute->pool ? open_device(compute, error) : NULL; /* the level may be missing */
    device_close(trial);
    return trial != NULL;
}

ud_compute *ud_compute_open(const ud_options *options, ud_error *error) {
    ud_compute *compute = allocate_zeroed(1, sizeof *compute, "the compute threads", error);
    if (!compute) return NULL;
    pthread_mutex_init(&compute->turn, NULL);
    if (start_compute(compute, options ? &options->settings : &(struct settings){0}, error)) return compute;
    ud_compute_close(compute);
    return NULL;
}

static void workspace_free(struct workspace *workspace) {
    device_close(workspace->device);
    free(workspace);
}

void ud_compute_close(ud_compute *compute) {
    if (!compute) return;
    for (struct workspace *workspace; (workspace = compute->workspaces); workspace_free(workspace))
        compute->workspaces = workspace->next;
    thread_pool_free(compute->pool);
    pthread_mutex_destroy(&compute->turn);
    free(compute->cpu_level);
    free(compute);
}

struct thread_pool *compute_pool(const ud_compute *compute) {
    return compute->pool;
}

struct device *experts_device(const ud_experts *experts) {
    return experts->workspace->device;
}

static bool check_size(const char *name, int32_t value, int max, ud_error *error) {
    return (value >= 1 && value <= max) ||
           FAIL(error, UD_ERR_INVALID, "%s is %d, but must be from 1 to %d", name, value, max);
}

static bool check_activation(const ud_experts_weights *given, ud_error *error) {
    if ((size_t)given->activation >= COUNT_OF(activations))
        return FAIL(error, UD_ERR_INVALID, "activation is %d, which is not a ud_activation",
                    (int)given->activation);
    const bool has_alpha = activations[given->activation].has_alpha,
               has_limit = activations[given->activation].has_limit;
    if (has_alpha ? !(given->alpha > 0 && isnormal(given->alpha)) : given->alpha != 0)
        return FAIL(error, UD_ERR_INVALID, "alpha is %g, but this activation %s", given->alpha,
                    has_alpha ? "needs a finite one above 0" : "has none; leave it 0");
    if (given->limit != 0 && !(has_limit && given->limit > 0 && isnormal(given->limit)))
        return FAIL(error, UD_ERR_INVALID, "limit is %g, but this activation %s", given->limit,
                    has_limit ? "needs a finite one above 0, or 0 for none" : "has none; leave it 0");
    return true;
}

static bool read_weights(ud_experts_weights *weights, const ud_experts_weights *given, ud_error *error) {
    static const struct sized_struct kind = {"ud_experts_weights", "UD_EXPERTS_WEIGHTS_INIT",
                                             offsetof(ud_experts_weights, limit) + sizeof(float),
                                             sizeof(ud_experts_weights)};
    if (!sized_struct_read(&kind, weights, given, error)) return false;
    if ((size_t)weights->dtype >= COUNT_OF(dtypes))
        return FAIL(error, UD_ERR_INVALID, "dtype is %d, which is not a ud_dtype", (int)weights->dtype);
    if (!weights->w13 || !weights->w2)
        return FAIL(error, UD_ERR_INVALID, "%s is NULL", weights->w13 ? "w2" : "w13");
    return check_size("experts", weights->experts, MAX_EXPERTS, error) &&
           check_size("hidden_size", weights->hidden_size, MAX_WIDTH, error) &&
           check_size("intermediate_size", weights->intermediate_size, MAX_WIDTH, error) &&
           check_activation(weights, error);
}

static bool load_weights(ud_experts *layer, const ud_experts_weights *given, ud_error *error) {
    const size_t count = given->experts, hidden = given->hidden_size, inner = given->intermediate_size;
    const enum dtype dtype = dtypes[given->dtype];
    const struct memory_tensor w13 = tensor_in_memory("w13", dtype, count * 2 * inner, hidden, given->w13),
                               w2 = tensor_in_memory("w2", dtype, count * hidden, inner, given->w2),
                               w13_bias =
                                   tensor_in_memory("w13_bias", dtype, count, 2 * inner, given->w13_bias),
                               w2_bias = tensor_in_memory("w2_bias", dtype, count, hidden, given->w2_bias);
    const struct fused_experts fused = {&w13.tensor,
                                        &w2.tensor,
                                        given->w13_bias ? &w13_bias.tensor : NULL,
                                        given->w2_bias ? &w2_bias.tensor : NULL,
                                        false,
                                        given->interleaved};
    struct loader loader = {.dtype = dtype, .error = error};
    experts_wire_fused(&layer->weights, &loader, &layer->shape, &fused);
    bool loaded = loader_run(&loader, layer->holder);
    loader_free(&loader);
    return loaded;
}

static struct workspace *find_workspace(ud_compute *compute, const struct expert_shape *shape,
                                        ud_error *error) {
    for (struct workspace *old = compute->workspaces; old; old = old->next)
        if (old->shape.experts == shape->experts && old->shape.hidden_size == shape->hidden_size &&
            old->shape.expert_size == shape->expert_size)
            return old;

    struct workspace *workspace =
        allocate_zeroed(1, sizeof *workspace + shape->experts * sizeof(int64_t), "the experts", error);
    if (!workspace) return NULL;
    struct device *device = open_device(compute, error);
    *workspace = (struct workspace){
        compute->workspaces, device, *shape, {.ops = &local_dispatcher, .device = device}, NULL};
    if (device && local_dispatcher.reserve(&workspace->dispatcher, shape, SLICE_PAIRS, error) &&
        (workspace->tokens =
             device->ops->new_buffer(device, SLICE_PAIRS, shape->hidden_size, false, error)) &&
        device->ops->reserve(device, 0, (struct head_shape){0}, error))
        return compute->workspaces = workspace;
    workspace_free(workspace);
    return NULL;
}

static bool build(ud_experts *layer, const ud_experts_weights *given, ud_error *error) {
    layer->shape = (struct expert_shape){given->experts,
                                         given->hidden_size,
                                         given->intermediate_size,
                                         0,
                                         {activations[given->activation].kind, given->alpha, given->limit}};
    pthread_mutex_lock(&layer->compute->turn);
    bool built = (layer->holder = open_device(layer->compute, error)) && load_weights(layer, given, error) &&
                 (layer->workspace = find_workspace(layer->compute, &layer->shape, error));
    pthread_mutex_unlock(&layer->compute->turn);
    return built;
}

ud_experts *ud_experts_pack(ud_compute *compute, const ud_experts_weights *weights, ud_error *error) {
    ud_experts_weights given = UD_EXPERTS_WEIGHTS_INIT;
    if (!read_weights(&given, weights, error)) return NULL;
    ud_experts *layer = allocate_zeroed(1, sizeof *layer, "the experts", error);
    if (layer) layer->compute = compute;
    if (layer && build(layer, &given, error)) return layer;
    ud_experts_free(layer);
    return NULL;
}

void ud_experts_free(ud_experts *experts) {
    if (experts) device_close(experts->holder);
    free(experts);
}

bool ud_experts_run(ud_experts *experts, size_t tokens, const float *input, int32_t top_k,
                    const int32_t *topk_ids, const float *topk_weights, float *output, ud_error *error) {
    if (!check_size("top_k", top_k, MAX_TOP_K, error)) return false;
    for (size_t i = 0; i < tokens * top_k; i++)
        if (topk_ids[i] < -1 || topk_ids[i] >= experts->shape.experts)
            return FAIL(error, UD_ERR_INVALID,
                        "topk_ids holds %d for token %zu, but an id must be -1 or below %d", topk_ids[i],
                        i / top_k, experts->shape.experts);

    struct device *device = experts->workspace->device;
    struct dispatcher *dispatcher = &experts->workspace->dispatcher;
    const size_t width = experts->shape.hidden_size, slice = SLICE_PAIRS / top_k;
    bool ran = true;
    pthread_mutex_lock(&experts->compute->turn);
    for (size_t first = 0; ran && first < tokens; first += slice) {
        const int rows = (int)MIN(slice, tokens - first);
        device->ops->write_rows(device, experts->workspace->tokens, rows, input + first * width);
        device->ops->write_routes(device, dispatcher->routes, rows, top_k, topk_ids + first * top_k,
                                  topk_weights + first * top_k);
        dispatcher->ops->dispatch(dispatcher, rows, experts->workspace->tokens);
        experts_run(&experts->weights, device, &dispatcher->batch);
        dispatcher->ops->combine(dispatcher, rows, (struct shared_output){0}, experts->workspace->tokens);
        ran = device->ops->read_rows(device, experts->workspace->tokens, rows, output + first * width, error);
    }
    pthread_mutex_unlock(&experts->compute->turn);
    return ran;
}

static bool count_rows(const int64_t *list, ud_group_list kind, int count, size_t rows, size_t *total,
                       ud_error *error) {
    if (kind != UD_GROUP_LIST_CUMULATIVE && kind != UD_GROUP_LIST_COUNTS)
        return FAIL(error, UD_ERR_INVALID, "kind is %d, which is not a ud_group_list", (int)kind);
    *total = 0;
    for (int i = 0; i < count; i++) {
        const size_t before = kind == UD_GROUP_LIST_CUMULATIVE ? *total : 0;
        if (list[i] < 0 || (size_t)list[i] < before || (size_t)list[i] - before > rows - *total)
            return FAIL(error, UD_ERR_INVALID,
                        "group_list holds %lld for expert %d, but must give each expert 0 rows or "
                        "more, and all of them at most %zu",
                        (long long)list[i], i, rows);
        *total += (size_t)list[i] - before;
    }
    return true;
}

/* The list, of the same kind, for the rows from `first` up to `end`. */
static void slice_groups(const int64_t *list, ud_group_list kind, int count, int64_t first, int64_t end,
                         int64_t *slice) {
    for (int64_t i = 0, seen = 0, taken = 0; i < count; i++) {
        seen = kind == UD_GROUP_LIST_COUNTS ? seen + list[i] : list[i];
        const int64_t so_far = MIN(MAX(seen, first), end) - first;
        slice[i] = kind == UD_GROUP_LIST_COUNTS ? so_far - taken : so_far;
        taken = so_far;
    }
}

bool ud_experts_run_sorted(ud_experts *experts, size_t rows, const float *input, const int64_t *group_list,
                           ud_group_list kind, float *output, ud_error *error) {
    size_t total;
    if (!count_rows(group_list, kind, experts->shape.experts, rows, &total, error)) return false;

    struct device *device = experts->workspace->device;
    const struct expert_batch *batch = &experts->workspace->dispatcher.batch;
    const size_t width = experts->shape.hidden_size;
    bool ran = true;
    pthread_mutex_lock(&experts->compute->turn);
    for (size_t first = 0; ran && first < total; first += SLICE_PAIRS) {
        const int count = (int)MIN((size_t)SLICE_PAIRS, total - first);
        slice_groups(group_list, kind, experts->shape.experts, (int64_t)first, (int64_t)first + count,
                     experts->workspace->slice_list);
        device->ops->write_rows(device, batch->rows, count, input + first * width);
        device->ops->write_groups(device, batch->groups, experts->workspace->slice_list,
                                  kind == UD_GROUP_LIST_COUNTS ? GROUP_LIST_COUNTS : GROUP_LIST_CUMULATIVE);
        experts_run(&experts->weights, device, batch);
        ran = device->ops->read_rows(device, batch->rows, count, output + first * width, error);
    }
    pthread_mutex_unlock(&experts->compute->turn);
    return ran;
}
