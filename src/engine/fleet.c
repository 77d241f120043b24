#include "engine/fleet.h"

#include "engine/admission.h"

static int dp_ranks(const struct fleet *fleet) {
    return fleet->replicas * fleet->parts;
}

struct fleet *fleet_new(const struct fleet_options *options, struct arena *arena, ud_error *error) {
    struct fleet *fleet = arena_alloc(arena, 1, sizeof *fleet, "the engine", error);
    if (!fleet) return NULL;
    *fleet = (struct fleet){.replicas = options->replicas, .parts = options->parts};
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

static int choose_dp_rank(struct fleet *fleet, const struct prefix *prompt) {
    if (dp_ranks(fleet) == 1) return 0;
    for (int rank = 0; rank < dp_ranks(fleet); rank++) {
        const struct engine_load load = fleet_load_of(fleet, rank);
        const bool full = loop_queue_is_full(fleet->loops[rank / fleet->parts], rank % fleet->parts);
        fleet->burdens[rank] =
            (struct burden){load.running + load.waiting, load.used_tokens, load.waiting_tokens, full};
    }
    return balance_choose(&fleet->balance, fleet->burdens, prompt);
}

bool fleet_submit(struct fleet *fleet, ud_generation *generation, int dp_rank, ud_error *error) {
    const struct prefix prompt = reusable_prefix(generation->sequences);
    pthread_mutex_lock(&fleet->mutex);
    if (dp_rank < 0) dp_rank = choose_dp_rank(fleet, &prompt);
    balance_note(&fleet->balance, dp_rank, &prompt);
    generation->replica = dp_rank / fleet->parts;
    generation->part = dp_rank % fleet->parts;
    const bool submitted = loop_submit(fleet->loops[generation->replica], generation, error);
    pthread_mutex_unlock(&fleet->mutex);
    return submitted;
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
