/* Opens an engine only as far as its wiring, on no device, and writes what a device would have been given. */
#include "engine/offline/saving.h"

#include <stdlib.h>

#include "base/file.h"
#include "checkpoint/hub.h"
#include "checkpoint/quantize/export.h"
#include "checkpoint/quantize/quantizer.h"
#include "engine/internal.h"
#include "engine/load/quantizing.h"

/* So that hours of work do not end in a folder that cannot be made. */
static bool try_output(const char *output, ud_error *error) {
    struct new_folder folder;
    const bool opened = new_folder_open(&folder, output, error);
    new_folder_close(&folder);
    return opened;
}

static struct checkpoint *open_quantizer(ud_engine *engine, ud_error *error) {
    const char *model = engine->settings.model_path;
    if (engine->files.gguf_path) {
        error_set(error, UD_ERR_UNSUPPORTED,
                  "%s is a GGUF model, which has no config.json to carry over; give the model as safetensors",
                  model);
        return NULL;
    }
    struct checkpoint *stored = model_files_open_checkpoint(&engine->files, &engine->config, error);
    if (!stored || !stored->method)
        return quantizing_open(engine->settings.quantization, &engine->config, stored, error);
    error_set(error, UD_ERR_INVALID, "%s is already quantized, as %s; give a model in BF16, F16 or F32",
              model, stored->method);
    checkpoint_close(stored);
    return NULL;
}

static void warn_of_limits(const ud_engine *engine, const struct checkpoint *quantizer) {
    const int block = quantizer_target(quantizer)->format.block;
    const struct tensor *tensor;
    for (size_t i = 0, rank; block && (tensor = quantizer_tensor(quantizer, i, &rank)); i++) {
        if (!tensor->quantization || tensor->columns % block == 0) continue;
        log_line(&engine->logger, LOG_WARNING,
                 "tensor %s has %zu columns, so its last block of %d is short; other tools may not read that",
                 tensor->name, tensor->columns, block);
        break;
    }
    size_t cursor = 0;
    if (engine->config.spare_layers && checkpoint_next_unused(quantizer, &cursor))
        log_line(&engine->logger, LOG_WARNING, "the layers that the model stores for drafting are left out");
}

static bool write_folder(const ud_engine *engine, const struct checkpoint *quantizer,
                         const struct save_request *request, ud_error *error) {
    const struct settings *settings = &engine->settings;
    char *model_folder =
        hub_locate(settings->model_path, HUB_CONFIG | HUB_NO_GGUF, &settings->hub, &engine->logger, error);
    struct new_folder folder = {0};
    const struct export_job job = {
        quantizer,    &folder,       model_folder,    engine->text.path, request->shard_bytes,
        engine->pool, request->stop, request->writing};
    warn_of_limits(engine, quantizer);
    const bool written = model_folder && new_folder_open(&folder, request->output, error) &&
                         export_weights(&job, error) && export_other_files(&job, error) &&
                         new_folder_publish(&folder, error);
    new_folder_close(&folder);
    free(model_folder);
    return written;
}

static bool save(ud_engine *engine, const struct save_request *request, ud_error *error) {
    const struct model_source source = {.config = &engine->config,
                                        .checkpoint = open_quantizer(engine, error),
                                        .logger = &engine->logger,
                                        .dtype = DTYPE_COUNT};
    const bool saved =
        source.checkpoint && (engine->model = model_plan(&source, error)) &&
        model_files_start_text(&engine->files, &engine->text, error) &&
        model_files_finish_text(&engine->files, &engine->text, error) &&
        (!file_exists(engine->text.path) ||
         FAIL(error, UD_ERR_UNSUPPORTED,
              "--tokenizer-path is a GGUF model; give a folder, whose files can be carried over")) &&
        quantizing_prepare(engine, source.checkpoint, request->calibrating, error) &&
        write_folder(engine, source.checkpoint, request, error);
    checkpoint_close(source.checkpoint);
    return saved;
}

bool engine_save_quantized(const struct settings *settings, const struct save_request *request,
                           ud_error *error) {
    ud_engine *engine = allocate_zeroed(1, sizeof *engine, "the engine", error);
    if (!engine) return false;
    engine->logger = settings_logger(settings);
    const bool saved =
        settings_copy(&engine->settings, settings, error) && try_output(request->output, error) &&
        (engine->pool = thread_pool_new(threads_setting(settings), error)) &&
        model_files_open(&engine->files, &engine->settings, &engine->logger, &engine->config, error) &&
        save(engine, request, error);
    ud_engine_close(engine);
    return saved;
}
