#include "engine/ranks/follower.h"

/* An early stage does not wait for rank 0 to take its status, which that does when the last stage is done. */
struct status_slot {
    struct comm_request *request;
    ud_error status;
};

struct follower {
    struct rank_share_options options;
    struct rank_share *share;
    struct encoders encoders;
    int source;   /* the member that commands come from */
    void *window; /* what is being reported */
    struct status_slot *slots;
    int slot_count, turn;
};

struct follower *follower_new(const struct rank_share_options *options, const struct encoders *encoders,
                              struct arena *arena, ud_error *error) {
    const struct rank_layout *layout = options->layout;
    const struct rank_position *along = comm_place(options->world)->along;
    const int before = along[AXIS_IN_REPLICA].index - layout->stage_ranks;
    struct follower *follower = arena_alloc(arena, 1, sizeof *follower, "a step", error);
    if (!follower) return NULL;
    *follower = (struct follower){
        .options = *options,
        .encoders = *encoders,
        .source = before < 0 ? 0 : channel_member(along[AXIS_REPLICA].index, before),
        .slot_count = layout->stages + 1,
    };
    bool made = (follower->share = rank_share_new(options, arena, error)) &&
                (follower->window = arena_alloc(arena, 1, window_bytes(layout), "logits", error)) &&
                (follower->slots =
                     arena_alloc(arena, follower->slot_count, sizeof *follower->slots, "a step", error));
    for (int i = 0; made && i < follower->slot_count; i++)
        made = (follower->slots[i].request = comm_request_new(options->channel, error)) != NULL;
    return made ? follower : NULL;
}

static bool send_window(const struct follower *follower, size_t bytes, ud_error *error) {
    return !rank_share_leads(follower->share) || bytes == 0 ||
           comm_send(follower->options.channel, 0, follower->window, bytes, error);
}

/* Success takes only the status's first field. */
static bool send_status(struct follower *follower, ud_error *error) {
    struct status_slot *slot = &follower->slots[follower->turn];
    follower->turn = (follower->turn + 1) % follower->slot_count;
    if (!comm_finish(slot->request, COMM_PROMPT, error)) return false;
    rank_share_take_status(follower->share, &slot->status);
    comm_start_send(slot->request, 0, &slot->status,
                    slot->status.status == UD_OK ? sizeof slot->status.status : sizeof slot->status);
    return true;
}

static bool report_tokens(struct follower *follower, int outputs, ud_error *error) {
    rank_share_read_tokens(follower->share, follower->window);
    return send_window(follower, outputs * sizeof(int32_t), error) && send_status(follower, error);
}

static bool report_logits(struct follower *follower, const struct command_head *head, ud_error *error) {
    const struct rank_layout *layout = follower->options.layout;
    for (int first = 0; first == 0 || first < head->outputs; first += layout->window_rows) {
        const int count = MIN(layout->window_rows, head->outputs - first);
        rank_share_read_logits(follower->share, first, count, follower->window);
        if (!send_window(follower, count * sizeof(float) * layout->logit_counts[head->model], error))
            return false;
    }
    return send_status(follower, error);
}

static bool report(struct follower *follower, const struct command_head *head, ud_error *error) {
    if (head->reports_earlier && !report_tokens(follower, head->earlier_outputs, error)) return false;
    if (head->report == YIELD_TOKENS) return report_tokens(follower, head->outputs, error);
    return head->report == YIELD_NOTHING || report_logits(follower, head, error);
}

bool follower_run(struct follower *follower, ud_error *error) {
    struct buffer message = {0};
    struct remote_view view = {0};
    bool sound = true;
    for (bool stops = false; sound && !stops;) {
        sound = comm_receive_message(follower->options.channel, follower->source, &message, COMM_IDLE, error);
        if (!sound) break;
        if (command_head_of(&message)->encodes) {
            sound = encoders_follow(&follower->encoders, &view, error);
            continue;
        }
        const struct command_head *head = rank_share_run(follower->share, &message);
        stops = head->stops;
        sound = report(follower, head, error);
    }
    for (int i = 0; sound && i < follower->slot_count; i++)
        sound = comm_finish(follower->slots[i].request, COMM_PROMPT, error);
    buffer_free(&message);
    remote_view_free(&view);
    return sound;
}
