/* Opening and closing an engine. Whatever is cheap to check comes before whatever is slow to load. */
#include <stdlib.h>

#include "base/random.h"
#include "engine/load/drafting.h"
#include "engine/load/quantizing.h"
#include "settings/speculation.h"

static bool open_device(ud_engine *engine, ud_error *error) {
    const struct settings *settings = &engine->settings;
    engine->pool = thread_pool_new(threads_setting(settings), error);
    const struct device_options options = device_options_of(settings, engine->pool, &engine->logger);
    return engine->pool && (engine->device = device_open(&options, error));
}

/* A chain is attended to as any other rows are. */
static bool list_tree_cases(struct case_list *cases, struct draft_shape shape, ud_error *error) {
    for (size_t i = 0; (shape.algorithm == DRAFT_NGRAM || shape.top_k > 1) && i < cases->count; i++) {
        struct op_case op = cases->cases[i];
        op.form = ATTENTION_TREE;
        if (op.kind == OP_ATTENTION && !case_list_add(cases, &op, error)) return false;
    }
    return true;
}

/* Finds out what the device can do of this model, and then what fits. */
static bool place_model(ud_engine *engine, ud_error *error) {
    const struct settings *settings = &engine->settings;
    const struct device_options options = device_options_of(settings, engine->pool, &engine->logger);
    const struct model_facts *facts = model_facts(engine->model);
    struct sizes *sizes = &engine->sizes;
    struct case_list cases = {0};
    const bool placed =
        sizes_choose_types(&sizes->kv, settings, facts, engine->device, error) &&
        model_list_cases(engine->model, &cases, error) &&
        list_tree_cases(&cases, speculation_shape(settings), error) &&
        (engine->fallback = fallback_plan(engine->device, &options, &cases, &sizes->kv, error)) &&
        sizes_choose(sizes, settings, &engine->config, facts, engine->fallback,
                     thread_pool_size(engine->pool), error);
    case_list_free(&cases);
    return placed;
}

static bool load_weights(ud_engine *engine, ud_error *error) {
    const struct sizes *sizes = &engine->sizes;
    while (!model_load(engine->model, fallback_device(engine->fallback), sizes->bounds.rows, &sizes->kv,
                       sizes->pages, error))
        if (!fallback_after_refusal(engine->fallback, error)) return false;
    return true;
}

static bool plan_draft(ud_engine *engine, ud_error *error) {
    return !engine->settings.speculation.model_path ||
           (engine->draft = draft_files_plan(&engine->draft_files, engine->model, &engine->config, error));
}

static bool check_draft_text(ud_engine *engine, ud_error *error) {
    return !engine->draft ||
           draft_files_check_text(&engine->draft_files, &engine->config, &engine->text, error);
}

static bool load_model(ud_engine *engine, ud_error *error) {
    struct checkpoint *stored = model_files_open_checkpoint(&engine->files, &engine->config, error);
    const struct model_source source = {
        &engine->config, quantizing_open(engine->settings.quantization, &engine->config, stored, error),
        &engine->logger, dtype_setting(engine->settings.dtype)};
    bool loaded = source.checkpoint && (engine->model = model_plan(&source, error)) &&
                  plan_draft(engine, error) && place_model(engine, error) &&
                  model_files_start_text(&engine->files, &engine->text, error) &&
                  check_draft_text(engine, error) &&
                  quantizing_prepare(engine, source.checkpoint, NULL, error) && load_weights(engine, error);
    draft_files_close_weights(&engine->draft_files);
    checkpoint_close(source.checkpoint);
    return loaded && model_files_finish_text(&engine->files, &engine->text, error);
}

static void set_rules(ud_engine *engine) {
    const struct model_config *config = &engine->config;
    const struct tokenizer *tokenizer = engine->text.tokenizer;
    size_t count = 0;
    for (int i = 0; i <= config->end_token_count; i++) {
        int32_t token = i < config->end_token_count ? config->end_tokens[i]
                        : tokenizer                 ? tokenizer_eos_id(tokenizer)
                                                    : -1;
        if (token >= 0 && token < config->vocab_size) engine->end_tokens[count++] = token;
    }
    engine->rules = (struct request_rules){
        .vocab_size = config->vocab_size,
        .context_length = engine->sizes.context_length,
        .pool_tokens = engine->sizes.pages * engine->sizes.kv.page_size,
        .auto_truncate = engine->settings.allow_auto_truncate,
        .stream_interval = (int)MIN(engine->settings.stream_interval, INT32_MAX - 1),
        .end_tokens = engine->end_tokens,
        .end_token_count = count,
    };
}

static void describe_draft(const ud_engine *engine) {
    const struct model_facts *facts = model_facts(engine->draft);
    log_line(
        &engine->logger, LOG_INFO,
        "loaded the %s draft %s (%.0f MB of %s): %d layer%s, %d/%d heads of %d, %d logits, context of %d "
        "tokens",
        engine->settings.speculation.algorithm, engine->settings.speculation.model_path,
        facts->weight_bytes / 1e6, facts->formats, facts->kv_layers, facts->kv_layers == 1 ? "" : "s",
        facts->kv_shape.heads, facts->kv_shape.kv_heads, facts->kv_shape.key_size, facts->logit_count,
        facts->context_length);

    const struct taps *taps = &engine->draft_files.eagle.taps;
    struct buffer layers = {0};
    for (int i = 0; i < taps->count; i++) buffer_printf(&layers, "%s%d", i ? ", " : "", taps->layers[i]);
    if (engine->draft_files.eagle.third)
        log_line(&engine->logger, LOG_INFO, "the draft reads what enters layers %s of the target's %d",
                 buffer_string(&layers), engine->config.layer_count);
    buffer_free(&layers);
}

