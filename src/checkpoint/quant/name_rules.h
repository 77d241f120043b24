/* The module names and Python patterns with which a quantization config picks layers. {0} is an empty set. */
#pragma once

#include <jansson.h>

#include "base/error.h"

enum { NO_RULE = -1 };

struct name_rules {
    json_t *names;
    struct name_pattern *patterns;
    size_t pattern_count, pattern_capacity;
};

/* Each stands for `value`, which is not negative. A pattern matches from a name's start, and must outlive the
 * set. */
bool name_rules_add_name(struct name_rules *rules, const char *name, int value, ud_error *error);
bool name_rules_add_pattern(struct name_rules *rules, const char *pattern, int value, ud_error *error);

/* Puts the patterns in the order of their texts. */
void name_rules_sort(struct name_rules *rules);

/* The value of exactly this name, or NO_RULE. */
int name_rules_find_name(const struct name_rules *rules, const char *name);

/* The same or else that of the first pattern that matches. */
bool name_rules_match(const struct name_rules *rules, const char *name, int *value, ud_error *error);

void name_rules_free(struct name_rules *rules);
