#include "engine/load/summary.h"

#include <stdio.h>

static void log_draft(const ud_engine *engine) {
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

static void log_ranks(const ud_engine *engine) {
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

static void log_sizes(const ud_engine *engine) {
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

void summary_log(const ud_engine *engine, double seconds) {
    const struct sizes *sizes = &engine->sizes;
    const struct model_facts *facts = model_facts(engine->model);
    const struct engine_info *info = &engine->info;
    log_line(&engine->logger, LOG_INFO, "loaded %s (%.0f MB of %s) on %s (%s) in %.2f s", info->architecture,
             (info->ranks > 1 ? facts->whole_weight_bytes : sizes->weight_bytes) / 1e6, facts->formats,
             info->device, info->device_details, seconds);
    if (engine->draft) log_draft(engine);
    if (info->ranks > 1) log_ranks(engine);
    log_sizes(engine);
}
