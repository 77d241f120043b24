#include "engine/load/sizing.h"

#include <math.h>

#include "engine/ranks/layout.h"
#include "engine/runner.h"
#include "settings/parallel.h"
#include "settings/speculation.h"

enum {
    DEFAULT_MAX_RUNNING = 256,
    MAX_STEP_ROWS = 1 << 17,
    LEAST_POOL_TOKENS = 256,
    MAX_POOL_TOKENS = 1 << 30
};

static struct kv_layout choose_kv_layout(const struct settings *settings, const struct model_facts *facts,
                                         const struct device *device) {
    struct logger logger = settings_logger(settings);
    struct kv_layout layout = {facts->kv_layers, facts->kv_shape, dtype_setting(settings->kv_cache_dtype),
                               ROUND_UP(MAX((int)settings->page_size, 1), device->page_multiple)};
    if (device->max_page_size) layout.page_size = MIN(layout.page_size, device->max_page_size);
    if (layout.dtype == DTYPE_COUNT)
        layout.dtype = dtype_setting(settings->dtype) == DTYPE_F32 ? DTYPE_F32 : device->kv_dtype;
    if (settings->page_size && settings->page_size != layout.page_size)
        log_line(&logger, LOG_INFO, "--page-size %d is rounded %s to %d; prefixes still match to the token",
                 (int)settings->page_size, settings->page_size < layout.page_size ? "up" : "down",
                 layout.page_size);
    return layout;
}

bool sizes_choose_types(struct kv_layout *layout, const struct settings *settings,
                        const struct model_facts *facts, struct device *device, ud_error *error) {
    const bool chosen = dtype_setting(settings->dtype) != DTYPE_COUNT;
    if (device->ops->set_dtype && !device->ops->set_dtype(device, facts->dtype, chosen, error)) return false;
    *layout = choose_kv_layout(settings, facts, device);
    return true;
}

/* For the memory that does not hold the pool. */
static bool check_fit(double needed, const struct device *device, ud_error *error) {
    return needed <= (double)device->free_memory ||
           FAIL(error, UD_ERR_MEMORY,
                "out of memory: the model needs %.2f GB on %s, but %.2f GB is available there; free some "
                "memory, or "
                "use a smaller model",
                needed / 1e9, device->name, (double)device->free_memory / 1e9);
}

/* `needed` is all but the pool. */
static bool choose_pages(struct sizes *sizes, const struct settings *settings, double needed,
                         const struct device *device, ud_error *error) {
    const double free_memory = (double)device->free_memory;
    const int page_size = sizes->kv.page_size;
    sizes->available_bytes = free_memory;
    const double page_bytes = (double)sizes->page_bytes, fraction = settings->mem_fraction_static;
    const double asked = ceil((double)settings->max_total_tokens / page_size);
    const double least = asked > 0 ? asked : ceil(fmin(LEAST_POOL_TOKENS, sizes->context_length) / page_size);
    if (needed + least * page_bytes > free_memory)
        return FAIL(error, UD_ERR_MEMORY,
                    "out of memory: the model needs %.2f GB and its KV cache %s%.2f GB, but %.2f GB is "
                    "available; free "
                    "some memory, raise the limit on it, or use a smaller model%s",
                    needed / 1e9, asked > 0 ? "" : "at least ", least * page_bytes / 1e9, free_memory / 1e9,
                    asked > 0 ? " or --max-total-tokens" : "");
    if (fraction > 0 && needed + least * page_bytes > fraction * free_memory)
        return FAIL(error, UD_ERR_MEMORY,
                    "out of memory: --mem-fraction-static %g allows %.2f GB, but the model and its KV cache "
                    "need %.2f GB; raise it",
                    fraction, fraction * free_memory / 1e9, (needed + least * page_bytes) / 1e9);

    double budget =
        fraction > 0 ? fraction * free_memory - needed : device->pool_share * (free_memory - needed);
    double useful = (double)sizes->bounds.sequences * ceil((double)sizes->context_length / page_size);
    double pages =
        asked > 0 ? asked : fmax(least, fmin(floor(budget / page_bytes), fmax(useful, 65536.0 / page_size)));
    sizes->pages = (int)fmin(pages, (double)MAX_POOL_TOKENS / page_size);
    return true;
}

static bool choose_pool(struct sizes *sizes, const struct settings *settings,
                        const struct memory_plan *memory, double activation_bytes, double runner_bytes,
                        ud_error *error) {
    /* Activations are counted as float32, which leaves an accelerator room for its operators' workspace. */
    const double on_accelerator = memory->accelerator_bytes + activation_bytes;
    const double on_host = sizes->weight_bytes - memory->accelerator_bytes + runner_bytes +
                           (memory->host_computes ? activation_bytes : 0);
    struct device own_host = *memory->host;
    own_host.free_memory -= MIN(sizes->memory_of_others, own_host.free_memory);
    const struct device *accelerator = memory->accelerator, *host = &own_host;
    if (accelerator && !memory->cache_on_host)
        return check_fit(on_host, host, error) &&
               choose_pages(sizes, settings, on_accelerator, accelerator, error);
    return (!accelerator || check_fit(on_accelerator, accelerator, error)) &&
           choose_pages(sizes, settings, on_host, host, error);
}

