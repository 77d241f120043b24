/* The second stage: gives what was noted to a device, as cases to try and then as weights. */
#include "base/cancel.h"
#include "layers/pending_load.h"

static struct matrix_case describe_matrix(const struct pending_load *groups) {
    const struct sliced_spec *spec = &groups->spec;
    struct matrix_case matrix = {.use = spec->role.use,
                                 .columns = (int)slice_columns(spec->weights),
                                 .group_count = MAX(spec->role.group_count, 1),
                                 .dtype = groups->dtype,
                                 .activation = spec->role.activation,
                                 .precise = spec->role.precise};
    for (int i = 0; i < MAX_MATRIX_PARTS && spec->weights[i].source; i++) {
        matrix.part_rows[i] = (int)spec->weights[i].count;
        const struct quant_format *format = slice_format(&spec->weights[i]);
        if (format) matrix.formats[i] = *format;
        for (int group = 0; group < matrix.group_count; group++) {
            matrix.biased |= groups[group].spec.biases[i].source != NULL;
            matrix.reordered |= format && groups[group].spec.weights[i].source->quantization->column_order;
        }
    }
    return matrix;
}

bool loader_each_matrix(const struct loader *loader,
                        bool (*visit)(void *context, const struct matrix_case *matrix), void *context) {
    for (size_t i = 0; i < loader->pending_count; i++) {
        const struct pending_load *load = &loader->pending[i];
        if (load->vector || load->elsewhere || load->spec.role.group > 0) continue;
        const struct matrix_case matrix = describe_matrix(load);
        if (!visit(context, &matrix)) return false;
    }
    return true;
}

static bool open_slice(struct tensor_view *view, const struct tensor_slice *slice,
                       const struct tensor **tensor, ud_error *error) {
    if (!slice->source) return true;
    *tensor = &view->tensor;
    return tensor_view_open(view, slice, error);
}

static bool load_matrix(const struct pending_load *load, struct device *device, ud_error *error) {
    const struct sliced_spec *spec = &load->spec;
    struct matrix_source source = {.dtype = load->dtype,
                                   .activation = spec->role.activation,
                                   .group = spec->role.group,
                                   .group_count = MAX(spec->role.group_count, 1),
                                   .use = spec->role.use,
                                   .precise = spec->role.precise};
    struct tensor_view views[2 * MAX_MATRIX_PARTS] = {0};
    bool loaded = true;
    for (int i = 0; i < MAX_MATRIX_PARTS; i++)
        loaded = loaded && open_slice(&views[2 * i], &spec->weights[i], &source.weights[i], error) &&
                 open_slice(&views[2 * i + 1], &spec->biases[i], &source.biases[i], error);
    loaded = loaded && device->ops->load_matrix(device, &source, load->matrix, error);
    for (size_t i = 0; i < COUNT_OF(views); i++) tensor_view_close(&views[i]);
    return loaded;
}

static bool load_vector(const struct pending_load *load, struct device *device, ud_error *error) {
    struct tensor_view view;
    const bool loaded = tensor_view_open(&view, load->spec.weights, error) &&
                        (*load->vector = device->ops->load_vector(device, &view.tensor, error));
    tensor_view_close(&view);
    return loaded;
}

bool loader_run(struct loader *loader, struct device *device) {
    const _Atomic bool *cancelled = loader->checkpoint ? loader->checkpoint->cancelled : NULL;
    for (size_t i = 0; i < loader->pending_count && !loader->failed; i++) {
        const struct pending_load *load = &loader->pending[i];
        if (!load->elsewhere)
            loader->failed = !check_not_cancelled(cancelled, loader->error) ||
                             !(load->vector ? load_vector : load_matrix)(load, device, loader->error);
    }
    return !loader->failed;
}
