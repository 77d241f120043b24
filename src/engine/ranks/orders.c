#include "engine/ranks/orders.h"

/* An attention group. */
struct recipient {
    struct buffer message, copies;
    struct batch_cut cuts[MODELS]; /* of each model's last pass */
};

struct orders {
    struct comm_world *world;
    const struct rank_layout *layout;
    int replica;
    struct recipient *recipients;
    int32_t *group_rows, *group_outputs;
    struct comm_request **sends; /* one for each rank of a stage */
};

struct orders *orders_new(struct comm_world *world, struct comm_group *channel, int replica,
                          const struct rank_layout *layout, struct arena *arena, ud_error *error) {
    const int parts = layout->format.parts;
    struct orders *orders = arena_alloc(arena, 1, sizeof *orders, "a step", error);
    if (!orders) return NULL;
    *orders = (struct orders){.world = world, .layout = layout, .replica = replica};
    bool made =
        (orders->recipients = arena_alloc(arena, parts, sizeof *orders->recipients, "a step", error)) &&
        (orders->group_rows = arena_alloc(arena, parts, sizeof(int32_t), "a step", error)) &&
        (orders->group_outputs = arena_alloc(arena, parts, sizeof(int32_t), "a step", error)) &&
        (orders->sends =
             arena_alloc(arena, layout->stage_ranks, sizeof(struct comm_request *), "a step", error));
    for (int i = 0; made && i < layout->stage_ranks; i++)
        made = (orders->sends[i] = comm_request_new(channel, error)) != NULL;
    return made ? orders : NULL;
}

void orders_free(struct orders *orders) {
    for (int part = 0; orders && part < orders->layout->format.parts; part++) {
        buffer_free(&orders->recipients[part].message);
        buffer_free(&orders->recipients[part].copies);
    }
}

void orders_add_copy(struct orders *orders, struct command_copy copy) {
    const struct step_bounds *bounds = &orders->layout->bounds;
    const int slots = bounds->pages * bounds->page_size, part = copy.to_slot / slots;
    copy.from_slot -= part * slots;
    copy.to_slot -= part * slots;
    buffer_append(&orders->recipients[part].copies, &copy, sizeof copy);
}

/* What follows the `earlier` cut, up to the first sequence whose pages are a later group's. */
static struct batch_cut next_cut(const struct model_input *input, struct batch_cut earlier, int first_page,
                                 int pages) {
    const struct batch *batch = &input->batch;
    struct batch_cut cut = {.first_sequence = earlier.first_sequence + earlier.sequences,
                            .first_row = earlier.first_row + earlier.rows,
                            .first_output = earlier.first_output + earlier.outputs,
                            .first_page = first_page};
    for (int i = cut.first_sequence;
         i < batch->sequence_count && batch->sequences[i].pages[0] < first_page + pages; i++) {
        cut.sequences++;
        cut.rows += batch->sequences[i].row_count;
    }
    for (int i = cut.first_output;
         i < input->output_count && input->output_rows[i] < cut.first_row + cut.rows; i++)
        cut.outputs++;
    return cut;
}

static void cut_batch(struct orders *orders, struct command *command) {
    const int pages = orders->layout->bounds.pages;
    struct batch_cut cut = {0};
    for (int part = 0; part < orders->layout->format.parts; part++) {
        struct batch_cut *last = orders->recipients[part].cuts;
        cut = next_cut(&command->input, cut, part * pages, pages);
        cut.first_feature_row =
            command->input.own_features ? last[DRAFT].first_output : last[TARGET].first_row;
        last[command->head.model] = cut;
        orders->group_rows[part] = cut.rows;
        orders->group_outputs[part] = cut.outputs;
    }
    command->input.group_rows = orders->group_rows;
    command->input.group_outputs = orders->group_outputs;
}

static bool write_message(struct orders *orders, int part, struct command command, const int *head_edges) {
    struct recipient *recipient = &orders->recipients[part];
    const int head = orders->layout->heads > 1 ? part : 0;
    command.head.outputs = head_edges[head + 1] - head_edges[head];
    if (command.rules) command.rules += head_edges[head];
    command.copies = (const struct command_copy *)recipient->copies.data;
    command.head.copy_count = (int)(recipient->copies.length / sizeof *command.copies);
    command_write(&recipient->message, &command, &recipient->cuts[command.head.model],
                  &orders->layout->format);
    buffer_truncate(&recipient->copies, 0);
    return !recipient->message.failed && !recipient->copies.failed;
}

/* Sends are awaited at once, since rank 0 may next wait for its device, which moves no message. */
static bool send_messages(struct orders *orders) {
    const struct rank_layout *layout = orders->layout;
    const int first = orders->replica == 0, part_ranks = layout->stage_ranks / layout->format.parts;
    ud_error error;
    for (int rank = first; rank < layout->stage_ranks; rank++) {
        const struct buffer *message = &orders->recipients[rank / part_ranks].message;
        comm_start_send_message(orders->sends[rank], channel_member(orders->replica, rank), message->data,
                                message->length);
    }
    bool sent = true;
    for (int rank = first; rank < layout->stage_ranks; rank++)
        sent &= comm_finish(orders->sends[rank], COMM_PROMPT, &error);
    return sent;
}

const struct buffer *orders_send(struct orders *orders, struct command command, int *head_edges) {
    const struct rank_layout *layout = orders->layout;
    if (command.head.runs_pass) cut_batch(orders, &command);
    for (int head = 0; head < layout->heads; head++)
        head_edges[head] =
            command.head.runs_pass ? orders->recipients[head].cuts[command.head.model].first_output : 0;
    head_edges[layout->heads] = command.input.output_count;

    ud_error error;
    for (int part = 0; part < layout->format.parts; part++) {
        if (write_message(orders, part, command, head_edges)) continue;
        error_set_memory(&error, "a command to the other ranks");
        comm_fail(orders->world, &error);
    }
    return comm_is_sound(orders->world, &error) && send_messages(orders) ? &orders->recipients->message
                                                                         : NULL;
}
