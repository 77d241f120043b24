/* Opening and closing an engine. Whatever is cheap to check comes before whatever is slow to load.
 * Every rank loads in the same way; rank 0 then serves, and the others follow it. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/machine.h"
#include "base/random.h"
#include "device/host.h"
#include "engine/load/joining.h"
#include "engine/load/quantizing.h"
#include "engine/load/serving.h"
#include "engine/load/summary.h"
#include "engine/ranks/follower.h"
#include "settings/speculation.h"

static struct device_options own_device_options(const ud_engine *engine) {
    struct device_options options = device_options_of(&engine->settings, engine->pool, &engine->logger);
    options.card = comm_host_share(engine->world)->card;
    return options;
}

/* Launch lines for accelerators often have no --device, and name only their kernels. */
static void warn_of_missing_card(const ud_engine *engine) {
    const char *kernels = json_string_value(json_object_get(engine->settings.given, "attention-backend"));
    if (kernels && !engine->settings.device && device_is_host(engine->device) &&
        strcmp(kernels, "torch_native") != 0 && strcmp(kernels, "intel_amx") != 0)
        log_line(&engine->logger, LOG_WARNING,
                 "--attention-backend %s is for an accelerator, but none was found (see updraft doctor); "
                 "running on the CPU",
                 kernels);
}

static bool open_device(ud_engine *engine, ud_error *error) {
    engine->pool = thread_pool_new(comm_host_share(engine->world)->threads, error);
    const struct device_options options = own_device_options(engine);
    if (!engine->pool || !(engine->device = device_open(&options, error))) return false;
    const size_t host_memory =
        device_is_host(engine->device) ? engine->device->free_memory : machine_free_memory("");
    engine->sizes.rank = comm_place(engine->world)->along[AXIS_WORLD].index;
    engine->sizes.memory_of_others =
        (size_t)((1 - comm_host_share(engine->world)->memory) * (double)host_memory);
    if (is_first_rank(engine)) warn_of_missing_card(engine);
    return true;
}

/* A chain is attended to as any other rows are. */
static bool list_tree_cases(struct case_list *cases, struct draft_shape shape, ud_error *error) {
    for (size_t i = 0; (shape.algorithm == DRAFT_NGRAM || shape.top_k > 1) && i < cases->count; i++) {
        struct op_case op = cases->cases[i];
        op.tree = true;
        if (op.kind == OP_ATTENTION && !case_list_add(cases, &op, error)) return false;
    }
    return true;
}

/* Finds out what the device can do of this model, and then what fits. */
static bool place_model(ud_engine *engine, ud_error *error) {
    const struct settings *settings = &engine->settings;
    const struct device_options options = own_device_options(engine);
    const struct model_facts *facts = model_facts(engine->model);
    struct sizes *sizes = &engine->sizes;
    struct case_list cases = {0};
    const bool placed =
        sizes_choose_types(&sizes->kv, settings, facts, engine->device, error) &&
        joining_connect(engine, error) && encoder_place(engine, &options, error) &&
        model_list_cases(engine->model, &cases, error) &&
        list_tree_cases(&cases, speculation_shape(settings), error) &&
        (engine->fallback = fallback_plan(engine->device, &options, &cases, &sizes->kv, error)) &&
        sizes_choose(sizes, settings, &engine->config, facts, engine->fallback,
                     thread_pool_size(engine->pool), error) &&
        joining_agree_on_sizes(engine, error);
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
    return !engine->draft || !is_first_rank(engine) ||
           draft_files_check_text(&engine->draft_files, &engine->config, &engine->text, error);
}

static bool load_model(ud_engine *engine, ud_error *error) {
    struct checkpoint *stored = model_files_open_checkpoint(&engine->files, &engine->config, error);
    const struct model_source source = {
        &engine->config, quantizing_open(engine->settings.quantization, &engine->config, stored, error),
        &engine->logger, dtype_setting(engine->settings.dtype)};
    if (source.checkpoint) source.checkpoint->cancelled = engine->settings.hub.cancelled;
    const struct model_ranks ranks = joining_model_ranks(engine);
    const bool reads_text = is_first_rank(engine) || engine->settings.quantization; /* to calibrate */
    bool loaded = source.checkpoint && (engine->model = model_plan_share(&source, &ranks, error)) &&
                  plan_draft(engine, error) && place_model(engine, error) &&
                  (!reads_text || model_files_start_text(&engine->files, &engine->text, error)) &&
                  check_draft_text(engine, error) &&
                  quantizing_prepare(engine, source.checkpoint, NULL, error) && load_weights(engine, error) &&
                  encoder_finish_loading(engine, error);
    draft_files_close_weights(&engine->draft_files);
    checkpoint_close(source.checkpoint);
    if (!is_first_rank(engine)) return loaded;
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
        .defaults = &engine->defaults,
    };
}

