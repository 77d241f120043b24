/* What a wired model will ask of a device. */
#pragma once

#include "checkpoint/config.h"
#include "layers/loader.h"

/* `tied` says that the embedding is the head too. */
bool cases_of_model(struct case_list *list, const struct model_config *config, const struct loader *loader,
                    bool tied, ud_error *error);
