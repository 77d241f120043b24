/* The model runs on a CPU device in which the operations that take a matrix are replaced. Loading only notes
 * where a matrix comes from; using it shows its input to the quantizer, packs it on a second device,
 * multiplies, and frees it. */
#include "engine/load/calibration.h"

#include <stdlib.h>

#include "base/arena.h"
#include "checkpoint/quantize/quantizer.h"
#include "checkpoint/tensor_view.h"
#include "device/host.h"
#include "models/model.h"

/* A matrix_source whose tensors are closed. */
struct noted_group {
    struct matrix_source source;
    struct tensor_slice weights[MAX_MATRIX_PARTS], biases[MAX_MATRIX_PARTS];
};

struct noted_matrix {
    const struct noted_matrix *earlier;
    size_t inputs, outputs;
    struct device_buffer *expert_in, *expert_out; /* for one expert's rows */
    struct noted_group groups[];
};

struct probe {
    struct device_ops ops; /* first, so that the device leads back here */
    const struct device_ops *plain;
    struct device *device, *packer;
    const struct calibration *calibration;
    int rows;

    struct arena arena;
    const struct noted_matrix *last;
    uint64_t bytes, bytes_done;
    int32_t *ascending; /* as many as there are pairs of a row and an expert */

    bool failed; /* after which operations do nothing */
    ud_error *error;
};

static struct probe *probe_of(struct device *device) {
    return (struct probe *)device->ops;
}

/* ---- Loading ---- */

/* The loader gives a device nothing but views. */
static struct tensor_slice slice_of(const struct tensor *view) {
    return view ? ((const struct tensor_view *)view)->slice : (struct tensor_slice){0};
}

static uint64_t group_bytes(const struct noted_group *group) {
    uint64_t bytes = 0;
    for (const struct tensor_slice *part = group->weights; part < group->weights + MAX_MATRIX_PARTS; part++)
        if (part->source) bytes += part->count * slice_columns(part) * dtype_size(part->source->dtype);
    return bytes;
}

static bool give_expert_buffers(struct probe *probe, struct noted_matrix *matrix, ud_error *error) {
    for (const struct noted_matrix *other = matrix->earlier; other; other = other->earlier) {
        if (!other->expert_in || other->inputs != matrix->inputs || other->outputs != matrix->outputs)
            continue;
        matrix->expert_in = other->expert_in;
        matrix->expert_out = other->expert_out;
        return true;
    }
    struct device *device = probe->device;
    return (matrix->expert_in =
                device->ops->new_buffer(device, probe->rows, (int)matrix->inputs, false, error)) &&
           (matrix->expert_out =
                device->ops->new_buffer(device, probe->rows, (int)matrix->outputs, false, error));
}

static bool note_matrix(struct device *device, const struct matrix_source *source,
                        struct device_matrix **handle, ud_error *error) {
    struct probe *probe = probe_of(device);
    struct noted_matrix *matrix = (struct noted_matrix *)*handle;
    if (source->group == 0) {
        matrix = arena_alloc(&probe->arena, 1, sizeof *matrix + source->group_count * sizeof *matrix->groups,
                             "calibration", error);
        if (!matrix) return false;
        *matrix = (struct noted_matrix){probe->last, source->weights[0]->columns, source->weights[0]->rows,
                                        NULL, NULL};
        probe->last = matrix;
        *handle = (struct device_matrix *)matrix;
        if (source->use == MATRIX_EXPERTS && !give_expert_buffers(probe, matrix, error)) return false;
    }
    struct noted_group *group = &matrix->groups[source->group];
    group->source = *source;
    for (int i = 0; i < MAX_MATRIX_PARTS; i++) {
        group->weights[i] = slice_of(source->weights[i]);
        group->biases[i] = slice_of(source->biases[i]);
    }
    probe->bytes += group_bytes(group);
    return true;
}

