/* Runs a caller's tokens through a layer of experts, a slice at a time. */
#include "engine/kernels/arguments.h"
#include "engine/kernels/experts.h"
#include "engine/sized_struct.h"

/* A task has about this many values, so that a few tokens wake no thread. */
enum { TASK_VALUES = 8192 };

/* Where the weights multiply the inputs, or the terms are wanted apart, each choice goes through the
 * dispatcher as a token of its own. */
struct slice {
    struct thread_pool *pool;
    struct workspace *workspace;
    const ud_experts_batch *batch;
    size_t first; /* token */
    int copies;   /* of each token: 1, or top_k */

    void (*each)(const struct slice *slice, size_t row);
    int rows, task_rows;
};

static float *row_of(const struct slice *slice, const struct device_buffer *buffer, size_t row) {
    size_t stride;
    float *first = slice->workspace->device->ops->host_rows(buffer, &stride);
    return first + row * stride;
}

static void run_rows(void *context, int task, int thread) {
    (void)thread;
    const struct slice *slice = context;
    const int first = task * slice->task_rows, end = MIN(slice->rows, first + slice->task_rows);
    for (int row = first; row < end; row++) slice->each(slice, row);
}

static void for_rows(struct slice *slice, int rows, void (*each)(const struct slice *slice, size_t row)) {
    slice->each = each;
    slice->rows = rows;
    slice->task_rows = DIV_UP(TASK_VALUES, slice->workspace->form.hidden_size);
    thread_pool_run(slice->pool, DIV_UP(rows, slice->task_rows), run_rows, slice);
}

static void scale_row(float *values, float factor, size_t count) {
    for (size_t i = 0; factor != 1 && i < count; i++) values[i] *= factor;
}

static void load_row(const struct slice *slice, size_t row) {
    const ud_experts_batch *batch = slice->batch;
    const enum dtype dtype = (enum dtype)batch->dtype;
    const size_t width = slice->workspace->form.hidden_size, token = slice->first + row / slice->copies;
    float *values = row_of(slice, slice->workspace->tokens, row);
    dtype_convert(values, DTYPE_F32, (const char *)batch->input + token * width * dtype_size(dtype), dtype,
                  width);
    if (batch->weights_on_input)
        scale_row(values, batch->topk_weights[slice->first * batch->top_k + row], width);
}

static void activate_row(const struct slice *slice, size_t row) {
    const struct workspace *workspace = slice->workspace;
    const struct activation_rule *rule = expert_activation(&workspace->form);
    const size_t width = workspace->form.intermediate_size;
    const float *sums = row_of(slice, workspace->sums, row);
    float *out = row_of(slice, workspace->dispatcher.batch.gated.own, row);
    for (size_t i = 0; i < width; i++) out[i] = rule->of_gate(sums[i]) * (rule->no_up ? 1 : sums[width + i]);
}

static void store_row(const struct slice *slice, size_t row) {
    const ud_experts_batch *batch = slice->batch;
    const enum dtype dtype = (enum dtype)batch->dtype;
    const size_t width = slice->workspace->form.hidden_size, terms = batch->no_combine ? 1 : slice->copies;
    float *sum = row_of(slice, slice->workspace->tokens, row * terms);
    for (size_t term = 1; term < terms; term++) {
        const float *values = row_of(slice, slice->workspace->tokens, row * terms + term);
        for (size_t i = 0; i < width; i++) sum[i] += values[i];
    }
    scale_row(sum, batch->scale, width);
    const size_t place = slice->first * (slice->copies / terms) + row;
    dtype_convert((char *)batch->output + place * width * dtype_size(dtype), dtype, sum, DTYPE_F32, width);
}

