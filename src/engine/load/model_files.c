#include "engine/load/model_files.h"

#include <malloc.h>
#include <stdlib.h>

#include "base/file.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/hub.h"
#include "checkpoint/vision/parts.h"

static bool format_is(const struct model_files *files, const char *format) {
    return strcmp(files->settings->load_format, format) == 0;
}

static char *locate(const struct model_files *files, const char *model, unsigned wanted, ud_error *error) {
    return hub_locate(model, wanted, &files->settings->hub, files->logger, error);
}

/* As in SGLang, either flag asks for GGUF. */
static unsigned allowed_formats(const struct model_files *files) {
    const char *scheme = files->settings->quantization;
    if (format_is(files, "gguf") || (scheme && strcmp(scheme, "gguf") == 0)) return HUB_ONLY_GGUF;
    return format_is(files, "safetensors") ? HUB_NO_GGUF : format_is(files, "dummy") ? 0 : HUB_WEIGHTS_LATER;
}

bool model_files_open(struct model_files *files, const struct settings *settings, const struct logger *logger,
                      struct model_config *config, ud_error *error) {
    *files = (struct model_files){.settings = settings, .logger = logger};
    json_t *overrides = settings->json_model_override_args;
    char *path = locate(files, settings->model_path, HUB_CONFIG | allowed_formats(files), error);
    if (!path) return false;
    const enum path_kind kind = path_examine(path, error);
    if (kind != PATH_FILE) {
        const bool read = kind != PATH_UNKNOWN && model_config_load(config, path, overrides, logger, error);
        free(path);
        return read;
    }
    files->gguf_path = path;
    return (files->gguf = gguf_open(path, error)) &&
           gguf_read_config(files->gguf, config, overrides, logger, error);
}

void model_files_close(struct model_files *files) {
    gguf_close(files->gguf);
    free(files->gguf_path);
    *files = (struct model_files){0};
}

struct checkpoint *model_files_open_checkpoint(struct model_files *files, const struct model_config *config,
                                               ud_error *error) {
    if (format_is(files, "dummy"))
        return checkpoint_decoder_part(checkpoint_open_dummy(config->dtype, error), &config->vision, error);
    if (files->gguf) {
        struct gguf *gguf = files->gguf;
        files->gguf = NULL;
        return gguf_into_checkpoint(gguf, error);
    }
    char *folder = locate(files, files->settings->model_path, HUB_CONFIG | HUB_WEIGHTS | HUB_NO_GGUF, error);
    struct checkpoint *checkpoint = folder ? checkpoint_open(folder, error) : NULL;
    free(folder);
    return checkpoint_decoder_part(checkpoint, &config->vision, error);
}

bool model_files_start_text(const struct model_files *files, struct model_text *text, ud_error *error) {
    const struct settings *settings = files->settings;
    if (settings->tokenizer_path)
        text->path = locate(files, settings->tokenizer_path, HUB_TOKENIZER, error);
    else if (!files->gguf_path)
        text->path = locate(files, settings->model_path, HUB_TOKENIZER | HUB_NO_GGUF, error);
    else if (!(text->path = strdup(files->gguf_path)))
        error_set_memory(error, "a path");
    text->template_choice = settings->chat_template;
    return text->path && model_text_start_loading(text, error);
}

bool model_files_finish_text(const struct model_files *files, struct model_text *text, ud_error *error) {
    const struct settings *settings = files->settings;
    model_text_await(text);
    malloc_trim(0); /* the tokenizer's JSON was many times its own size */

    const bool may_lack_tokenizer = format_is(files, "dummy") && !settings->tokenizer_path &&
                                    text->tokenizer_error.status == UD_ERR_NOT_FOUND;
    /* A model serves without chat if its template is at fault, but not if the machine is. */
    const ud_status cause = text->template_error.status;
    const bool needs_template = settings->chat_template || cause == UD_ERR_MEMORY || cause == UD_ERR_IO;
    const ud_error *fatal = !text->tokenizer && !may_lack_tokenizer ? &text->tokenizer_error
                            : !text->template && needs_template     ? &text->template_error
                                                                    : NULL;
    if (fatal) *error = *fatal;
    if (!fatal && !text->template && cause != UD_ERR_NOT_FOUND)
        log_line(files->logger, LOG_WARNING, "chat requests will be refused: %s",
                 text->template_error.message);
    return !fatal;
}
