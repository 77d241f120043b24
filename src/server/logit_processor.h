/* SGLang's clients name a logit processor with a pickle, which SGLang runs. Here it is only compared with the
 * bytes that name the one processor that is built in. */
#pragma once

#include "server/fields.h"
#include "settings/settings.h"

/* Applies custom_logit_processor with its custom_params to a request. Either may be NULL. */
bool logit_processor_read(const struct settings *settings, const json_t *processor, const json_t *params,
                          ud_request *request, struct field_store *store, ud_error *error);
