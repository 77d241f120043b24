#include "engine/fleet.h"

#include "engine/admission.h"

static int dp_ranks(const struct fleet *fleet) {
    return fleet->replicas * fleet->parts;
}

struct fleet *fleet_new(const struct fleet_options *options, struct arena *arena, ud_error *error) {
    struct fleet *fleet = arena_alloc(arena, 1, sizeof *fleet, "the engine", error);
    if (!fleet) return NULL;
    *fleet = (struct fleet){
        .replicas = options->replicas, .parts = options->parts, .max_queued = options->max_queued};
    const bool made =
        (fleet->loops = arena_alloc(arena, fleet->replicas, sizeof(struct loop *), "the engine", error)) &&
        (fleet->burdens = arena_alloc(arena, dp_ranks(fleet), sizeof *fleet->burdens, "the engine", error)) &&
        balance_init(&fleet->balance, options->method, dp_ranks(fleet), options->pool_tokens, arena, error);
    if (!made) return NULL;
    pthread_mutex_init(&fleet->mutex, NULL);
    return fleet;
}

void fleet_stop(struct fleet *fleet) {
    if (!fleet) return;
    for (int i = 0; i < fleet->replicas; i++) loop_stop(fleet->loops[i]);
    pthread_mutex_destroy(&fleet->mutex);
}

static struct burden burden_of(struct fleet *fleet, int dp_rank) {
    const struct engine_load load = fleet_load_of(fleet, dp_rank);
    const int queued = loop_queued(fleet->loops[dp_rank / fleet->parts], dp_rank % fleet->parts);
    return (struct burden){load.running + load.waiting, load.used_tokens, load.waiting_tokens,
                           fleet->max_queued < 0 ? INT64_MAX : fleet->max_queued - queued};
}

/* Gives a generation its dp rank, and adds it to that one's burden. False if the queue there is full. */
static bool place(struct fleet *fleet, ud_generation *generation) {
    const ud_request *request = &generation->request.fields;
    const struct prefix prompt = reusable_prefix(generation->sequences);
    const int dp_rank = request->routed_dp_rank >= 0
                            ? request->routed_dp_rank
                            : balance_choose(&fleet->balance, fleet->burdens, &prompt);
    struct burden *burden = &fleet->burdens[dp_rank];
    if (burden->queue_room <= 0) return false;
    burden->queue_room -= request->n;
    burden->samples += request->n;
    burden->waiting_tokens += request->n * (int64_t)request->prompt_length;
    balance_note(&fleet->balance, dp_rank, &prompt);
    generation->replica = dp_rank / fleet->parts;
    generation->part = dp_rank % fleet->parts;
    return true;
}

bool fleet_submit(struct fleet *fleet, ud_generation *const *generations, size_t count, ud_error *error) {
    size_t placed = 0;
    pthread_mutex_lock(&fleet->mutex);
    for (int rank = 0; rank < dp_ranks(fleet); rank++) fleet->burdens[rank] = burden_of(fleet, rank);
    while (placed < count && place(fleet, generations[placed])) placed++;
    for (int i = 0; placed == count && i < fleet->replicas; i++)
        loop_submit(fleet->loops[i], i, generations, count);
    pthread_mutex_unlock(&fleet->mutex);

    if (placed == count) return true;
    if (placed == 0)
        return FAIL(error, UD_ERR_BUSY,
                    "the request queue is full (--max-queued-requests is %lld); try again later",
                    (long long)fleet->max_queued);
    return FAIL(error, UD_ERR_BUSY,
                "the request queue has room for %zu of the batch's %zu prompts (--max-queued-requests is "
                "%lld); split it, or try again later",
                placed, count, (long long)fleet->max_queued);
}

void fleet_abort(struct fleet *fleet, ud_generation *generation) {
    loop_abort(fleet->loops[generation->replica], generation);
}

bool fleet_flush_cache(struct fleet *fleet) {
    pthread_mutex_lock(&fleet->mutex);
    const struct engine_load load = fleet_load(fleet);
    const bool idle = load.running + load.waiting == 0;
    for (int i = 0; idle && i < fleet->replicas; i++) loop_flush_cache(fleet->loops[i]);
    if (idle) balance_forget(&fleet->balance);
    pthread_mutex_unlock(&fleet->mutex);
    return idle;
}

struct engine_load fleet_load_of(struct fleet *fleet, int dp_rank) {
    return loop_load(fleet->loops[dp_rank / fleet->parts], dp_rank % fleet->parts);
}

struct engine_load fleet_load(struct fleet *fleet) {
    struct engine_load all = fleet_load_of(fleet, 0);
    for (int rank = 1; rank < dp_ranks(fleet); rank++) {
        const struct engine_load load = fleet_load_of(fleet, rank);
        all.running += load.running;
        all.waiting += load.waiting;
        all.used_tokens += load.used_tokens;
        all.idle_tokens += load.idle_tokens;
        all.waiting_tokens += load.waiting_tokens;
        all.tokens_per_second += load.tokens_per_second;
        all.step_seconds = MAX(all.step_seconds, load.step_seconds);
        all.faulted |= load.faulted;
        totals_add(&all.totals, &load.totals);
    }
    return all;
}

void fleet_fail(void *context, const ud_error *error) {
    struct fleet *fleet = context;
    for (int i = 0; i < fleet->replicas; i++) loop_fail(fleet->loops[i], error);
}
