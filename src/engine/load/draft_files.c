#include "engine/load/draft_files.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/json_file.h"
#include "checkpoint/hub.h"
#include "engine/load/device_flags.h"
#include "engine/load/quantizing.h"
#include "settings/speculation.h"

#define THE_DRAFT "the draft model"
#define USE_SAME_TOKENIZER "use a draft with the target's tokenizer"

/* Models of one family differ in a few added tokens, and in how far they pad their embeddings. */
enum { MAX_ADDED_TOKENS = 128, MAX_PADDING = 512 };

static struct settings settings_of_draft(const struct settings *target) {
    const struct speculation_settings *given = &target->speculation;
    struct settings draft = *target;
    draft.model_path = given->model_path;
    draft.hub.revision = given->revision;
    /* SGLang needs this word, as its drafts inherit the target's scheme. */
    draft.quantization =
        given->quantization && strcmp(given->quantization, "unquant") == 0 ? NULL : given->quantization;
    draft.load_format = given->load_format                          ? given->load_format
                        : strcmp(target->load_format, "dummy") == 0 ? "dummy"
                                                                    : "auto";
    draft.tokenizer_path = draft.chat_template = NULL;
    draft.json_model_override_args = NULL;
    return draft;
}

/* A head's config means little without its tensors, so it is only fetched for now. */
static bool open_head(struct draft_files *draft, const struct logger *logger, ud_error *error) {
    const struct settings *settings = &draft->settings;
    draft->files = (struct model_files){.settings = settings, .logger = logger};
    char *folder = hub_locate(settings->model_path, HUB_CONFIG, &settings->hub, logger, error);
    if (!folder) return false;
    const bool is_folder = !file_exists(folder) && strcmp(settings->load_format, "gguf") != 0;
    draft->head_path = path_join(folder, "config.json");
    free(folder);
    if (!is_folder)
        return FAIL(error, UD_ERR_UNSUPPORTED,
                    "EAGLE heads are not read from GGUF; give the head's safetensors or pytorch_model.bin "
                    "release, or use --speculative-algorithm STANDALONE for an ordinary model");
    if (!draft->head_path) return FAIL_MEMORY(error, "a path");
    return (draft->head_object = json_file_load(draft->head_path, error)) != NULL;
}

bool draft_files_open(struct draft_files *draft, const struct settings *settings, const struct logger *logger,
                      ud_error *error) {
    const struct draft_shape shape = speculation_shape(settings);
    *draft = (struct draft_files){0};
    if (!draft_has_model(shape)) return true;
    draft->settings = settings_of_draft(settings);
    const bool opened =
        quantizing_check_name(draft->settings.quantization, error) &&
        (shape.algorithm == DRAFT_STANDALONE
             ? model_files_open(&draft->files, &draft->settings, logger, &draft->config, error)
             : open_head(draft, logger, error));
    return opened || FAIL_IN(error, THE_DRAFT);
}

static bool open_weights(struct draft_files *draft, const struct model_config *target, ud_error *error) {
    /* A dummy head takes the target's type. */
    draft->checkpoint =
        model_files_open_checkpoint(&draft->files, draft->head_object ? target : &draft->config, error);
    if (draft->head_object) {
        draft->checkpoint = eagle_rename(draft->checkpoint, error);
        const bool third = speculation_shape(&draft->settings).algorithm == DRAFT_EAGLE3;
        const struct eagle_source source = {
            draft->head_object, draft->head_path, draft->checkpoint, third, target, draft->files.logger};
        if (!draft->checkpoint || !eagle_config_read(&draft->eagle, &draft->config, &source, error))
            return false;
    }
    draft->checkpoint =
        quantizing_open(draft->settings.quantization, &draft->config, draft->checkpoint, error);
    return draft->checkpoint != NULL;
}

struct model *draft_files_plan(struct draft_files *draft, struct model *target,
                               const struct model_config *target_config, ud_error *error) {
    struct model *model = NULL;
    if (open_weights(draft, target_config, error)) {
        const struct model_source source = {&draft->config, draft->checkpoint, draft->files.logger,
                                            dtype_setting(draft->settings.dtype)};
        model = model_plan_draft(&source, draft->head_object ? &draft->eagle : NULL, target, error);
    }
    if (!model) error_prefix(error, THE_DRAFT);
    return model;
}

/* Fine-tunes rename the special tokens that their base model had reserved, so only the others count. */
static ud_text ordinary_token(const struct tokenizer *tokenizer, int32_t id) {
    return tokenizer_is_special(tokenizer, id) ? (ud_text){"", 0} : tokenizer_token_bytes(tokenizer, id);
}

static bool compare_tokens(const struct tokenizer *draft, const struct tokenizer *target, ud_error *error) {
    const int32_t draft_size = tokenizer_vocab_size(draft), target_size = tokenizer_vocab_size(target);
    int unmatched = 0;
    for (int32_t id = 0; id < MAX(draft_size, target_size); id++) {
        const ud_text ours = ordinary_token(draft, id), theirs = ordinary_token(target, id);
        if (!ours.length || !theirs.length)
            unmatched += ours.length != theirs.length;
        else if (ours.length != theirs.length || memcmp(ours.data, theirs.data, ours.length) != 0)
            return FAIL(
                error, UD_ERR_INVALID,
                "its tokenizer has %d tokens and the target's %d, and token %d is \"%.*s\" in its own "
                "but \"%.*s\" in the target's; " USE_SAME_TOKENIZER,
                draft_size, target_size, id, (int)MIN(ours.length, 64), ours.data,
                (int)MIN(theirs.length, 64), theirs.data);
    }
    return unmatched <= MAX_ADDED_TOKENS ||
           FAIL(
               error, UD_ERR_INVALID,
               "its tokenizer has %d tokens and the target's %d, and %d are in only one; " USE_SAME_TOKENIZER,
               draft_size, target_size, unmatched);
}

static bool compare_sizes(int draft, int target, ud_error *error) {
    return abs(draft - target) <= MAX_PADDING ||
           FAIL(error, UD_ERR_INVALID, "its vocab_size is %d, but the target's is %d; " USE_SAME_TOKENIZER,
                draft, target);
}

bool draft_files_check_text(const struct draft_files *draft, const struct model_config *target,
                            struct model_text *target_text, ud_error *error) {
    struct model_text text = {0};
    bool suits = model_files_start_text(&draft->files, &text, error);
    model_text_await(&text);
    model_text_await(target_text);
    if (suits && !text.tokenizer && text.tokenizer_error.status != UD_ERR_NOT_FOUND) {
        *error = text.tokenizer_error;
        suits = false;
    }
    suits = suits && (text.tokenizer && target_text->tokenizer
                          ? compare_tokens(text.tokenizer, target_text->tokenizer, error)
                          : compare_sizes(draft->config.vocab_size, target->vocab_size, error));
    model_text_free(&text);
    return suits || FAIL_IN(error, THE_DRAFT);
}

void draft_files_close_weights(struct draft_files *draft) {
    checkpoint_close(draft->checkpoint);
    draft->checkpoint = NULL;
}

void draft_files_close(struct draft_files *draft) {
    draft_files_close_weights(draft);
    model_files_close(&draft->files);
    model_config_free(&draft->config);
    eagle_config_free(&draft->eagle);
    json_decref(draft->head_object);
    free(draft->head_path);
}