/* Of a model and its draft, which share their pages and their steps' bounds. Returns the activations' bytes.
 */
static double count_bytes(struct sizes *sizes, const struct model_facts *facts, const struct device *device) {
    double activation_bytes = 0;
    sizes->page_bytes = 0;
    sizes->weight_bytes = 0;
    for (; facts; facts = facts->draft) {
        const struct kv_layout layout = {facts->kv_layers, facts->kv_shape, sizes->kv.dtype,
                                         sizes->kv.page_size};
        sizes->page_bytes += device->ops->page_bytes(device, &layout);
        sizes->weight_bytes += facts->weight_bytes;
        activation_bytes += (double)facts->row_bytes * sizes->bounds.rows + (double)facts->fixed_bytes;
    }
    return activation_bytes;
}

/* Logits and samplers, in the host's memory. Another rank draws tokens and fills a window. Rank 0 has a
 * runner for each replica and a window for each head that is elsewhere, and draws for its own head. */
static double count_logit_bytes(const struct rank_place *place, const struct rank_layout *layout,
                                int threads) {
    const int vocab_size = layout->logit_counts[TARGET], replicas = place->along[AXIS_REPLICA].size;
    const double drawing = (double)runner_fixed_bytes(vocab_size, threads),
                 window = (double)window_bytes(layout);
    if (place->along[AXIS_WORLD].index > 0) return drawing + window;
    const bool has_head = layout->stages == 1, has_crew = place->along[AXIS_IN_REPLICA].size > 1;
    return (has_head && has_crew ? 2 : 1) * drawing +
           (replicas - 1) * (double)runner_fixed_bytes(vocab_size, 1) +
           (replicas * layout->heads - has_head) * window;
}

/* As in SGLang, the attention groups share out the chunk and the running requests that flags give. */
static void choose_step(struct sizes *sizes, const struct settings *settings, int parts,
                        const struct device *device) {
    const struct parallel_settings *parallel = &settings->parallel;
    const int64_t given = settings->chunked_prefill_size;
    const int64_t chunk = given > 0 ? DIV_UP(given, parts) : given < 0 ? INT64_MAX : device->step_rows;
    int64_t running =
        settings->max_running_requests ? DIV_UP(settings->max_running_requests, parts) : DEFAULT_MAX_RUNNING;
    if (parallel->pp_size > 1 && parallel->micro_batch_size)
        running = MIN(running, parallel->pp_size * parallel->micro_batch_size);
    sizes->prefill_rows = (int)MIN(MIN(chunk, settings->max_prefill_tokens), MAX_STEP_ROWS);
    sizes->bounds.sequences = (int)running;
    sizes->bounds.rows =
        sizes->prefill_rows + sizes->bounds.sequences * draft_rows(speculation_shape(settings));
}

bool sizes_choose(struct sizes *sizes, const struct settings *settings, const struct model_config *config,
                  const struct model_facts *facts, const struct fallback *fallback, int threads,
                  ud_error *error) {
    const struct device *device = fallback_device(fallback);
    const struct memory_plan *memory = fallback_memory(fallback);
    struct logger logger = settings_logger(settings);
    sizes->context_length = settings->context_length ? (int)MIN(settings->context_length, MAX_POOL_TOKENS)
                                                     : config->context_length;
    if (sizes->context_length < 2)
        return FAIL(error, UD_ERR_INVALID,
                    "the context length is %d, but a prompt and a reply need 2; raise --context-length",
                    sizes->context_length);
    if (sizes->context_length > config->context_length)
        log_line(&logger, LOG_WARNING,
                 "--context-length %d is beyond the model's own %d; expect poor replies there",
                 sizes->context_length, config->context_length);

    const struct rank_place place = parallel_place(settings, sizes->rank);
    const int parts = place.along[AXIS_ATTENTION_DATA].size;
    choose_step(sizes, settings, parts, device);
    sizes->kv.page_size =
        ROUND_UP(sizes->kv.page_size, device->page_multiple); /* the CPU may hold the cache */
    sizes->bounds.page_size = sizes->kv.page_size;

    const double activation_bytes = count_bytes(sizes, facts, device);
    if (memory->accelerator) sizes->weight_bytes = memory->accelerator_bytes + memory->host_bytes;
    const struct rank_layout layout = rank_layout_of(&place, sizes->bounds, facts);
    if (!choose_pool(sizes, settings, memory, activation_bytes, count_logit_bytes(&place, &layout, threads),
                     error))
        return false;
    /* The slots of all groups' pools are numbered as one run. */
    sizes_lower(sizes, MIN(sizes->pages, MAX_POOL_TOKENS / parts / sizes->kv.page_size), sizes->prefill_rows);
    return true;
}

void sizes_lower(struct sizes *sizes, int pages, int prefill_rows) {
    sizes->bounds.rows -= sizes->prefill_rows - prefill_rows;
    sizes->prefill_rows = prefill_rows;
    sizes->bounds.pages = sizes->pages = pages;
    sizes->bounds.sequence_pages = MIN(pages, DIV_UP(sizes->context_length, sizes->kv.page_size));
}