static void describe(ud_engine *engine, double seconds) {
    const struct sizes *sizes = &engine->sizes;
    const struct model_facts *facts = model_facts(engine->model);
    const struct engine_info *info = &engine->info;
    const int64_t seed = engine->settings.random_seed;
    engine->info = (struct engine_info){
        .architecture = engine->config.architecture,
        .model_type = engine->config.model_type,
        .device = engine->device->name,
        .device_details = engine->device->details,
        .dtype = dtype_name(facts->dtype),
        .kv_cache_dtype = dtype_name(sizes->kv.dtype),
        .vocab_size = engine->config.vocab_size,
        .context_length = sizes->context_length,
        .threads = thread_pool_size(engine->pool),
        .page_size = sizes->kv.page_size,
        .max_running_requests = sizes->bounds.sequences,
        .chunked_prefill_size = sizes->prefill_rows,
        .max_total_tokens = engine->rules.pool_tokens,
        .random_seed = seed >= 0 ? seed : (int64_t)(random_entropy() >> 33),
        .max_prompt_tokens = MIN(sizes->context_length, engine->rules.pool_tokens) - 1,
        .sampling = engine->config.sampling,
    };
    log_line(&engine->logger, LOG_INFO, "loaded %s (%.0f MB of %s) on %s (%s) in %.2f s", info->architecture,
             sizes->weight_bytes / 1e6, facts->formats, info->device, info->device_details, seconds);
    if (engine->draft) describe_draft(engine);
    log_line(&engine->logger, LOG_INFO,
             "context of %d tokens; KV pool of %lld tokens (%.0f MB of %s when full, of %.0f MB available) "
             "in pages of %d; up to %d running requests and %d prompt tokens a step",
             info->context_length, (long long)info->max_total_tokens,
             (double)sizes->page_bytes * sizes->pages / 1e6, info->kv_cache_dtype,
             sizes->available_bytes / 1e6, info->page_size, info->max_running_requests,
             info->chunked_prefill_size);
}

static enum schedule_policy policy_setting(const char *name) {
    return strcmp(name, "lpm") == 0        ? POLICY_LPM
           : strcmp(name, "priority") == 0 ? POLICY_PRIORITY
                                           : POLICY_FCFS;
}

static bool start_loop(ud_engine *engine, ud_error *error) {
    const struct settings *settings = &engine->settings;
    const struct sizes *sizes = &engine->sizes;
    const struct runner_options runner = {engine->model, engine->pool, engine->speculator,
                                          speculation_shape(settings), sizes->bounds};
    const struct loop_options options = {
        .scheduler = {.pages = sizes->pages,
                      .page_size = sizes->kv.page_size,
                      .max_running = sizes->bounds.sequences,
                      .prefill_rows = sizes->prefill_rows,
                      .policy = policy_setting(settings_schedule_policy(settings)),
                      .share_prefixes = !settings->disable_radix_cache,
                      .shape = runner.shape,
                      .sequence_pages = sizes->bounds.sequence_pages},
        .bounds = sizes->bounds,
        .runner = runner_new(&runner, &engine->arena, error),
        .logger = &engine->logger,
        .max_queued = settings->max_queued_requests,
        .overlap = !settings->disable_overlap_schedule,
        .audit = settings->audit_kv_pool,
        .log_interval = settings->log_interval,
    };
    return options.runner && (engine->loop = loop_start(&options, error));
}

static bool open_parts(ud_engine *engine, const struct settings *settings, ud_error *error) {
    const double start = clock_seconds();
    if (!settings_check(settings, error) || !settings_copy(&engine->settings, settings, error)) return false;
    engine->logger = settings_logger(settings);
    if (!quantizing_check_name(settings->quantization, error) || !open_device(engine, error) ||
        !model_files_open(&engine->files, &engine->settings, &engine->logger, &engine->config, error) ||
        !draft_files_open(&engine->draft_files, &engine->settings, &engine->logger, error) ||
        !load_model(engine, error) || !drafting_start(engine, error) || !start_loop(engine, error))
        return false;
    set_rules(engine);
    describe(engine, clock_seconds() - start);
    return true;
}

ud_engine *engine_open(const struct settings *settings, ud_error *error) {
    ud_engine *engine = allocate_zeroed(1, sizeof *engine, "the engine", error);
    if (engine && open_parts(engine, settings, error)) return engine;
    ud_engine_close(engine);
    return NULL;
}

void ud_engine_close(ud_engine *engine) {
    if (!engine) return;
    loop_stop(engine->loop);
    speculator_free(engine->speculator);
    arena_free(&engine->arena);
    model_text_free(&engine->text);
    model_files_close(&engine->files);
    model_free(engine->draft);
    draft_files_close(&engine->draft_files);
    model_free(engine->model);
    fallback_free(engine->fallback);
    device_close(engine->device);
    thread_pool_free(engine->pool);
    model_config_free(&engine->config);
    settings_free(&engine->settings);
    free(engine);
}
