/* Parses a client's JSON, within limits, and says in which field it goes wrong. */
#pragma once

#include <jansson.h>

#include "base/error.h"

/* The text must hold one object. `what` names it in messages. Its values are taken off `*values_left`. */
json_t *json_input_parse(const char *text, size_t length, const char *what, size_t *values_left,
                         ud_error *error);
