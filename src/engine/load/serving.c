#include "engine/load/serving.h"

#include <math.h>

#include "engine/load/drafting.h"
#include "engine/load/joining.h"

static enum schedule_policy policy_setting(const char *name) {
    return strcmp(name, "lpm") == 0        ? POLICY_LPM
           : strcmp(name, "priority") == 0 ? POLICY_PRIORITY
                                           : POLICY_FCFS;
}

/* A replica that rank 0 has no part in gets its runner's thread alone, since the compute threads are busy. */
static bool reach_models(ud_engine *engine, int number, ud_error *error) {
    struct replica *replica = &engine->replicas[number];
    if (!(replica->pool = number == 0 ? engine->pool : thread_pool_new(1, error))) return false;
    if (number == 0 && ranks_along(engine, AXIS_IN_REPLICA) == 1) {
        replica->models[TARGET] = local_executor_init(&replica->locals[TARGET], engine->model);
        if (engine->draft)
            replica->models[DRAFT] = local_executor_init(&replica->locals[DRAFT], engine->draft);
        return true;
    }
    const struct rank_share_options options = joining_share_options(engine, number);
    if (!(replica->crew = crew_new(&options, number, &engine->arena, error))) return false;
    for (int i = 0; i < MODELS; i++) replica->models[i] = crew_executor(replica->crew, i);
    return true;
}

/* Idle ranks wait for rank 0 without limit, so it watches its own steps. If it waits for another rank, that
 * wait is to end first, since it can name the rank. */
static double step_limit(const struct settings *settings, const struct replica *replica) {
    enum { SECONDS_OF_GRACE = 10 };
    return settings->watchdog_timeout + (replica->crew ? SECONDS_OF_GRACE : 0);
}

static bool start_loop(ud_engine *engine, int number, ud_error *error) {
    const struct settings *settings = &engine->settings;
    const struct sizes *sizes = &engine->sizes;
    const struct replica *replica = &engine->replicas[number];
    struct fleet *fleet = engine->fleet;
    const bool has_ranks = ranks_along(engine, AXIS_WORLD) > 1;
    const struct runner_options runner = {
        .model = replica->models[TARGET],
        .pool = replica->pool,
        .speculator = replica->speculator,
        .shape = speculation_shape(settings),
        .free_rows = settings->speculation.fixed_tree ? INFINITY : drafting_free_rows(engine),
        .bounds = step_bounds_times(sizes->bounds, fleet->parts),
        .encoders = encoders_of(engine, number),
    };
    const struct loop_options options = {
        .scheduler = {.pages = sizes->pages,
                      .page_size = sizes->kv.page_size,
                      .max_running = sizes->bounds.sequences,
                      .prefill_rows = sizes->prefill_rows,
                      .policy = policy_setting(settings_schedule_policy(settings)),
                      .share_prefixes = !settings->disable_radix_cache,
                      .shape = runner.shape,
                      .sequence_pages = sizes->bounds.sequence_pages,
                      /* Speculation keeps one step's rounds and features at a time. */
                      .stages = replica->speculator ? 1 : ranks_along(engine, AXIS_STAGE)},
        .parts = fleet->parts,
        .first_dp_rank = fleet->replicas * fleet->parts > 1 ? number * fleet->parts : -1,
        .bounds = runner.bounds,
        .runner = runner_new(&runner, &engine->arena, error),
        .encoding = encoding_options_of(engine),
        .world = has_ranks ? engine->world : NULL,
        .logger = &engine->logger,
        .step_limit = has_ranks ? step_limit(settings, replica) : 0,
        .overlap = !settings->disable_overlap_schedule,
        .audit = settings->audit_kv_pool,
        .log_interval = settings->log_interval,
    };
    return options.runner && (fleet->loops[number] = loop_start(&options, error));
}

bool serving_start(ud_engine *engine, ud_error *error) {
    const struct settings *settings = &engine->settings;
    const struct fleet_options options = {
        .replicas = ranks_along(engine, AXIS_REPLICA),
        .parts = ranks_along(engine, AXIS_ATTENTION_DATA),
        .method = balance_method_of(settings->parallel.load_balance, !settings->disable_radix_cache),
        .pool_tokens = (int64_t)engine->sizes.pages * engine->sizes.kv.page_size,
        .max_queued = settings->max_queued_requests,
    };
    engine->replicas =
        arena_alloc(&engine->arena, options.replicas, sizeof *engine->replicas, "the engine", error);
    if (!engine->replicas || !(engine->fleet = fleet_new(&options, &engine->arena, error))) return false;
    for (int i = 0; i < options.replicas; i++)
        if (!reach_models(engine, i, error) || !drafting_start(engine, &engine->replicas[i], error) ||
            !start_loop(engine, i, error))
            return false;
    engine->watcher = (struct comm_watcher){.notice = fleet_fail, .context = engine->fleet};
    comm_watch(engine->world, &engine->watcher);
    return true;
}

void serving_stop(ud_engine *engine) {
    if (engine->watcher.notice) comm_unwatch(engine->world, &engine->watcher);
    fleet_stop(engine->fleet);
    for (int i = 0; engine->fleet && i < engine->fleet->replicas; i++) {
        const struct replica *replica = &engine->replicas[i];
        crew_dismiss(replica->crew);
        speculator_free(replica->speculator);
        if (i > 0) thread_pool_free(replica->pool);
    }
}
