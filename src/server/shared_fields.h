/* The fields that /generate and the OpenAI routes spell alike. */
#pragma once

#include "server/fields.h"

#define REQUEST_FIELD(name, type, member) FIELD(ud_request, name, type, member)
#define REQUEST_PAIR(name, type, member, second) FIELD_PAIR(ud_request, name, type, member, second)

/* For a ud_request. /generate has them in sampling_params, the others at the top. */
extern const struct field shared_sampling_fields[];

/* At the top of every body. All are inert or refused. */
extern const struct field shared_extension_fields[];
