#include "engine/ranks/crew.h"

#include <string.h>

#include "engine/ranks/orders.h"

/* What the ranks owe for a pass. */
struct report {
    enum yield yield;
    int model;
    bool asked;      /* false while its tokens are left on the devices */
    int *head_edges; /* as orders_send gives them */
    ud_error status;
};

/* Holds the latest of what one head has sent of the oldest report. */
struct window {
    struct comm_request *request;
    char *bytes;
    int first, end; /* outputs of the whole pass */
};

struct crew_executor {
    struct executor executor;
    struct crew *crew;
    int model;
};

struct crew {
    struct rank_share_options options;
    int replica;
    struct crew_executor executors[MODELS];
    struct orders *orders;
    struct rank_share *share; /* rank 0's, or NULL */
    bool first_head_is_here;
    struct window *windows; /* one for each head */

    struct report *reports; /* report number n is reports[n % capacity] */
    unsigned capacity;
    uint64_t made, read;
    int *unused_edges;
};

static struct report *report_at(const struct crew *crew, uint64_t number) {
    return &crew->reports[number % crew->capacity];
}

static int outputs_of(const struct crew *crew, const struct report *report) {
    return report->head_edges[crew->options.layout->heads];
}

static size_t output_bytes(const struct crew *crew, const struct report *report) {
    return report->yield == YIELD_TOKENS ? sizeof(int32_t)
                                         : crew->options.layout->logit_counts[report->model] * sizeof(float);
}

/* ---- Receiving ---- */

static void expect_window(struct crew *crew, const struct report *report, int head, int first) {
    const struct rank_layout *layout = crew->options.layout;
    struct window *window = &crew->windows[head];
    const int left = report->head_edges[head + 1] - first;
    window->first = first;
    window->end = first + (report->yield == YIELD_TOKENS ? left : MIN(left, layout->window_rows));
    if (left > 0)
        comm_start_receive(window->request, channel_member(crew->replica, head_leader(layout, head)),
                           window->bytes, (window->end - first) * output_bytes(crew, report));
}

/* A full pipeline moves only if its last stage can give up a result while rank 0 waits to hand on a pass. So
 * the oldest report's first windows are always on their way. */
static void expect_oldest(struct crew *crew) {
    const struct report *report = report_at(crew, crew->read);
    for (int head = crew->first_head_is_here; crew->read < crew->made && head < crew->options.layout->heads;
         head++)
        expect_window(crew, report, head, report->head_edges[head]);
}

/* Copies out what other ranks send of the outputs from `first` up to `end`. */
static void receive_outputs(struct crew *crew, const struct report *report, int first, int end, void *into) {
    const size_t bytes = output_bytes(crew, report);
    ud_error error;
    for (int head = crew->first_head_is_here; head < crew->options.layout->heads; head++) {
        struct window *window = &crew->windows[head];
        const int last = MIN(end, report->head_edges[head + 1]);
        for (int next = MAX(first, report->head_edges[head]); next < last; next = MIN(last, window->end)) {
            if (next == window->end) expect_window(crew, report, head, next);
            if (!comm_finish(window->request, COMM_PROMPT, &error)) return;
            memcpy((char *)into + (next - first) * bytes, window->bytes + (next - window->first) * bytes,
                   (MIN(last, window->end) - next) * bytes);
        }
    }
}

/* Ends the oldest report with every rank's status. The lowest rank's failure is the one that is told. */
static bool conclude(struct crew *crew, ud_error *error) {
    struct report *report = report_at(crew, crew->read);
    if (crew->first_head_is_here) rank_share_take_status(crew->share, &report->status);
    bool sound = comm_is_sound(crew->options.world, error);
    for (int member = 1; sound && member < comm_size(crew->options.channel); member++) {
        ud_error status;
        sound = comm_receive(crew->options.channel, member, &status, sizeof status, error);
        if (sound && status.status != UD_OK && report->status.status == UD_OK) report->status = status;
    }
    crew->read++;
    if (!sound) return false;
    expect_oldest(crew);
    if (report->status.status != UD_OK) *error = report->status;
    return report->status.status == UD_OK;
}

/* A failure is told with the last slice, so that all that the ranks send has been taken. */
static bool read_logits(struct executor *executor, int first, int count, float *logits, ud_error *error) {
    struct crew *crew = ((struct crew_executor *)executor)->crew;
    const struct report *report = report_at(crew, crew->read);
    const int own = report->head_edges[1];
    if (crew->first_head_is_here && (first == 0 || first < own))
        rank_share_read_logits(crew->share, first, MIN(count, own - first), logits);
    receive_outputs(crew, report, first, first + count, logits);
    const bool goes_on =
        first + count < outputs_of(crew, report) && comm_is_sound(crew->options.world, error);
    return goes_on || conclude(crew, error);
}

/* ---- Commanding ---- */

/* Tokens that were left on the devices are asked for with whatever command comes next. */
static void send_command(struct crew *crew, struct command command, int *head_edges) {
    struct report *earlier = report_at(crew, crew->read);
    if (crew->read < crew->made && !earlier->asked) {
        earlier->asked = command.head.reports_earlier = true;
        command.head.earlier_outputs = outputs_of(crew, earlier);
    }
    const struct buffer *message = orders_send(crew->orders, command, head_edges);
    if (message && crew->share) rank_share_run(crew->share, message);
}

