/* A step of any decoder: embedding, a stack of blocks, final norm and head. */
#include "models/internal.h"

/* For an EAGLE head: copies the stream, if it is that which enters `layer`. */
static void tap_stream(struct model *model, int layer) {
    struct pass *pass = &model->pass;
    const int width = pass->config->hidden_size;
    for (int i = 0; i < model->taps.count; i++)
        if (model->taps.layers[i] == layer)
            pass->device->ops->copy_columns(pass->device, pass->rows, width,
                                            (struct column_range){pass->residual, 0},
                                            (struct column_range){model->tapped, i * width});
}

static struct eagle_features features_of(const struct model *model, const struct model_input *input) {
    const struct device_buffer *own =
        model->eagle.config->norm_output ? model->pass.normed : model->pass.residual;
    return (struct eagle_features){input->own_features ? own : model->tapped, input->feature_rows,
                                   !input->own_features};
}

static void attend(struct model *model, int layer, const struct model_input *input) {
    struct pass *pass = &model->pass;
    if (layer == 0 && model->eagle.config) {
        eagle_attend(&model->eagle, pass, model->embedding, features_of(model, input));
        return;
    }
    if (layer == 0) {
        pass->device->ops->embed(pass->device, pass->batch, model->embedding, pass->config->embedding_scale,
                                 pass->residual);
        given_rows_embed(&model->given, pass);
    }
    model->architecture->attend(block_at(model, layer), pass);
    tap_stream(model, layer);
}

static void finish(struct model *model, int layer) {
    if (layer == 0 && model->eagle.config)
        eagle_finish(&model->eagle, &model->pass);
    else
        model->architecture->finish(block_at(model, layer), &model->pass);
}

static void end_blocks(struct model *model) {
    struct pass *pass = &model->pass;
    if (model->eagle.config && !model->eagle.config->third) {
        /* It has no final norm, and a device adds only while it normalizes, so any weights will do. */
        pass_add_norm(pass, &model->eagle.feed_forward.norm, 1);
        model->outputs = pass->residual;
    } else {
        pass_add_norm(pass, &model->final_norm, pass->config->logit_scale); /* the head is linear */
    }
}

/* Every row has come this far, for the draft's sake. */
static void tap_end(struct model *model, const struct model_input *input) {
    struct pass *pass = &model->pass;
    if (model->taps.after_norm)
        pass_norm(pass, pass->residual, &model->final_norm, model->tapped);
    else
        tap_stream(model, pass->config->layer_count);
    if (input->output_count == pass->rows) return;
    model->outputs = pass->spare_residual;
    pass->device->ops->gather_rows(pass->device, pass->normed, input->output_rows, input->output_count,
                                   model->outputs);
}

static void run_blocks(struct model *model, const struct model_input *input) {
    struct pass *pass = &model->pass;
    const int layers = pass->config->layer_count;
    const bool taps_end = model->taps.count && model->taps.layers[model->taps.count - 1] == layers;
    pass->has_delta = false; /* this runs again after a recording that failed */
    for (int i = 0; i < layers; i++) {
        /* Once the last KV is written, a row matters only for its own logits. */
        const bool narrows = i == layers - 1 && !taps_end;
        pass->only_caches = narrows && input->output_count == 0;
        attend(model, i, input);
        if (pass->only_caches) return;
        if (narrows) pass_keep_rows(pass, input->output_rows, input->output_count);
        finish(model, i);
        given_rows_add(&model->given, pass, i, &model->final_norm);
    }
    end_blocks(model);
    if (taps_end) tap_end(model, input);
}

/* A target's vocabulary may be padded further than its draft's. A pick that is still on the device could be
 * any token, so it too counts as unknown. */
static const struct batch *known_batch(struct model *model, const struct batch *batch) {
    if (!model->known_tokens) return batch;
    for (int row = 0; row < batch->row_count; row++) {
        const int32_t token = batch->tokens[row];
        model->known_tokens[row] = token >= 0 && token < model->pass.config->vocab_size ? token : 0;
    }
    model->batch = *batch;
    model->batch.tokens = model->known_tokens;
    return &model->batch;
}

void model_forward(struct model *model, const struct model_input *input) {
    struct device *device = model->pass.device;
    const struct batch *batch = known_batch(model, &input->batch);
    const bool repeats = device->ops->begin_repeat && !model->target && !input->features &&
                         batch->row_count == batch->sequence_count && input->output_count == batch->row_count;
    pass_begin(&model->pass, batch, input->positions, input->grid_positions);
    model->given.features = input->features;
    model->outputs = model->pass.normed;
    if (repeats && device->ops->begin_repeat(device, batch)) return;
    run_blocks(model, input);
    if (repeats && !device->ops->end_repeat(device)) run_blocks(model, input);
}

static void run_head(struct model *model, int first, int count) {
    struct device *device = model->pass.device;
    int32_t rows[PICK_SLICE_ROWS] = {0};
    for (int i = 0; i < count; i++) rows[i] = first + i;
    if (first > 0) device->ops->gather_rows(device, model->outputs, rows, count, model->head_input);
    device->ops->linear(device, count, first > 0 ? model->head_input : model->outputs, model->head,
                        model->logits);
}

bool model_read_logits(struct model *model, int first, int count, float *logits, ud_error *error) {
    run_head(model, first, count);
    return model->pass.device->ops->read_rows(model->pass.device, model->logits, count, logits, error) &&
           given_rows_check(&model->given, error);
}

struct device_picks *model_pick(struct model *model, int count, const struct draw_rule *rules) {
    struct device *device = model->pass.device;
    if ((rules && !device->ops->draw_tokens) || model->given.failure.status != UD_OK) return NULL;
    struct device_picks *picks = model->picks[model->turn ^= 1];
    for (int first = 0; picks && first < count; first += PICK_SLICE_ROWS) {
        const int rows = MIN(PICK_SLICE_ROWS, count - first);
        run_head(model, first, rows);
        if (rules)
            device->ops->draw_tokens(device, rows, model->logits, rules + first, picks, first);
        else
            device->ops->pick_tokens(device, rows, model->logits, picks, first);
    }
    if (picks) device->ops->send_picks(device, picks, count);
    return picks;
}

bool model_read_picks(struct model *model, struct device_picks *picks, int32_t *tokens, ud_error *error) {
    return model->pass.device->ops->read_picks(model->pass.device, picks, tokens, error);
}

void model_copy_kv(struct model *model, int from_slot, int to_slot, int count) {
    model->pass.device->ops->copy_kv(model->pass.device, model->pass.cache, from_slot, to_slot, count);
}
