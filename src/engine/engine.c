/* Requests to an open engine, and questions about it. */
#include "base/random.h"
#include "engine/internal.h"

static bool check_dp_rank(const ud_engine *engine, int32_t dp_rank, ud_error *error) {
    return (dp_rank >= -1 && dp_rank < engine->info.dp_ranks) ||
           FAIL(error, UD_ERR_INVALID,
                "routed_dp_rank is %d, but must be from 0 to %d, or -1 for the engine to choose; see "
                "--dp-size",
                dp_rank, engine->info.dp_ranks - 1);
}

ud_generation *engine_prepare(ud_engine *engine, const ud_request *request, ud_error *error) {
    ud_request given;
    if (!request_read(&given, request, error) || !check_dp_rank(engine, given.routed_dp_rank, error))
        return NULL;
    if (!given.has_sampling_seed)
        given.sampling_seed =
            (int64_t)random_at((uint64_t)engine->info.random_seed, atomic_fetch_add(&engine->seeds_drawn, 1));
    const struct generation_setup setup = {
        .rules = &engine->rules,
        .tokenizer = engine->text.tokenizer,
        .grammars = engine->grammars,
        .page_size = engine->info.page_size,
        .shape = speculation_shape(&engine->settings),
        .drafts_forced_text = !engine->settings.grammar.disable_jump_forward,
    };
    ud_generation *generation = generation_new(&given, &setup, error);
    if (generation) generation->engine = engine;
    return generation;
}

bool engine_submit(ud_engine *engine, ud_generation *const *generations, size_t count, ud_error *error) {
    return fleet_submit(engine->fleet, generations, count, error);
}

ud_generation *ud_generate(ud_engine *engine, const ud_request *request, ud_error *error) {
    ud_generation *generation = engine_prepare(engine, request, error);
    if (!generation || engine_submit(engine, &generation, 1, error)) return generation;
    generation_release(generation);
    return NULL;
}

const ud_output *ud_generation_next(ud_generation *generation, int timeout_ms) {
    return mailbox_next(generation->mailbox, timeout_ms);
}

bool ud_generation_done(const ud_generation *generation) {
    return mailbox_done(generation->mailbox);
}

void ud_generation_abort(ud_generation *generation) {
    fleet_abort(generation->engine->fleet, generation);
}

void ud_generation_free(ud_generation *generation) {
    if (!generation) return;
    mailbox_abandon(generation->mailbox);
    if (generation->submitted && !ud_generation_done(generation)) ud_generation_abort(generation);
    generation_release(generation);
}

const struct engine_info *engine_info(const ud_engine *engine) {
    return &engine->info;
}

struct engine_load engine_load(ud_engine *engine) {
    return fleet_load(engine->fleet);
}

struct engine_load engine_load_of(ud_engine *engine, int dp_rank) {
    return fleet_load_of(engine->fleet, dp_rank);
}

struct grammar_totals engine_grammar_totals(ud_engine *engine) {
    return grammars_totals(engine->grammars);
}

bool engine_would_compile(ud_engine *engine, const ud_request *request) {
    return grammars_would_compile(engine->grammars, request);
}

struct comm_world *engine_world(ud_engine *engine) {
    return engine->world;
}

bool ud_engine_flush_cache(ud_engine *engine) {
    if (!fleet_flush_cache(engine->fleet)) return false;
    grammars_flush(engine->grammars);
    return true;
}
