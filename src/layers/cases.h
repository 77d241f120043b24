/* What a wired model, or a rank's share of one, will ask of a device. */
#pragma once

#include "layers/pass.h"

/* `tied` says that the embedding is the head too. */
bool cases_of_model(struct case_list *list, const struct pass *pass, const struct loader *loader, bool tied,
                    ud_error *error);
