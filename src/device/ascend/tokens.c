/* Tokens on their way in and out: a step's inputs, and greedy picks that go straight into the next step. */
#include <math.h>

#include "device/ascend/attention.h"

struct device_picks {
    struct view tokens, sums; /* a row's sum shows whether all its logits are finite */
    int32_t *host_tokens;
    float *host_sums;

    /* Of the last sending. */
    int count, turn;
    aclrtEvent arrived;
    ud_error failure;
};

/* Lays the earlier picks and the host's tokens end to end, and selects each row's from them. */
static void merge_picks(struct npu *npu, const struct batch *batch, struct view tokens) {
    const struct device_picks *picks = batch->earlier_picks;
    const int rows = batch->row_count, first_given = ROUND_UP(picks->count, CACHE_LINE);
    const struct view both = npu_temporary(npu, ACL_INT32, SHAPE(first_given + rows, 1));
    const struct view choices = npu_temporary(npu, ACL_INT32, tokens.shape);
    npu_copy(npu, view_narrow(both, 0, 0, picks->count), view_narrow(picks->tokens, 0, 0, picks->count));
    npu_upload(npu, view_narrow(both, 0, first_given, rows), batch->tokens);
    int32_t *staged = npu_stage(npu, choices);
    for (int row = 0; staged && row < rows; row++)
        staged[row] = batch->tokens[row] < 0 ? -1 - batch->tokens[row] : first_given + row;
    npu_send(npu, choices, staged);
    npu_select_rows(npu, both, choices, tokens);
}

void npu_begin_step(struct device *device, const struct batch *batch) {
    struct npu *npu = npu_begin_operation(device);
    const struct view tokens = view_narrow(npu->tokens, 0, 0, batch->row_count);
    bool picked = false;
    for (int row = 0; batch->earlier_picks && row < batch->row_count; row++) picked |= batch->tokens[row] < 0;
    if (picked)
        merge_picks(npu, batch, tokens);
    else if (batch->tokens)
        npu_upload(npu, tokens, batch->tokens);
    if (batch->slots) npu_upload(npu, view_narrow(npu->slots, 0, 0, batch->row_count), batch->slots);
    npu->rotation.angles = NULL;
    attention_forget_plans(npu);
}

struct device_picks *npu_new_picks(struct device *device, int count, ud_error *error) {
    struct npu *npu = npu_of(device);
    struct device_picks *picks = npu_allocate_host(npu, 1, sizeof *picks);
    if (!picks) return npu_made(npu, NULL, error);
    picks->tokens = npu_allocate(npu, ACL_INT32, SHAPE(count, 1));
    picks->sums = npu_allocate(npu, ACL_FLOAT, SHAPE(count, 1));
    picks->host_tokens = npu_allocate_pinned(npu, view_bytes(picks->tokens));
    picks->host_sums = npu_allocate_pinned(npu, view_bytes(picks->sums));
    picks->arrived = npu_new_event(npu, ACL_EVENT_CAPTURE_STREAM_PROGRESS);
    npu_zero(npu, picks->tokens); /* the step after a failed one still embeds these */
    return npu_made(npu, picks, error);
}

void npu_pick_tokens(struct device *device, int rows, const struct device_buffer *logits,
                     struct device_picks *picks, int first) {
    struct npu *npu = npu_begin_operation(device);
    if (rows == 0) return;
    LAUNCH(npu, ArgMax, T(buffer_rows(logits, rows)), 1, true, T(view_narrow(picks->tokens, 0, first, rows)));
    LAUNCH(npu, ReduceSum, T(buffer_rows(logits, rows)), INTS(1), true, ACL_FLOAT,
           T(view_narrow(picks->sums, 0, first, rows)));
}

void npu_send_picks(struct device *device, struct device_picks *picks, int count) {
    struct npu *npu = npu_of(device);
    npu_receive(npu, picks->host_tokens, view_narrow(picks->tokens, 0, 0, count));
    npu_receive(npu, picks->host_sums, view_narrow(picks->sums, 0, 0, count));
    if (!CALL(npu, aclrtRecordEvent, picks->arrived, npu->stream)) npu_await_all(npu);
    picks->count = count;
    picks->turn = npu_end_turn(npu);
    picks->failure.status = UD_OK;
    npu_take_failure(npu, &picks->failure);
}

bool npu_read_picks(struct device *device, struct device_picks *picks, int32_t *tokens, ud_error *error) {
    struct npu *npu = npu_of(device);
    if (picks->failure.status == UD_OK) npu_await_event(npu, picks->arrived);
    npu->staging[picks->turn].in_flight = false;
    if (npu->notes.broken || picks->failure.status != UD_OK) {
        *error = npu->notes.broken ? npu->notes.failure : picks->failure;
        return false;
    }
    for (int i = 0; i < picks->count; i++)
        tokens[i] = isfinite(picks->host_sums[i]) ? picks->host_tokens[i] : -1;
    return true;
}
