/* Finds and opens the draft model that the settings name, and checks that it suits its target. */
#pragma once

#include "engine/load/model_files.h"
#include "models/model.h"

struct draft_files {
    struct settings settings; /* as if the draft were the model; they borrow from the engine's */
    struct model_files files;
    struct model_config config;
    struct checkpoint *checkpoint;

    /* Of an EAGLE head. */
    char *head_path;
    json_t *head_object; /* its config.json */
    struct eagle_config eagle;
};

/* Reads the draft's config, if there is a draft. draft_files_close is safe either way. */
bool draft_files_open(struct draft_files *draft, const struct settings *settings, const struct logger *logger,
                      ud_error *error);

/* Opens the weights. The result borrows the files' configs. */
struct model *draft_files_plan(struct draft_files *draft, struct model *target,
                               const struct model_config *target_config, ud_error *error);

/* Refuses a draft to which the target's token ids mean something else. It awaits the target's tokenizer. */
bool draft_files_check_text(const struct draft_files *draft, const struct model_config *target,
                            struct model_text *target_text, ud_error *error);

/* Once they are loaded. */
void draft_files_close_weights(struct draft_files *draft);
void draft_files_close(struct draft_files *draft);