static bool pack_group(struct probe *probe, const struct noted_group *group, struct device_matrix **packed) {
    struct matrix_source source = group->source;
    if (source.use == MATRIX_EXPERTS) {
        source.use = MATRIX_LINEAR;
        source.group = 0;
        source.group_count = 1;
    }
    struct tensor_view views[2 * MAX_MATRIX_PARTS] = {0};
    bool loaded = true;
    for (int i = 0; i < 2 * MAX_MATRIX_PARTS && loaded; i++) {
        const struct tensor_slice *slice = &(i % 2 ? group->biases : group->weights)[i / 2];
        (i % 2 ? source.biases : source.weights)[i / 2] = slice->source ? &views[i].tensor : NULL;
        loaded = !slice->source || tensor_view_open(&views[i], slice, probe->error);
    }
    loaded = loaded && probe->packer->ops->load_matrix(probe->packer, &source, packed, probe->error);
    for (size_t i = 0; i < COUNT_OF(views); i++) tensor_view_close(&views[i]);
    return loaded;
}

/* ---- Operations ---- */

static void count_done(struct probe *probe, const struct noted_group *group) {
    probe->bytes_done += group_bytes(group);
    reporter_update(probe->calibration->progress, probe->bytes_done, probe->bytes);
}

static bool observe(struct probe *probe, const struct noted_group *group, int rows,
                    const struct device_buffer *in) {
    if (group->source.use == MATRIX_HEADS) return true;
    const size_t columns = slice_columns(group->weights);
    float *values = allocate_zeroed(rows * columns, sizeof *values, "calibration", probe->error);
    const bool observed = values && probe->plain->read_rows(probe->device, in, rows, values, probe->error) &&
                          quantizer_observe(probe->calibration->quantizer, group->weights->source->name,
                                            &(struct input_samples){values, rows, columns},
                                            probe->calibration->pool, probe->error);
    free(values);
    return observed;
}

static bool multiply(struct probe *probe, const struct noted_group *groups, int count, int rows,
                     const struct device_buffer *in, struct device_buffer *out) {
    struct device_matrix *packed = NULL;
    bool done = observe(probe, groups, rows, in);
    for (int i = 0; i < count && done; i++) done = pack_group(probe, &groups[i], &packed);
    if (done) probe->plain->linear(probe->device, rows, in, packed, out);
    probe->packer->ops->clear(probe->packer);
    return done;
}

static void linear(struct device *device, int rows, const struct device_buffer *in,
                   const struct device_matrix *handle, struct device_buffer *out) {
    struct probe *probe = probe_of(device);
    const struct noted_group *groups = ((const struct noted_matrix *)handle)->groups;
    probe->failed = probe->failed || !multiply(probe, groups, groups->source.group_count, rows, in, out);
    for (int i = 0; i < groups->source.group_count; i++) count_done(probe, &groups[i]);
}

static bool run_experts(struct probe *probe, const struct noted_matrix *matrix, const int64_t *counts,
                        const struct device_buffer *in, struct device_buffer *out) {
    struct device *device = probe->device;
    const size_t pairs = (size_t)probe->rows * probe->calibration->config->experts.routing.top_k;
    float *results = allocate_zeroed(pairs * matrix->outputs, sizeof *results, "calibration", probe->error);
    bool ran = results != NULL;
    int first = 0;
    for (int expert = 0; ran && expert < matrix->groups->source.group_count; first += (int)counts[expert++]) {
        const int rows = (int)counts[expert];
        count_done(probe, &matrix->groups[expert]);
        if (rows == 0) continue;
        device->ops->gather_rows(device, in, probe->ascending + first, rows, matrix->expert_in);
        ran = multiply(probe, &matrix->groups[expert], 1, rows, matrix->expert_in, matrix->expert_out) &&
              device->ops->read_rows(device, matrix->expert_out, rows, results + first * matrix->outputs,
                                     probe->error);
    }
    if (ran) device->ops->write_rows(device, out, first, results);
    free(results);
    return ran;
}

static void grouped_linear(struct device *device, const struct device_groups *groups,
                           const struct device_buffer *in, const struct device_matrix *handle,
                           struct device_buffer *out) {
    struct probe *probe = probe_of(device);
    int64_t counts[MAX_EXPERTS];
    probe->failed = probe->failed || !device->ops->read_groups(device, groups, counts, probe->error) ||
                    !run_experts(probe, (const struct noted_matrix *)handle, counts, in, out);
}