static void set_info(ud_engine *engine) {
    const struct sizes *sizes = &engine->sizes;
    const int64_t seed = engine->settings.random_seed;
    engine->info = (struct engine_info){
        .architecture = engine->config.architecture,
        .model_type = engine->config.model_type,
        .device = engine->device->name,
        .device_details = engine->device->details,
        .dtype = dtype_name(model_facts(engine->model)->dtype),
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
        .ranks = ranks_along(engine, AXIS_WORLD),
        .dp_ranks = engine->fleet->replicas * engine->fleet->parts,
        .rank_weight_bytes = engine->rank_weight_bytes,
    };
}

/* DeepSeek-OCR's form of chat is not in its files. */
static bool choose_chat_form(ud_engine *engine, ud_error *error) {
    return engine->config.vision.kind != VISION_DEEPSEEK_OCR || engine->settings.chat_template ||
           settings_set(&engine->settings, "chat-template", "deepseek-ocr", error);
}

/* Without a world, it opens one of its own. */
static bool open_parts(ud_engine *engine, const struct settings *settings, struct comm_world *world,
                       ud_error *error) {
    engine->world = world;
    engine->owns_world = !world;
    if (!settings_check(settings, error) || !settings_copy(&engine->settings, settings, error) ||
        !quantizing_check_name(settings->quantization, error))
        return false;
    engine->logger = settings_logger(settings);
    return (world || (engine->world = comm_open(&engine->settings, error))) && open_device(engine, error) &&
           model_files_open(&engine->files, &engine->settings, &engine->logger, &engine->config, error) &&
           request_defaults_init(&engine->defaults, &engine->settings, &engine->config, error) &&
           choose_chat_form(engine, error) &&
           draft_files_open(&engine->draft_files, &engine->settings, &engine->logger, error) &&
           load_model(engine, error) && joining_finish(engine, error);
}

ud_engine *engine_open_in(const struct settings *settings, struct comm_world *world, ud_error *error) {
    const double start = clock_seconds();
    ud_engine *engine = allocate_zeroed(1, sizeof *engine, "the engine", error);
    if (!engine) return NULL;
    if (open_parts(engine, settings, world, error) &&
        (engine->grammars = grammars_new(&engine->settings.grammar, engine->text.tokenizer,
                                         engine->config.vocab_size, error)) &&
        serving_start(engine, error) && comm_ready(engine->world, error)) {
        set_rules(engine);
        set_info(engine);
        summary_log(engine, clock_seconds() - start);
        return engine;
    }
    joining_fail(engine, error);
    ud_engine_close(engine);
    return NULL;
}

ud_engine *engine_open(const struct settings *settings, ud_error *error) {
    if (!settings_check(settings, error)) return NULL;
    if (!parallel_is_follower(settings)) return engine_open_in(settings, NULL, error);
    error_set(error, UD_ERR_INVALID,
              "only the first rank takes requests; start the others with the updraft program");
    return NULL;
}

static bool follow(ud_engine *engine, ud_error *error) {
    const int replica = comm_place(engine->world)->along[AXIS_REPLICA].index;
    const struct rank_share_options options = joining_share_options(engine, replica);
    const struct encoders encoders = encoders_of(engine, replica);
    struct follower *follower = follower_new(&options, &encoders, &engine->arena, error);
    return follower && comm_ready(engine->world, error) && follower_run(follower, error);
}

bool engine_follow_in(const struct settings *settings, struct comm_world *world, ud_error *error) {
    ud_engine *engine = allocate_zeroed(1, sizeof *engine, "the engine", error);
    if (!engine) return false;
    const bool followed = open_parts(engine, settings, world, error) && follow(engine, error);
    if (!followed) joining_fail(engine, error);
    ud_engine_close(engine);
    return followed;
}

bool engine_follow(const struct settings *settings, ud_error *error) {
    return engine_follow_in(settings, NULL, error);
}

void ud_engine_close(ud_engine *engine) {
    if (!engine) return;
    serving_stop(engine);
    grammars_free(engine->grammars);
    model_text_free(&engine->text);
    model_files_close(&engine->files);
    model_free(engine->draft);
    draft_files_close(&engine->draft_files);
    model_free(engine->model);
    encoder_unload(&engine->encoder);
    fallback_free(engine->fallback);
    device_close(engine->device);
    thread_pool_free(engine->pool);
    if (engine->owns_world) comm_close(engine->world);
    arena_free(&engine->arena);
    model_config_free(&engine->config);
    settings_free(&engine->settings);
    free(engine);
}