static struct report *send_for_report(struct crew *crew, const struct command *command, enum yield yield) {
    struct report *report = report_at(crew, crew->made);
    report->yield = yield;
    report->model = command->head.model;
    report->asked = command->head.report != YIELD_NOTHING;
    report->status.status = UD_OK;
    send_command(crew, *command, report->head_edges);
    if (crew->share && !crew->first_head_is_here) {
        rank_share_read_logits(crew->share, 0, 0, NULL);
        rank_share_take_status(crew->share, &report->status);
    }
    if (crew->made++ == crew->read) expect_oldest(crew);
    return report;
}

static bool fits_windows(const struct crew *crew, const struct report *report) {
    for (int head = 0; report->yield == YIELD_LOGITS && head < crew->options.layout->heads; head++)
        if (report->head_edges[head + 1] - report->head_edges[head] > crew->options.layout->window_rows)
            return false;
    return true;
}

static struct launch launch(struct executor *executor, const struct model_input *input, enum yield yield,
                            const struct draw_rule *rules) {
    const struct crew_executor *self = (struct crew_executor *)executor;
    struct crew *crew = self->crew;
    const struct rank_layout *layout = crew->options.layout;
    const bool picks = yield == YIELD_TOKENS,
               chains = picks && (rules ? layout->chains_draws : layout->chains_picks);
    const struct command command = {
        .head = {.runs_pass = true,
                 .model = self->model,
                 .picks = picks,
                 .report = chains ? YIELD_NOTHING : yield},
        .rules = rules,
        .input = *input,
    };
    if (yield == YIELD_NOTHING) {
        send_command(crew, command, crew->unused_edges);
        return (struct launch){0};
    }
    const struct report *report = send_for_report(crew, &command, yield);
    return (struct launch){picks, chains || (layout->stages > 1 && fits_windows(crew, report)), chains};
}

static bool read_tokens(struct executor *executor, int32_t *tokens, ud_error *error) {
    struct crew *crew = ((struct crew_executor *)executor)->crew;
    const struct report *report = report_at(crew, crew->read);
    if (!report->asked) send_command(crew, (struct command){0}, crew->unused_edges);
    if (crew->first_head_is_here && comm_is_sound(crew->options.world, error))
        rank_share_read_tokens(crew->share, tokens);
    receive_outputs(crew, report, 0, outputs_of(crew, report), tokens);
    return conclude(crew, error);
}

static void copy_kv(struct executor *executor, int from_slot, int to_slot, int count) {
    const struct crew_executor *self = (struct crew_executor *)executor;
    orders_add_copy(self->crew->orders, (struct command_copy){self->model, from_slot, to_slot, count});
}

static bool await(struct executor *executor, ud_error *error) {
    const struct crew_executor *self = (struct crew_executor *)executor;
    send_for_report(self->crew, &(struct command){.head = {.model = self->model, .report = YIELD_LOGITS}},
                    YIELD_LOGITS);
    return read_logits(executor, 0, 0, &(float){0}, error);
}

/* ---- Its life ---- */

static bool reserve(struct crew *crew, struct arena *arena, ud_error *error) {
    const struct rank_layout *layout = crew->options.layout;
    const size_t edges = layout->heads + 1;
    bool made =
        (crew->reports = arena_alloc(arena, crew->capacity, sizeof *crew->reports, "a step", error)) &&
        (crew->windows = arena_alloc(arena, layout->heads, sizeof *crew->windows, "a step", error)) &&
        (crew->unused_edges = arena_alloc(arena, crew->capacity + 1, edges * sizeof(int), "a step", error));
    for (unsigned i = 0; made && i < crew->capacity; i++)
        crew->reports[i].head_edges = crew->unused_edges + (i + 1) * edges;
    for (int head = crew->first_head_is_here; made && head < layout->heads; head++)
        made = (crew->windows[head].request = comm_request_new(crew->options.channel, error)) &&
               (crew->windows[head].bytes = arena_alloc(arena, 1, window_bytes(layout), "logits", error));
    return made;
}

struct crew *crew_new(const struct rank_share_options *options, int replica, struct arena *arena,
                      ud_error *error) {
    static const struct executor_ops ops = {launch, read_logits, read_tokens, copy_kv, await};
    struct crew *crew = arena_alloc(arena, 1, sizeof *crew, "a step", error);
    if (!crew) return NULL;
    *crew = (struct crew){.options = *options,
                          .replica = replica,
                          .first_head_is_here = replica == 0 && options->layout->stages == 1,
                          .capacity = MAX(options->layout->stages, 2)};
    for (int i = 0; i < MODELS && options->models[i]; i++)
        crew->executors[i] = (struct crew_executor){
            {&ops, model_facts(options->models[i]), model_token_map(options->models[i])}, crew, i};
    const bool made =
        reserve(crew, arena, error) &&
        (replica > 0 || (crew->share = rank_share_new(options, arena, error))) &&
        (crew->orders = orders_new(options->world, options->channel, replica, options->layout, arena, error));
    return made ? crew : NULL;
}

void crew_dismiss(struct crew *crew) {
    if (!crew) return;
    send_command(crew, (struct command){.head.stops = true}, crew->unused_edges);
    orders_free(crew->orders);
}

struct executor *crew_executor(struct crew *crew, int model) {
    return crew->options.models[model] ? &crew->executors[model].executor : NULL;
}
