/* /parse_function_call and /separate_reasoning, which take apart a text that the client already has. */
#pragma once

#include "server/fields.h"
#include "server/routes.h"

body_handler route_parse_function_call, route_separate_reasoning;

/* As in bodies.h. */
extern const struct field *const parse_function_call_tables[];
extern const struct field *const separate_reasoning_tables[];
