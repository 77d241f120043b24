/* The fields that /generate and the OpenAI routes spell alike. */
#pragma once

#include "server/fields.h"

#define REQUEST_FIELD(name, type, member) FIELD(ud_request, name, type, member)
#define REQUEST_PAIR(name, type, member, second) FIELD_PAIR(ud_request, name, type, member, second)

/* For a ud_request. /generate has them in sampling_params, the others at the top. */
extern const struct field shared_sampling_fields[];

/* For a ud_request too, but at the top of every body. */
extern const struct field shared_top_fields[];
