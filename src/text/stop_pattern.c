/* PCRE2's own match limit would not bound a search: it starts afresh at each place in the text, and does not
 * count what a repeat reads. So PCRE2 is asked to call back before each item of the pattern. */
#include "text/stop_pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_OPEN_MATCH_BYTES = 65536, /* an open match is read again for every token */
    MAX_HEAP_KIB = 8192,
    STEP_WORK = 16,
};

struct item_cost {
    uint32_t to_try, per_byte;
    uint32_t reach; /* how far it may read and then fail, which no later position would show */
};

struct stop_pattern {
    ud_text text;
    pcre2_code *code;
    struct item_cost costs[MAX_STOP_REGEX_BYTES + 1]; /* by place in the text */
};

static uint32_t read_info(const struct stop_pattern *pattern, uint32_t what) {
    uint32_t value = 0;
    pcre2_pattern_info(pattern->code, what, &value);
    return value;
}

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static uint32_t find_reach(const char *item, size_t length) {
    /* Back references and grapheme clusters have no length of their own. */
    if (item[0] == '\\' && length > 1 && (isdigit((uint8_t)item[1]) || strchr("gkX", item[1])))
        return UINT32_MAX;
    if (starts_with(item, "(?P=")) return UINT32_MAX;
    size_t reach = 1;
    for (size_t i = 1; i < length; i++)
        if (item[i] == '{') reach = MAX(reach, strtoul(item + i + 1, NULL, 10));
    return (uint32_t)MIN(reach, UINT32_MAX);
}

/* Returns 1 at a verb such as (*sr:...), whose work cannot be counted. */
static int price_item(pcre2_callout_enumerate_block *block, void *context) {
    struct stop_pattern *pattern = context;
    const char *item = pattern->text.data + block->pattern_position;
    struct item_cost *cost = &pattern->costs[block->pattern_position];
    /* Going back to an item copies the captures, and a class is searched member by member. */
    cost->to_try = STEP_WORK + read_info(pattern, PCRE2_INFO_CAPTURECOUNT);
    cost->per_byte = 1 + (uint32_t)block->next_item_length / 2;
    cost->reach = find_reach(item, block->next_item_length);
    /* Each alternative of a look-behind steps back before it is heard from. */
    if (starts_with(item, "(?<"))
        for (const char *bar = item; bar; bar = strchr(bar + 1, '|'))
            cost->to_try += read_info(pattern, PCRE2_INFO_MAXLOOKBEHIND);
    return starts_with(item, "(*");
}

static bool compile(struct stop_pattern *pattern, ud_error *error) {
    /* Unicode classes and \uXXXX are as in Python. */
    uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_ALT_BSUX | PCRE2_NEVER_BACKSLASH_C | PCRE2_AUTO_CALLOUT;
    const char *text = pattern->text.data;
    int status;
    PCRE2_SIZE offset;
    pattern->code = pcre2_compile((PCRE2_SPTR)text, pattern->text.length, options, &status, &offset, NULL);
    if (!pattern->code && status == PCRE2_ERROR_HEAP_FAILED) return FAIL_MEMORY(error, "a pattern");
    if (!pattern->code) {
        PCRE2_UCHAR reason[256];
        pcre2_get_error_message(status, reason, sizeof reason);
        return FAIL(error, UD_ERR_INVALID, "\"%s\" is not a valid pattern: %s at byte %zu", text,
                    (const char *)reason, offset);
    }
    return pcre2_callout_enumerate(pattern->code, price_item, pattern) == 0 ||
           FAIL(error, UD_ERR_INVALID, "\"%s\" is not a valid pattern: (*...) is not supported", text);
}

struct stop_pattern *stop_pattern_new(ud_text text, ud_error *error) {
    struct stop_pattern *pattern = calloc(1, sizeof *pattern);
    if (!pattern) {
        error_set(error, UD_ERR_MEMORY, "out of memory for a pattern");
        return NULL;
    }
    pattern->text = text;
    if (compile(pattern, error)) return pattern;
    stop_pattern_free(pattern);
    return NULL;
}

void stop_pattern_free(struct stop_pattern *pattern) {
    if (!pattern) return;
    pcre2_code_free(pattern->code);
    free(pattern);
}

struct meter {
    const struct stop_pattern *pattern;
    size_t *work;
    size_t position, per_byte; /* of the item before */
};

static int count_work(pcre2_callout_block *block, void *context) {
    struct meter *meter = context;
    const struct item_cost *cost = &meter->pattern->costs[block->pattern_position];
    size_t position = block->current_position;
    *meter->work += position > meter->position ? (position - meter->position) * meter->per_byte
                                               : meter->position - position;
    *meter->work += cost->to_try + MIN(cost->reach, block->subject_length - position) * cost->per_byte;
    meter->position = position;
    meter->per_byte = cost->per_byte;
    return *meter->work > MAX_PATTERN_WORK ? PCRE2_ERROR_MATCHLIMIT : 0;
}

/* Returns PCRE2's status. A soft partial match prefers a whole match in the text so far, so "\d+" stops at
 * the first token with a digit, as it does in SGLang. */
static int search(struct meter *meter, ud_text text, size_t from, struct stop_match *match) {
    pcre2_match_data *data = pcre2_match_data_create(1, NULL);
    pcre2_match_context *context = pcre2_match_context_create(NULL);
    int status = PCRE2_ERROR_NOMEMORY;
    if (data && context) {
        pcre2_set_callout(context, count_work, meter);
        pcre2_set_match_limit(context, MAX_PATTERN_WORK / STEP_WORK);
        pcre2_set_heap_limit(context, MAX_HEAP_KIB);
        status = pcre2_match(meter->pattern->code, (PCRE2_SPTR)text.data, text.length, from,
                             PCRE2_PARTIAL_SOFT | PCRE2_NO_UTF_CHECK, data, context);
    }
    *match = (struct stop_match){text.length, text.length, meter->pattern->text};
    if (status >= 0 || status == PCRE2_ERROR_PARTIAL) {
        const PCRE2_SIZE *offsets = pcre2_get_ovector_pointer(data);
        match->start = MAX(offsets[0], from);
        match->end = MAX(offsets[1], match->start);
    }
    pcre2_match_data_free(data);
    pcre2_match_context_free(context);
    return status;
}

enum text_status stop_pattern_find(const struct stop_pattern *pattern, ud_text text, size_t from,
                                   size_t *work, struct stop_match *match, ud_error *error) {
    int status = search(&(struct meter){pattern, work, from, 1}, text, from, match);
    if (status >= 0) return TEXT_STOPPED;
    if (status == PCRE2_ERROR_NOMEMORY)
        error_set(error, UD_ERR_MEMORY, "out of memory for \"%s\"", pattern->text.data);
    else if (status != PCRE2_ERROR_NOMATCH && status != PCRE2_ERROR_PARTIAL)
        error_set(error, UD_ERR_INVALID,
                  "\"%s\" takes too much work on this reply; avoid nested repeats, and start with fixed text",
                  pattern->text.data);
    else if (text.length - match->start > MAX_OPEN_MATCH_BYTES)
        error_set(error, UD_ERR_INVALID,
                  "a match of \"%s\" is still open after the limit of %d bytes; bound its repeats",
                  pattern->text.data, MAX_OPEN_MATCH_BYTES);
    else
        return TEXT_MORE;
    return TEXT_FAILED;
}
