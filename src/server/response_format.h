/* OpenAI's response_format, as one of a request's constraints. */
#pragma once

#include "server/fields.h"

/* Call it after the constraints' own fields are read, since only one may be given. `format` is an object, or
 * NULL. */
bool response_format_read(json_t *format, ud_request *request, struct field_store *store, ud_error *error);
