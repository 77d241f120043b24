#include "engine/vision/loading.h"

#include "checkpoint/vision/parts.h"
#include "device/host.h"
#include "engine/internal.h"

enum {
    SLICES_PER_CHUNK = 4, /* a slice holds streams up for a quarter as long as a chunk of a prompt does */
    CACHE_BYTES = 256 << 20,
};

static int encoder_count(const ud_engine *engine) {
    if (engine->config.vision.kind == VISION_NONE) return 0;
    return comm_place(engine->world)->data_parallel_encoder ? ranks_along(engine, AXIS_TENSOR) : 1;
}

struct encoders encoders_of(const ud_engine *engine, int replica) {
    return (struct encoders){&engine->config, encoder_count(engine), replica, engine->encoder.encoder,
                             engine->channels ? engine->channels[replica] : NULL};
}

struct encoding_options encoding_options_of(const ud_engine *engine) {
    const double chunk_flops = model_facts(engine->model)->block_flops * engine->sizes.prefill_rows;
    return (struct encoding_options){&engine->config, encoder_count(engine), chunk_flops / SLICES_PER_CHUNK,
                                     engine->settings.disable_radix_cache ? 0 : CACHE_BYTES};
}

static void close_device(struct loaded_encoder *loaded) {
    fallback_free(loaded->fallback);
    device_close(loaded->device);
    loaded->fallback = NULL;
    loaded->device = NULL;
}

/* All of it moves, since buffers as tall as a picture would cost more to carry across than a card saves. */
static bool move_to_cpu(struct loaded_encoder *loaded, const char *reason, ud_error *error) {
    log_line(loaded->options.logger, LOG_WARNING, "%s: on the CPU: the whole image encoder: %s",
             loaded->options.name, reason);
    close_device(loaded);
    loaded->options.name = HOST_DEVICE;
    return (loaded->device = device_open(&loaded->options, error)) != NULL;
}

static bool open_device(ud_engine *engine, ud_error *error) {
    struct loaded_encoder *loaded = &engine->encoder;
    if (!engine->device->ops->vision)
        return move_to_cpu(loaded, "the device has no operations for it", error);
    struct kv_layout layout;
    struct case_list cases = {0};
    const bool tried =
        (loaded->device = device_open(&loaded->options, error)) &&
        sizes_choose_types(&layout, &engine->settings, model_facts(engine->model), loaded->device, error) &&
        encoder_list_cases(loaded->encoder, &cases, error) &&
        (loaded->fallback = fallback_plan(loaded->device, &loaded->options, &cases, &layout, error));
    case_list_free(&cases);
    return tried && (fallback_device(loaded->fallback) == loaded->device ||
                     move_to_cpu(loaded, "some of its operations failed the self-test", error));
}

bool encoder_place(ud_engine *engine, const struct device_options *options, ud_error *error) {
    struct loaded_encoder *loaded = &engine->encoder;
    const struct settings *settings = &engine->settings;
    if (comm_place(engine->world)->along[AXIS_IN_REPLICA].index >= encoder_count(engine)) return true;
    loaded->options = *options;
    loaded->options.name = engine->device->name;
    loaded->options.max_graph_rows = 0;
    if (!(loaded->checkpoint = model_files_open_checkpoint(&engine->files, &engine->config, error)))
        return false;
    const struct model_source source = {&engine->config, checkpoint_encoder_part(loaded->checkpoint),
                                        &engine->logger, dtype_setting(settings->dtype)};
    const int64_t context =
        settings->context_length ? settings->context_length : engine->config.context_length;
    if (!(loaded->encoder = encoder_plan(&source, (int)MIN(context, INT32_MAX), error)) ||
        !open_device(engine, error))
        return false;

    const struct encoder_facts *facts = encoder_facts(loaded->encoder);
    const size_t bytes = (size_t)(facts->weight_bytes + facts->buffer_values * sizeof(float));
    if (strcmp(loaded->device->name, engine->device->name) == 0)
        engine->device->free_memory -= MIN(bytes, engine->device->free_memory);
    return true;
}

bool encoder_finish_loading(ud_engine *engine, ud_error *error) {
    struct loaded_encoder *loaded = &engine->encoder;
    if (!loaded->encoder) return true;
    if (!encoder_load(loaded->encoder, loaded->device, error)) {
        const ud_error refusal = *error;
        if (refusal.status != UD_ERR_UNSUPPORTED || device_is_host(loaded->device) ||
            !move_to_cpu(loaded, refusal.message, error) ||
            !encoder_load(loaded->encoder, loaded->device, error))
            return FAIL_IN(error, "the image encoder");
    }
    checkpoint_close(loaded->checkpoint);
    loaded->checkpoint = NULL;
    const struct encoder_facts *facts = encoder_facts(loaded->encoder);
    engine->sizes.weight_bytes += facts->weight_bytes;
    if (is_first_rank(engine))
        log_line(&engine->logger, LOG_INFO, "loaded the image encoder (%.0f MB of %s) on %s",
                 facts->weight_bytes / 1e6, dtype_name(facts->dtype), loaded->device->name);
    return true;
}

void encoder_unload(struct loaded_encoder *loaded) {
    encoder_free(loaded->encoder);
    checkpoint_close(loaded->checkpoint);
    close_device(loaded);
}
