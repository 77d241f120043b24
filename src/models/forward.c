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

static void embed(struct model *model) {
    struct pass *pass = &model->pass;
    embedding_run(&model->embedding, pass, pass->config->embedding_scale, pass->residual);
    given_rows_embed(&model->given, pass);
}

static void attend(struct model *model, int layer, const struct model_input *input) {
    struct pass *pass = &model->pass;
    if (layer == 0 && model->eagle.config) {
        eagle_attend(&model->eagle, pass, &model->embedding, features_of(model, input));
        return;
    }
    if (layer == 0 && !embedding_is_cut(&model->embedding)) embed(model);
    model->architecture->attend(block_at(model, layer), pass);
    tap_stream(model, layer);
}

static void finish(struct model *model, int layer) {
    if (layer == 0 && model->eagle.config)
        eagle_finish(&model->eagle, &model->pass);
    else
        model->architecture->finish(block_at(model, layer), &model->pass);
}

/* Returns the rows that are ready for the head. */
static const struct device_buffer *end_blocks(struct model *model) {
    struct pass *pass = &model->pass;
    if (model->eagle.config && !model->eagle.config->third) {
        /* It has no final norm, and a device adds only while it normalizes, so any weights will do. */
        pass_add_norm(pass, &model->eagle.feed_forward.norm, 1);
        return pass->residual;
    }
    pass_add_norm(pass, &model->final_norm, pass->config->logit_scale); /* the head is linear */
    return pass->normed;
}

/* Every row has come this far, for the draft's sake. Returns the outputs among them. */
static const struct device_buffer *tap_end(struct model *model, const struct model_input *input) {
    struct pass *pass = &model->pass;
    const bool all = input->output_count == pass->rows;
    if (model->taps.after_norm)
        pass_norm(pass, pass->residual, &model->final_norm, model->tapped);
    else
        tap_stream(model, pass->config->layer_count);
    pass_count_rows(pass, input->output_count, input->group_outputs);
    if (all) return pass->normed;
    pass->device->ops->gather_rows(pass->device, pass->normed, input->output_rows, input->output_count,
                                   pass->spare_residual);
    return pass->spare_residual;
}

static bool has_outputs(const struct model *model, const struct model_input *input) {
    for (int group = 0; input->group_outputs && group < model->pass.ranks.attention_groups; group++)
        if (input->group_outputs[group]) return true;
    return input->output_count > 0;
}

static void run_blocks(struct model *model, const struct model_input *input) {
    struct pass *pass = &model->pass;
    const int layers = pass->config->layer_count;
    const bool taps_end = model->taps.count && model->taps.layers[model->taps.count - 1] == layers;
    pass->has_delta = false; /* this runs again after a recording that failed */
    for (int i = pass->layers.first; i < pass->layers.first + pass->layers.count; i++) {
        /* Once the last KV is written, a row matters only for its own logits. */
        const bool narrows = i == layers - 1 && !taps_end;
        pass->only_caches = narrows && !has_outputs(model, input);
        attend(model, i, input);
        if (pass->only_caches) return;
        if (narrows) pass_keep_rows(pass, input->output_rows, input->output_count, input->group_outputs);
        finish(model, i);
        given_rows_add(&model->given, pass, i, &model->final_norm);
    }
    if (!is_last_stage(model)) {
        /* The last block's output is added, so that one buffer travels and not two. A device adds only while
         * it normalizes, so any weights will do. */
        pass_add_norm(pass, &model->final_norm, 1);
        return;
    }
    const struct device_buffer *outputs = end_blocks(model);
    head_take(&model->head, pass, taps_end ? tap_end(model, input) : outputs);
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

static bool prefills(const struct model *model, const struct model_input *input) {
    for (int group = 0; input->group_rows && group < model->pass.ranks.attention_groups; group++)
        if (input->group_outputs[group] < input->group_rows[group]) return true;
    return input->output_count < input->batch.row_count;
}

/* Does all that a recording cannot hold. */
static void begin_pass(struct model *model, const struct model_input *input) {
    struct pass *pass = &model->pass;
    const struct batch *batch = embedding_prepare(&model->embedding, pass, known_batch(model, &input->batch));
    pass_count_rows(pass, batch->row_count, input->group_rows);
    pass_begin(pass, batch, input->positions, input->grid_positions);
    pass->dispatcher.prefills = prefills(model, input);
    model->given.features = input->features;
    model->head.outputs = pass->normed;
    if (model->eagle.config) return;

    /* A recording finds the stream where it was when it was made. */
    if (pass->residual != model->first_residual) pass->spare_residual = pass->residual;
    pass->residual = model->first_residual;
    if (!is_first_stage(model))
        stage_receive(model);
    else if (embedding_is_cut(&model->embedding))
        embed(model);
}

void model_forward(struct model *model, const struct model_input *input) {
    if (model->absent) return;
    struct device *device = model->pass.device;
    const struct batch *batch = &input->batch;
    links_agree(model);
    begin_pass(model, input);
    const bool repeats = model->can.repeats && !input->features &&
                         batch->row_count == batch->sequence_count && input->output_count == batch->row_count;
    if (!repeats || !device->ops->begin_repeat(device, model->pass.batch)) {
        run_blocks(model, input);
        if (repeats && !device->ops->end_repeat(device)) run_blocks(model, input);
    }
    if (!is_last_stage(model)) stage_send(model);
}

/* What failed on the host, in the middle of a step, comes before what the device made of it. */
static bool check_step(struct model *model, bool read, ud_error *error) {
    const bool given = given_rows_check(&model->given, error);
    return links_check(model, error) && given && read;
}

bool model_read_logits(struct model *model, int first, int count, float *logits, ud_error *error) {
    if (model->absent) return true;
    struct device *device = model->pass.device;
    const bool last = is_last_stage(model), gets = last && model->head.mesh.rank == 0;
    const struct device_buffer *all = last ? head_run(&model->head, first, count, false) : model->pass.normed;
    return check_step(model, device->ops->read_rows(device, all, gets ? count : 0, logits, error), error);
}

struct device_picks *model_pick(struct model *model, int count, const struct draw_rule *rules) {
    struct device *device = model->pass.device;
    if (!(rules ? model->can.draws : model->can.picks)) return NULL;
    struct device_picks *picks = model->picks[model->turn ^= 1];
    for (int first = 0; first < count; first += PICK_SLICE_ROWS) {
        const int rows = MIN(PICK_SLICE_ROWS, count - first);
        const struct device_buffer *logits = head_run(&model->head, first, rows, true);
        if (rules)
            device->ops->draw_tokens(device, rows, logits, rules + first, picks, first);
        else
            device->ops->pick_tokens(device, rows, logits, picks, first);
    }
    device->ops->send_picks(device, picks, count);
    return picks;
}

bool model_read_picks(struct model *model, struct device_picks *picks, int32_t *tokens, ud_error *error) {
    struct device *device = model->pass.device;
    return check_step(model, device->ops->read_picks(device, picks, tokens, error), error);
}

void model_copy_kv(struct model *model, int from_slot, int to_slot, int count) {
    if (!model->absent)
        model->pass.device->ops->copy_kv(model->pass.device, model->pass.cache, from_slot, to_slot, count);
}
