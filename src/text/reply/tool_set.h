/* What a parser needs to know of a request's tools: their names, and the JSON types of their parameters. It
 * shares nothing with the request, and never changes. */
#pragma once

#include <jansson.h>

#include "base/error.h"

enum { MAX_TOOLS = 4096, MAX_TOOL_NAME_BYTES = 256 };

enum parameter_kind {
    PARAMETER_STRING = 1,
    PARAMETER_INTEGER = 2,
    PARAMETER_FRACTION = 4,
    PARAMETER_BOOLEAN = 8,
    PARAMETER_NULL = 16,
    PARAMETER_ARRAY = 32,
    PARAMETER_OBJECT = 64,
    PARAMETER_ANY = 127,
};

/* Checks OpenAI's list of tools, and gives an object with a member for each. An error begins with "tools". */
json_t *tool_set_new(const json_t *tools, ud_error *error);

/* NULL if the set has no such tool. */
const json_t *tool_set_find(const json_t *set, ud_text name);

/* The parameter_kinds that a parameter's schema allows. */
unsigned tool_parameter_kinds(const json_t *tool, ud_text key);

/* Of an item of a list that tool_set_new has checked. */
json_t *tool_field(const json_t *item, const char *name);

static inline ud_text text_of_json(const json_t *string) {
    return (ud_text){json_is_string(string) ? json_string_value(string) : "", json_string_length(string)};
}