static void embed(struct device *device, const struct batch *batch, const struct device_matrix *handle,
                  float scale, struct device_buffer *out) {
    struct probe *probe = probe_of(device);
    const struct noted_group *group = ((const struct noted_matrix *)handle)->groups;
    const struct tensor *table = group->weights->source;
    const size_t columns = table->columns, size = batch->row_count * columns;
    float *rows = allocate_zeroed(size + columns, sizeof *rows, "calibration", probe->error);
    probe->failed = !rows;
    for (int row = 0; row < batch->row_count && !probe->failed; row++) {
        probe->failed = !table->read(table, batch->tokens[row], 1, rows + size, probe->error);
        for (size_t i = 0; i < columns; i++)
            rows[row * columns + i] = scale * dtype_get(table->dtype, rows + size, i);
    }
    if (!probe->failed) device->ops->write_rows(device, out, batch->row_count, rows);
    free(rows);
    count_done(probe, group);
}

/* ---- The run ---- */

static bool open_devices(struct probe *probe) {
    const struct device_options options = {
        .name = HOST_DEVICE, .cpu_level = probe->calibration->cpu_level, .pool = probe->calibration->pool};
    if (!(probe->packer = device_open(&options, probe->error)) ||
        !(probe->device = device_open(&options, probe->error)))
        return false;
    probe->plain = probe->device->ops;
    probe->ops = *probe->plain;
    probe->ops.load_matrix = note_matrix;
    probe->ops.embed = embed;
    probe->ops.linear = linear;
    probe->ops.grouped_linear = grouped_linear;
    probe->ops.mlp = NULL;
    probe->device->ops = &probe->ops;
    return true;
}

static bool run_model(struct probe *probe, struct model *model, const int32_t *tokens) {
    const struct model_facts *facts = model_facts(model);
    const struct kv_layout layout = {.layers = facts->kv_layers,
                                     .shape = facts->kv_shape,
                                     .dtype = DTYPE_BF16,
                                     .page_size = probe->device->page_multiple};
    const int rows = probe->rows, count = rows * MAX(probe->calibration->config->experts.routing.top_k, 1);
    int32_t *ascending = probe->ascending =
        arena_alloc(&probe->arena, count, sizeof(int32_t), "calibration", probe->error);
    if (!ascending ||
        !model_load(model, probe->device, rows, &layout, DIV_UP(rows, layout.page_size), probe->error))
        return false;
    for (int i = 0; i < count; i++) ascending[i] = i;
    const struct batch_sequence sequence = {.row_count = rows, .pages = ascending};
    const struct model_input input = {
        .batch = {.row_count = rows,
                  .sequence_count = 1,
                  .sequences = &sequence,
                  .tokens = tokens,
                  .indices = ascending,
                  .slots = ascending},
        .positions = ascending,
        .output_rows = ascending,
        .output_count = rows,
    };
    model_forward(model, &input);
    reporter_update(probe->calibration->progress, probe->bytes, probe->bytes); /* the head does not run */
    return !probe->failed;
}

/* A tokenizer may have tokens that its model lacks. */
static bool encode_text(const struct calibration *calibration, struct token_list *tokens, ud_error *error) {
    if (!tokenizer_encode(calibration->tokenizer, calibration_text, strlen(calibration_text), true, tokens,
                          error))
        return false;
    size_t kept = 0;
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->ids[i] < calibration->config->vocab_size) tokens->ids[kept++] = tokens->ids[i];
    tokens->count = MIN(kept, (size_t)quantizer_target(calibration->quantizer)->calibration_tokens);
    return tokens->count > 0 ||
           FAIL(error, UD_ERR_INVALID, "the tokenizer gives no token that the model has");
}

bool calibration_run(const struct calibration *calibration, ud_error *error) {
    struct probe probe = {.calibration = calibration, .error = error};
    struct token_list tokens = {0};
    struct model *model = NULL;
    bool ran = encode_text(calibration, &tokens, error) && open_devices(&probe);
    const struct model_source source = {.config = calibration->config,
                                        .checkpoint = quantizer_source(calibration->quantizer),
                                        .dtype = DTYPE_COUNT};
    probe.rows = (int)tokens.count;
    ran = ran && (model = model_plan(&source, error)) && run_model(&probe, model, tokens.ids);
    model_free(model);
    device_close(probe.device);
    device_close(probe.packer);
    arena_free(&probe.arena);
    free(tokens.ids);
    return ran || FAIL_IN(error, "cannot calibrate the quantizer");
}
