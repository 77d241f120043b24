/* The public compute threads, their workspaces, and packing. */
#include "engine/kernels/experts.h"

#include <stdlib.h>

#include "device/host.h"
#include "engine/load/device_flags.h"
#include "engine/options.h"

/* That no packed layer needs. */
enum { MAX_SPARE_WORKSPACES = 4 };

static struct device *open_device(const ud_compute *compute, ud_error *error) {
    return device_open(
        &(struct device_options){.name = HOST_DEVICE, .cpu_level = compute->cpu_level, .pool = compute->pool},
        error);
}

static bool start_compute(ud_compute *compute, const struct settings *settings, ud_error *error) {
    if (settings->cpu_level && !(compute->cpu_level = strdup(settings->cpu_level)))
        return FAIL_MEMORY(error, "the compute threads");
    compute->pool = thread_pool_new(threads_setting(settings), error);
    return compute->pool && (compute->device = open_device(compute, error));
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
    expert_arrays_close(&workspace->arrays);
    free(workspace);
}

void ud_compute_close(ud_compute *compute) {
    if (!compute) return;
    for (struct workspace *workspace; (workspace = compute->workspaces); workspace_free(workspace))
        compute->workspaces = workspace->next;
    device_close(compute->device);
    thread_pool_free(compute->pool);
    pthread_mutex_destroy(&compute->turn);
    free(compute->cpu_level);
    free(compute);
}

static bool fill_workspace(struct workspace *workspace, ud_error *error) {
    const ud_experts_weights *form = &workspace->form;
    const struct expert_shape shape = {form->experts, form->hidden_size, form->intermediate_size, 0, {0}};
    struct device *device = workspace->device;
    workspace->dispatcher = (struct dispatcher){.ops = &local_dispatcher, .device = device};
    return expert_arrays_open(&workspace->arrays, form, error) &&
           expert_arrays_load(&workspace->arrays, form, true, device, &workspace->lent, error) &&
           local_dispatcher.reserve(&workspace->dispatcher, &shape, SLICE_PAIRS, error) &&
           (workspace->tokens =
                device->ops->new_buffer(device, SLICE_PAIRS, form->hidden_size, false, error)) &&
           (!expert_activation(form)->of_gate ||
            (workspace->sums = device->ops->new_buffer(device, SLICE_PAIRS, (int)workspace->arrays.w13.rows,
                                                       false, error))) &&
           device->ops->reserve(device, 0, (struct head_shape){0}, error);
}

static struct workspace *workspace_new(const ud_compute *compute, const ud_experts_weights *form,
                                       ud_error *error) {
    struct workspace *workspace =
        allocate_zeroed(1, sizeof *workspace + form->experts * sizeof(int64_t), "the experts", error);
    if (!workspace) return NULL;
    workspace->form = *form;
    if ((workspace->device = open_device(compute, error)) && fill_workspace(workspace, error))
        return workspace;
    workspace_free(workspace);
    return NULL;
}

struct workspace *compute_find_workspace(ud_compute *compute, const ud_experts_weights *form,
                                         ud_error *error) {
    struct workspace *found = NULL;
    int spare = 1;
    for (struct workspace **link = &compute->workspaces, *workspace; (workspace = *link);) {
        if (!found && expert_forms_equal(&workspace->form, form)) {
            *link = workspace->next;
            found = workspace;
        } else if (atomic_load(&workspace->layers) == 0 && ++spare > MAX_SPARE_WORKSPACES) {
            *link = workspace->next;
            workspace_free(workspace);
        } else {
            link = &workspace->next;
        }
    }
    if (!found && !(found = workspace_new(compute, form, error))) return NULL;
    found->next = compute->workspaces;
    return compute->workspaces = found;
}

static bool pack(ud_experts *layer, const ud_experts_weights *weights, ud_error *error) {
    struct expert_arrays arrays = {0};
    pthread_mutex_lock(&layer->compute->turn);
    const bool packed = (layer->holder = open_device(layer->compute, error)) &&
                        expert_arrays_open(&arrays, weights, error) &&
                        expert_arrays_load(&arrays, weights, false, layer->holder, &layer->weights, error) &&
                        (layer->workspace = compute_find_workspace(layer->compute, weights, error));
    if (packed) atomic_fetch_add(&layer->workspace->layers, 1);
    pthread_mutex_unlock(&layer->compute->turn);
    expert_arrays_close(&arrays);
    return packed;
}

ud_experts *ud_experts_pack(ud_compute *compute, const ud_experts_weights *weights, ud_error *error) {
    ud_experts_weights given;
    if (!expert_weights_read(&given, weights, error)) return NULL;
    ud_experts *layer = allocate_zeroed(1, sizeof *layer, "the experts", error);
    if (layer) layer->compute = compute;
    if (layer && pack(layer, &given, error)) return layer;
    ud_experts_free(layer);
    return NULL;
}

/* It takes no lock, so that a forked process can call it. */
void ud_experts_free(ud_experts *experts) {
    if (!experts) return;
    if (experts->workspace) atomic_fetch_sub(&experts->workspace->layers, 1);
    device_close(experts->holder);
    free(experts);
}
