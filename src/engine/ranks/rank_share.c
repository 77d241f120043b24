#include "engine/ranks/rank_share.h"

#include "sample/sampler.h"

struct rank_share {
    struct rank_share_options options;
    struct command_reader reader;
    struct command command;
    struct comm_request *relay;
    int next_stage; /* the member that commands go on to, or -1 */
    bool leads;
    ud_error failure;

    struct device_picks *unread[2]; /* oldest first */
    int unread_count;

    /* For drawing on the host. */
    struct sampler *samplers; /* one for each thread */
    float *logits;            /* a slice */
    int first_output;         /* of the slice */
    int32_t *tokens;
};

static bool reserve_drawing(struct rank_share *share, struct arena *arena, ud_error *error) {
    const int threads = thread_pool_size(share->options.pool);
    const int vocab_size = share->options.layout->logit_counts[TARGET];
    bool reserved =
        (share->logits = arena_alloc(arena, LOGIT_SLICE_ROWS, vocab_size * sizeof(float), "logits", error)) &&
        (share->samplers = arena_alloc(arena, threads, sizeof *share->samplers, "the sampler", error));
    for (int i = 0; reserved && i < threads; i++)
        reserved = sampler_reserve(&share->samplers[i], vocab_size, arena, error);
    return reserved;
}

struct rank_share *rank_share_new(const struct rank_share_options *options, struct arena *arena,
                                  ud_error *error) {
    const struct rank_layout *layout = options->layout;
    const struct rank_position *along = comm_place(options->world)->along;
    const int rank = along[AXIS_IN_REPLICA].index;
    const bool last = along[AXIS_STAGE].index == layout->stages - 1;
    struct rank_share *share = arena_alloc(arena, 1, sizeof *share, "a step", error);
    if (!share) return NULL;
    *share = (struct rank_share){
        .options = *options,
        .next_stage = last ? -1 : channel_member(along[AXIS_REPLICA].index, rank + layout->stage_ranks),
        .leads = last && rank % (layout->stage_ranks / layout->heads) == 0,
    };
    const bool made = command_reader_init(&share->reader, &layout->format, layout->bounds.sequences,
                                          layout->bounds.rows, arena, error) &&
                      (share->relay = comm_request_new(options->channel, error)) &&
                      (!share->leads || reserve_drawing(share, arena, error));
    return made ? share : NULL;
}

bool rank_share_leads(const struct rank_share *share) {
    return share->leads;
}

static bool world_is_sound(const struct rank_share *share) {
    return comm_is_sound(share->options.world, &(ud_error){0});
}

static void note_failure(struct rank_share *share, const ud_error *error) {
    if (error->status == UD_ERR_DEVICE) comm_fail(share->options.world, error);
    if (share->failure.status != UD_OK) return;
    share->failure = *error;
    error_prefix(&share->failure, "rank %d", comm_place(share->options.world)->along[AXIS_WORLD].index);
}

void rank_share_take_status(struct rank_share *share, ud_error *status) {
    *status = share->failure;
    share->failure.status = UD_OK;
}

static void run_pass(struct rank_share *share) {
    struct command *command = &share->command;
    struct model *model = share->options.models[command->head.model];
    command->input.batch.earlier_picks = share->unread_count ? share->unread[0] : NULL;
    model_forward(model, &command->input);
    struct device_picks *picks =
        command->head.picks ? model_pick(model, command->head.outputs, command->rules) : NULL;
    if (picks) share->unread[share->unread_count++] = picks;
}

/* The next stage may be busy, so the command is not awaited until this one has done or queued its work. It is
 * then, since a long one moves only while this rank waits for it, and not while it waits for its device. */
const struct command_head *rank_share_run(struct rank_share *share, const struct buffer *message) {
    const struct command *command = &share->command;
    share->command = command_read(&share->reader, message);
    if (share->next_stage >= 0)
        comm_start_send_message(share->relay, share->next_stage, message->data, message->length);
    for (const struct command_copy *copy = command->copies; copy < command->copies + command->head.copy_count;
         copy++)
        model_copy_kv(share->options.models[copy->model], copy->from_slot, copy->to_slot, copy->count);
    if (command->head.runs_pass && world_is_sound(share)) run_pass(share);
    ud_error error;
    if (!comm_finish(share->relay, COMM_PROMPT, &error)) note_failure(share, &error);
    return &command->head;
}

void rank_share_read_logits(struct rank_share *share, int first, int count, float *logits) {
    const int model = share->command.head.model;
    const size_t width = share->options.layout->logit_counts[model];
    for (int done = 0; (done == 0 || done < count) && world_is_sound(share); done += LOGIT_SLICE_ROWS) {
        ud_error error;
        if (!model_read_logits(share->options.models[model], first + done,
                               MIN(LOGIT_SLICE_ROWS, count - done),
                               share->leads ? logits + done * width : NULL, &error))
            note_failure(share, &error);
    }
}

static void draw_token(void *context, int row, int thread) {
    static const struct draw_rule best = {.temperature = 0};
    const struct rank_share *share = context;
    const struct sampler *sampler = &share->samplers[thread];
    const int output = share->first_output + row;
    share->tokens[output] =
        sampler_apply_rule(sampler, share->command.rules ? &share->command.rules[output] : &best,
                           share->logits + (size_t)row * sampler->vocab_size);
}

static void draw_tokens(struct rank_share *share, int32_t *tokens) {
    const int outputs = share->command.head.outputs;
    share->tokens = tokens;
    for (int first = 0; first == 0 || first < outputs; first += LOGIT_SLICE_ROWS) {
        const int count = MIN(LOGIT_SLICE_ROWS, outputs - first);
        rank_share_read_logits(share, first, count, share->logits);
        share->first_output = first;
        if (share->leads) thread_pool_run(share->options.pool, count, draw_token, share);
    }
}

void rank_share_read_tokens(struct rank_share *share, int32_t *tokens) {
    if (share->unread_count == 0) {
        draw_tokens(share, tokens);
        return;
    }
    ud_error error;
    if (world_is_sound(share) &&
        !model_read_picks(share->options.models[TARGET], share->unread[0], tokens, &error))
        note_failure(share, &error);
    share->unread[0] = share->unread[1];
    share->unread_count--;
}
