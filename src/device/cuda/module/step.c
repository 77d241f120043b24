/* A step's way in and out: its batch, sent in one copy, and the tokens that are drawn from its logits. */
#include "device/cuda/module/operations.h"

struct device_picks {
    int32_t *tokens, *host_tokens;
    cudaEvent_t arrived;

    /* Of the last sending. */
    int count;
    ud_error failure;
};

/* Those that its rows read through the table. */
static int page_count(const struct gpu *gpu, const struct batch *batch,
                      const struct batch_sequence *sequence) {
    if (!gpu->page_size || !sequence->pages || !batch->indices || sequence->row_count == 0) return 0;
    const int length = sequence->paths ? sequence->tree_start
                                       : batch->indices[sequence->first_row + sequence->row_count - 1] + 1;
    return DIV_UP(length, gpu->page_size);
}

static int path_length(const struct batch *batch, const struct batch_sequence *sequence, int row) {
    return sequence->paths ? batch->indices[sequence->first_row + row] - sequence->tree_start + 1 : 0;
}

static void append_per_row(struct buffer *out, const int32_t *values, int rows) {
    if (values) buffer_append(out, values, rows * sizeof *values);
    for (int row = 0; !values && row < rows; row++) buffer_append(out, &(int32_t){0}, sizeof(int32_t));
}

/* In the order of struct step_view. The lists hold the paths, and then the pages. */
static void write_inputs(const struct gpu *gpu, const struct batch *batch, struct buffer *out) {
    const struct batch_sequence *const first = batch->sequences, *const end = first + batch->sequence_count;
    const int32_t *picks = batch->earlier_picks ? batch->earlier_picks->tokens : NULL;
    int32_t listed = 0;
    buffer_append(out, &picks, sizeof picks);
    for (const struct batch_sequence *at = first; at < end; at++)
        for (int row = 0; at->paths && row < at->row_count; row++) listed += path_length(batch, at, row);
    for (const struct batch_sequence *at = first; at < end; listed += page_count(gpu, batch, at++)) {
        const struct step_sequence sequence = {at->first_row, at->row_count, listed, at->first_row,
                                               at->paths ? at->tree_start : NO_TREE};
        buffer_append(out, &sequence, sizeof sequence);
    }
    append_per_row(out, batch->tokens, batch->row_count);
    append_per_row(out, batch->indices, batch->row_count);
    append_per_row(out, batch->slots, batch->row_count);

    listed = 0;
    for (const struct batch_sequence *at = first; at < end; at++)
        for (int row = 0; row < at->row_count; listed += path_length(batch, at, row++))
            buffer_append(out, &listed, sizeof listed);
    for (const struct batch_sequence *at = first; at < end; at++)
        for (int row = 0; at->paths && row < at->row_count; row++)
            buffer_append(out, at->paths[row], path_length(batch, at, row) * sizeof(int32_t));
    for (const struct batch_sequence *at = first; at < end; at++)
        if (at->pages) buffer_append(out, at->pages, page_count(gpu, batch, at) * sizeof(int32_t));
}

static void begin_step(struct device *device, const struct batch *batch) {
    struct gpu *gpu = gpu_of(device);
    struct buffer *written = &gpu->packing;
    struct step_view *step = &gpu->step;
    *step = (struct step_view){0};
    if (batch->row_count == 0 || gpu_failed(gpu)) return;
    written->length = 0;
    write_inputs(gpu, batch, written);
    if (written->failed) {
        buffer_free(written);
        error_set_memory(&gpu->notes.failure, "a step's inputs");
        return;
    }
    if (!(step->picks = gpu_room_in(gpu, &gpu->inputs, written->length))) return;
    gpu_upload(gpu, gpu->inputs.memory, written->data, written->length);
    step->rows = batch->row_count;
    step->sequence_count = batch->sequence_count;
    step->sequences = (const struct step_sequence *)(step->picks + 1);
    step->tokens = (const int32_t *)(step->sequences + batch->sequence_count);
    step->indices = step->tokens + step->rows;
    step->slots = step->indices + step->rows;
    step->path_starts = step->slots + step->rows;
    step->lists = step->path_starts + step->rows;
}

static struct device_picks *new_picks(struct device *device, int count, ud_error *error) {
    struct gpu *gpu = gpu_of(device);
    struct device_picks *picks = gpu_allocate_handle(gpu, sizeof *picks);
    if (picks) {
        picks->tokens = gpu_allocate(gpu, count * sizeof(int32_t));
        picks->host_tokens = gpu_allocate_pinned(gpu, count * sizeof(int32_t));
        picks->arrived = gpu_new_event(gpu);
    }
    return gpu_made(gpu, picks, error);
}

static void draw_tokens(struct device *device, int rows, const struct device_buffer *logits,
                        const struct draw_rule *rules, struct device_picks *picks, int first) {
    LAUNCH(gpu_of(device), draw, rows, logits->rows, rules, picks->tokens + first);
}

static void pick_tokens(struct device *device, int rows, const struct device_buffer *logits,
                        struct device_picks *picks, int first) {
    draw_tokens(device, rows, logits, NULL, picks, first);
}

static void send_picks(struct device *device, struct device_picks *picks, int count) {
    struct gpu *gpu = gpu_of(device);
    cudaStream_t stream = gpu->launcher.stream;
    if (!CALL(gpu, cudaMemcpyAsync, picks->host_tokens, picks->tokens, count * sizeof(int32_t),
              cudaMemcpyDeviceToHost, stream) ||
        !CALL(gpu, cudaEventRecord, picks->arrived, stream))
        gpu_await(gpu);
    picks->count = count;
    picks->failure.status = UD_OK;
    gpu_take_failure(gpu, &picks->failure);
}

static bool read_picks(struct device *device, struct device_picks *picks, int32_t *tokens, ud_error *error) {
    struct gpu *gpu = gpu_of(device);
    if (picks->failure.status == UD_OK) gpu_check(gpu, "a kernel", cudaEventSynchronize(picks->arrived));
    if (gpu->notes.broken || picks->failure.status != UD_OK) {
        *error = gpu->notes.broken ? gpu->notes.failure : picks->failure;
        return false;
    }
    memcpy(tokens, picks->host_tokens, picks->count * sizeof *tokens);
    return true;
}

void gpu_add_steps(struct device_ops *ops) {
    ops->begin_step = begin_step;
    ops->new_picks = new_picks;
    ops->pick_tokens = pick_tokens;
    ops->draw_tokens = draw_tokens;
    ops->send_picks = send_picks;
    ops->read_picks = read_picks;
}
