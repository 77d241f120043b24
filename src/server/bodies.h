/* The field tables that each route reads, from which /openapi.json is made. Each list ends with NULL, and is
 * defined beside its tables. What a route reads without a table is described in web/openapi.json. */
#pragma once

#include "server/fields.h"

/* route_generate.c */
extern const struct field *const generate_tables[];
extern const struct field *const sampling_params_tables[];

/* route_abort.c */
extern const struct field *const abort_tables[];

/* route_parse.c */
extern const struct field *const parse_function_call_tables[];
extern const struct field *const separate_reasoning_tables[];

/* route_openai.c */
extern const struct field *const completion_tables[];
extern const struct field *const chat_tables[];
extern const struct field *const stream_option_tables[];

/* conversation.c. Chat and /tokenize both read these. */
extern const struct field *const conversation_tables[];