/* On the dispatcher's sorted rows, of which there are `rows`. */
static void run_experts(struct slice *slice, const struct expert_weights *weights, int rows) {
    const struct workspace *workspace = slice->workspace;
    const struct expert_batch *sorted = &workspace->dispatcher.batch;
    struct device *device = workspace->device;
    if (!workspace->sums) {
        experts_run(weights, device, sorted);
        return;
    }
    device->ops->grouped_linear(device, sorted->groups, sorted->rows, weights->gate_up, workspace->sums);
    for_rows(slice, rows, activate_row);
    device->ops->grouped_linear(device, sorted->groups, sorted->gated.own, weights->down, sorted->out);
}

static bool run_slice(struct slice *slice, const struct expert_weights *weights, int tokens,
                      ud_error *error) {
    const ud_experts_batch *batch = slice->batch;
    struct workspace *workspace = slice->workspace;
    struct dispatcher *dispatcher = &workspace->dispatcher;
    const int rows = tokens * slice->copies, pairs = tokens * batch->top_k;
    const int32_t *ids = batch->topk_ids + slice->first * batch->top_k;
    float shares[SLICE_PAIRS];
    int chosen = 0;
    for (int i = 0; i < pairs; i++) {
        shares[i] = batch->weights_on_input ? 1 : batch->topk_weights[slice->first * batch->top_k + i];
        chosen += ids[i] >= 0;
    }
    for_rows(slice, rows, load_row);
    workspace->device->ops->write_routes(workspace->device, dispatcher->routes, rows,
                                         batch->top_k / slice->copies, ids, shares);
    dispatcher->ops->dispatch(dispatcher, rows, workspace->tokens);
    run_experts(slice, weights, chosen);
    if (weights == &workspace->lent && atomic_load(&workspace->arrays.fault.failed)) {
        *error = workspace->arrays.fault.error;
        return false;
    }
    dispatcher->ops->combine(dispatcher, rows, (struct shared_output){0}, workspace->tokens);
    for_rows(slice, batch->no_combine ? rows : tokens, store_row);
    return true;
}

static bool check_batch_arrays(const ud_experts_batch *batch, size_t width, ud_error *error) {
    const size_t pairs = batch->tokens * batch->top_k,
                 row_bytes = width * dtype_size((enum dtype)batch->dtype);
    const bool in_place = batch->input == batch->output && !batch->no_combine;
    const struct array arrays[] = {
        {"input", batch->input, in_place ? 0 : batch->tokens * row_bytes, false},
        {"topk_ids", batch->topk_ids, pairs * sizeof(int32_t), false},
        {"topk_weights", batch->topk_weights, pairs * sizeof(float), false},
        {"output", batch->output, (batch->no_combine ? pairs : batch->tokens) * row_bytes, true},
    };
    return check_arrays(arrays, COUNT_OF(arrays), error);
}

static bool read_batch(ud_experts_batch *batch, const ud_experts_batch *given, const ud_experts_weights *form,
                       ud_error *error) {
    static const struct sized_struct kind = {"ud_experts_batch", "UD_EXPERTS_BATCH_INIT",
                                             offsetof(ud_experts_batch, no_combine) + sizeof(bool),
                                             sizeof(ud_experts_batch)};
    if (!given) return FAIL(error, UD_ERR_INVALID, "batch is NULL");
    if (!sized_struct_read(&kind, batch, given, error) || !check_dtype("dtype", batch->dtype, error) ||
        !check_count("tokens", batch->tokens, 0, MAX_KERNEL_TOKENS, error) ||
        !check_count("top_k", batch->top_k, 1, MAX_TOP_K, error) ||
        !check_batch_arrays(batch, form->hidden_size, error))
        return false;
    if (!isfinite(batch->scale))
        return FAIL(error, UD_ERR_INVALID, "scale is %g, but must be finite", batch->scale);
    if (batch->weights_on_input && form->w13_bias)
        return FAIL(error, UD_ERR_UNSUPPORTED, "weights_on_input is set, but w13 has a bias");
    for (size_t i = 0; i < batch->tokens * batch->top_k; i++)
        if (batch->topk_ids[i] < -1 || batch->topk_ids[i] >= form->experts)
            return FAIL(error, UD_ERR_INVALID,
                        "topk_ids holds %d for token %zu, but an id must be -1 or below %d",
                        batch->topk_ids[i], i / batch->top_k, form->experts);
    return true;
}

