/* Finds and opens the parts of the model that the settings name, whether it is a folder or a GGUF file. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"
#include "engine/load/model_text.h"
#include "settings/settings.h"

struct model_files {
    const struct settings *settings;
    const struct logger *logger;
    char *gguf_path;   /* NULL for a folder */
    struct gguf *gguf; /* until the checkpoint takes it over */
};

/* Finds the model and reads its config. A folder's weights and tokenizer are downloaded only when they are
 * opened. model_files_close is safe either way, and on zeroed files. */
bool model_files_open(struct model_files *files, const struct settings *settings, const struct logger *logger,
                      struct model_config *config, ud_error *error);
void model_files_close(struct model_files *files);

/* Once only. */
struct checkpoint *model_files_open_checkpoint(struct model_files *files, const struct model_config *config,
                                               ud_error *error);

bool model_files_start_text(const struct model_files *files, struct model_text *text, ud_error *error);

/* A model serves without a chat template, and a dummy without a tokenizer, unless a flag asked for one. */
bool model_files_finish_text(const struct model_files *files, struct model_text *text, ud_error *error);
