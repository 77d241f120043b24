#include "checkpoint/quant/name_rules.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"

enum { MAX_PATTERNS = 16384, MAX_MATCH_STEPS = 100000 };

#define RULES "the quantization config's names of layers"

struct name_pattern {
    const char *text;
    pcre2_code *code;
    int value;
};

bool name_rules_add_name(struct name_rules *rules, const char *name, int value, ud_error *error) {
    if (!rules->names) rules->names = json_object();
    return json_object_set_new(rules->names, name, json_integer(value)) == 0 || FAIL_MEMORY(error, RULES);
}

bool name_rules_add_pattern(struct name_rules *rules, const char *pattern, int value, ud_error *error) {
    if (rules->pattern_count == MAX_PATTERNS)
        return FAIL(error, UD_ERR_UNSUPPORTED, "a list of layers may have at most %d patterns; join some",
                    MAX_PATTERNS);
    if (!ARRAY_RESERVE(rules->patterns, rules->pattern_capacity, rules->pattern_count + 1))
        return FAIL_MEMORY(error, RULES);
    int problem;
    PCRE2_SIZE offset;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &problem, &offset, NULL);
    if (!code && problem == PCRE2_ERROR_HEAP_FAILED) return FAIL_MEMORY(error, RULES);
    if (!code) {
        PCRE2_UCHAR reason[128];
        pcre2_get_error_message(problem, reason, sizeof reason);
        return FAIL(error, UD_ERR_INVALID, "the pattern \"%.200s\" is not valid: %s; correct it", pattern,
                    (char *)reason);
    }
    rules->patterns[rules->pattern_count++] = (struct name_pattern){pattern, code, value};
    return true;
}

/* Of two equal patterns the later holds, as of two equal names. */
static int compare_patterns(const void *left, const void *right) {
    const struct name_pattern *a = left, *b = right;
    const int order = strcmp(a->text, b->text);
    return order ? order : b->value - a->value;
}

void name_rules_sort(struct name_rules *rules) {
    if (rules->pattern_count)
        qsort(rules->patterns, rules->pattern_count, sizeof *rules->patterns, compare_patterns);
}

int name_rules_find_name(const struct name_rules *rules, const char *name) {
    const json_t *value = json_object_get(rules->names, name);
    return value ? (int)json_integer_value(value) : NO_RULE;
}

bool name_rules_match(const struct name_rules *rules, const char *name, int *value, ud_error *error) {
    *value = name_rules_find_name(rules, name);
    if (*value != NO_RULE || !rules->pattern_count) return true;
    pcre2_match_data *data = pcre2_match_data_create(1, NULL);
    pcre2_match_context *context = pcre2_match_context_create(NULL);
    bool ok = (data && context) || FAIL_MEMORY(error, RULES);
    if (ok) pcre2_set_match_limit(context, MAX_MATCH_STEPS);
    for (size_t i = 0; ok && *value == NO_RULE && i < rules->pattern_count; i++) {
        const struct name_pattern *pattern = &rules->patterns[i];
        const int result =
            pcre2_match(pattern->code, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0, data, context);
        if (result >= 0)
            *value = pattern->value;
        else if (result == PCRE2_ERROR_NOMEMORY)
            ok = FAIL_MEMORY(error, RULES);
        else if (result != PCRE2_ERROR_NOMATCH)
            ok = FAIL(error, UD_ERR_INVALID,
                      "the pattern \"%.200s\" takes over %d steps to match; simplify it", pattern->text,
                      MAX_MATCH_STEPS);
    }
    pcre2_match_context_free(context);
    pcre2_match_data_free(data);
    return ok;
}

void name_rules_free(struct name_rules *rules) {
    for (size_t i = 0; i < rules->pattern_count; i++) pcre2_code_free(rules->patterns[i].code);
    free(rules->patterns);
    json_decref(rules->names);
    *rules = (struct name_rules){0};
}