/* With no packed matrices, it runs on the form's own arrays. */
static bool apply(ud_compute *compute, const ud_experts_weights *form, const struct expert_weights *packed,
                  const ud_experts_batch *given, ud_error *error) {
    ud_experts_batch batch = UD_EXPERTS_BATCH_INIT;
    if (!read_batch(&batch, given, form, error)) return false;
    pthread_mutex_lock(&compute->turn);
    struct slice slice = {.pool = compute->pool,
                          .workspace = compute_find_workspace(compute, form, error),
                          .batch = &batch,
                          .copies = batch.weights_on_input || batch.no_combine ? batch.top_k : 1};
    bool ran = slice.workspace != NULL;
    if (ran && !packed) expert_arrays_aim(&slice.workspace->arrays, form);
    for (const size_t most = SLICE_PAIRS / batch.top_k; ran && slice.first < batch.tokens;
         slice.first += most)
        ran = run_slice(&slice, packed ? packed : &slice.workspace->lent,
                        (int)MIN(most, batch.tokens - slice.first), error);
    pthread_mutex_unlock(&compute->turn);
    return ran;
}

bool ud_experts_apply(ud_compute *compute, const ud_experts *experts, const ud_experts_batch *batch,
                      ud_error *error) {
    const char *here = compute->device->details, *there = experts->holder->details;
    const size_t level = strcspn(here, ",");
    if (strncmp(here, there, level + 1) != 0)
        return FAIL(error, UD_ERR_INVALID,
                    "the experts were packed for %.*s, but these threads use %.*s; pack them again",
                    (int)strcspn(there, ","), there, (int)level, here);
    return apply(compute, &experts->workspace->form, &experts->weights, batch, error);
}

bool ud_experts_apply_unpacked(ud_compute *compute, const ud_experts_weights *weights,
                               const ud_experts_batch *batch, ud_error *error) {
    ud_experts_weights form;
    return expert_weights_read(&form, weights, error) && apply(compute, &form, NULL, batch, error);
}

bool ud_experts_run(ud_experts *experts, size_t tokens, const float *input, int32_t top_k,
                    const int32_t *topk_ids, const float *topk_weights, float *output, ud_error *error) {
    ud_experts_batch batch = UD_EXPERTS_BATCH_INIT;
    batch.tokens = tokens;
    batch.top_k = top_k;
    batch.input = input;
    batch.topk_ids = topk_ids;
    batch.topk_weights = topk_weights;
    batch.output = output;
    return ud_experts_apply(experts->compute, experts, &batch, error);
}

/* ---- Rows that are already sorted ---- */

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
    struct workspace *workspace = experts->workspace;
    size_t total;
    if (!count_rows(group_list, kind, workspace->form.experts, rows, &total, error)) return false;

    struct device *device = workspace->device;
    const struct expert_batch *batch = &workspace->dispatcher.batch;
    const size_t width = workspace->form.hidden_size;
    bool ran = true;
    pthread_mutex_lock(&experts->compute->turn);
    for (size_t first = 0; ran && first < total; first += SLICE_PAIRS) {
        const int count = (int)MIN((size_t)SLICE_PAIRS, total - first);
        slice_groups(group_list, kind, workspace->form.experts, (int64_t)first, (int64_t)first + count,
                     workspace->slice_list);
        device->ops->write_rows(device, batch->rows, count, input + first * width);
        device->ops->write_groups(device, batch->groups, workspace->slice_list,
                                  kind == UD_GROUP_LIST_COUNTS ? GROUP_LIST_COUNTS : GROUP_LIST_CUMULATIVE);
        run_experts(&(struct slice){.pool = experts->compute->pool, .workspace = workspace},
                    &experts->weights, count);
        ran = device->ops->read_rows(device, batch->rows, count, output + first * width, error);
    }
    pthread_mutex_unlock(&experts->compute->turn);
    return ran;
}
