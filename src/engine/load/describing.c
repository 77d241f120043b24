#include "engine/load/describing.h"

#include <stdio.h>

#include "base/random.h"

static void describe_draft(const ud_engine *engine) {
    const struct model_facts *facts = model_facts(engine->draft);
    log_line(
        &engine->logger, LOG_INFO,
        "loaded the %s draft %s (%.0f MB of %s): %d layer%s, %d/%d heads of %d, %d logits, context of %d "
        "tokens",
        engine->settings.speculation.algorithm, engine->settings.speculation.model_path,
        facts->whole_weight_bytes / 1e6, facts->formats, facts->kv_layers, facts->kv_layers == 1 ? "" : "s",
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

static void describe_ranks(const ud_engine *engine) {
    const struct engine_info *info = &engine->info;
    const struct model_facts *facts = model_facts(engine->model);
    const struct encoder *encoder = engine->encoder.encoder;
    const double whole = facts->whole_weight_bytes + (facts->draft ? facts->draft->whole_weight_bytes : 0) +
                         (encoder ? encoder_facts(encoder)->weight_bytes : 0);
    for (int rank = 0; rank < info->ranks; rank++) {
        const struct rank_place place = parallel_place(&engine->settings, rank);
        log_line(
            &engine->logger, LOG_INFO,
            "rank %d (dp %d, pp %d, tp %d, ep %d) holds %.0f MB, %.1f%% of the weights", rank,
            place.along[AXIS_REPLICA].index * engine->fleet->parts + place.along[AXIS_ATTENTION_DATA].index,
            place.along[AXIS_STAGE].index, place.along[AXIS_TENSOR].index, place.along[AXIS_EXPERT].index,
            info->rank_weight_bytes[rank] / 1e6, 100 * info->rank_weight_bytes[rank] / whole);
    }
    if (engine->replicas->speculator && ranks_along(engine, AXIS_STAGE) > 1)
        log_line(&engine->logger, LOG_WARNING,
                 "with drafts, the stages of --pp-size take turns at one batch; without, each has its own");
}

static void describe_sizes(const ud_engine *engine) {
    const struct sizes *sizes = &engine->sizes;
    const struct engine_info *info = &engine->info;
    char each[48] = "";
    if (info->dp_ranks > 1) snprintf(each, sizeof each, ", for each of %d dp ranks", info->dp_ranks);
    log_line(&engine->logger, LOG_INFO,
             "context of %d tokens; KV pool of %lld tokens (%.0f MB of %s when full, of %.0f MB available%s) "
             "in pages of %d; up to %d running requests and %d prompt tokens a step%s",
             info->context_length, (long long)info->max_total_tokens,
             (double)sizes->page_bytes * sizes->pages / 1e6, info->kv_cache_dtype,
             sizes->available_bytes / 1e6, info->ranks > 1 ? ", on rank 0" : "", info->page_size,
             info->max_running_requests, info->chunked_prefill_size, each);
}

void describe_engine(ud_engine *engine, double seconds) {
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
        .ranks = ranks_along(engine, AXIS_WORLD),
        .dp_ranks = engine->fleet->replicas * engine->fleet->parts,
        .rank_weight_bytes = engine->rank_weight_bytes,
    };
    log_line(&engine->logger, LOG_INFO, "loaded %s (%.0f MB of %s) on %s (%s) in %.2f s", info->architecture,
             (info->ranks > 1 ? facts->whole_weight_bytes : sizes->weight_bytes) / 1e6, facts->formats,
             info->device, info->device_details, seconds);
    if (engine->draft) describe_draft(engine);
    if (info->ranks > 1) describe_ranks(engine);
    describe_sizes(engine);
}
