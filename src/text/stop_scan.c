#include "text/stop_scan.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"

/* A pattern is tried again from where its open match starts, so these bound the cost of a token. Work is
 * counted, not timed, so that a request fails on every machine or on none. */
enum {
    MAX_OPEN_MATCH_BYTES = 65536,
    MAX_WORK = 1 << 23, /* in bytes read, by all patterns together: a few milliseconds */
    STEP_WORK = 16,     /* for each item of a pattern that is tried */
    MAX_HEAP_KIB = 32768,
};

struct stop_string {
    struct buffer text;
    uint16_t *borders; /* [n]: the longest proper prefix of the first n bytes that is also their suffix */
};

struct stop_pattern {
    struct buffer text;
    pcre2_code *code;
    bool has_backreference;
};

struct stop_set {
    struct stop_string strings[MAX_STOPS];
    struct stop_pattern patterns[MAX_STOPS];
    size_t string_count, pattern_count;
};

struct stop_scan {
    const struct stop_set *stops;
    size_t scanned;
    size_t prefix_lengths[MAX_STOPS]; /* how much of each string the text ends in */
    size_t open_starts[MAX_STOPS];    /* where each pattern may first match */

    pcre2_match_data *data;
    pcre2_match_context *context;
    const struct stop_pattern *pattern; /* the one being run */
    size_t work, position;
};

/* A step of Knuth, Morris and Pratt's search. */
static size_t extend_prefix(const struct stop_string *string, size_t length, char byte) {
    while (length > 0 && string->text.data[length] != byte) length = string->borders[length];
    return length + (string->text.data[length] == byte);
}

/* ---- The set ---- */

static bool copy_stop(struct buffer *copy, ud_text text, size_t max_bytes, ud_error *error) {
    if (text.length == 0 || text.length > max_bytes)
        return FAIL(error, UD_ERR_INVALID, "it has %zu bytes, and must have from 1 to %zu", text.length,
                    max_bytes);
    if (!utf8_is_valid(text.data, text.length)) return FAIL(error, UD_ERR_INVALID, "it is not valid UTF-8");
    buffer_append(copy, text.data, text.length);
    return !copy->failed || FAIL_MEMORY(error, "a copy");
}

static bool prepare_string(struct stop_string *string, ud_text text, ud_error *error) {
    if (!copy_stop(&string->text, text, MAX_STOP_BYTES, error)) return false;
    string->borders = calloc(text.length + 1, sizeof *string->borders);
    if (!string->borders) return FAIL_MEMORY(error, "a copy");
    for (size_t i = 1; i < text.length; i++)
        string->borders[i + 1] = (uint16_t)extend_prefix(string, string->borders[i], text.data[i]);
    return true;
}

static bool prepare_pattern(struct stop_pattern *pattern, ud_text text, ud_error *error) {
    if (!copy_stop(&pattern->text, text, MAX_STOP_REGEX_BYTES, error)) return false;
    /* Unicode classes and \uXXXX are as in Python. */
    uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_ALT_BSUX | PCRE2_NEVER_BACKSLASH_C | PCRE2_AUTO_CALLOUT;
    int status;
    PCRE2_SIZE offset;
    pattern->code = pcre2_compile((PCRE2_SPTR)text.data, text.length, options, &status, &offset, NULL);
    if (!pattern->code) {
        PCRE2_UCHAR reason[256];
        pcre2_get_error_message(status, reason, sizeof reason);
        return FAIL(error, UD_ERR_INVALID, "\"%s\" is not a valid pattern: %s at byte %zu",
                    pattern->text.data, (const char *)reason, offset);
    }
    uint32_t highest;
    pcre2_pattern_info(pattern->code, PCRE2_INFO_BACKREFMAX, &highest);
    pattern->has_backreference = highest > 0;
    return true;
}

static bool check_count(const char *field, size_t count, ud_error *error) {
    return count <= MAX_STOPS || FAIL(error, UD_ERR_INVALID, "%s has %zu entries, and may have at most %d",
                                      field, count, MAX_STOPS);
}

struct stop_set *stop_set_new(const ud_text *strings, size_t string_count, const ud_text *patterns,
                              size_t pattern_count, ud_error *error) {
    if (!check_count("stop", string_count, error) || !check_count("stop_regex", pattern_count, error))
        return NULL;
    struct stop_set *stops = calloc(1, sizeof *stops);
    bool ok = stops || FAIL(error, UD_ERR_MEMORY, "stop: out of memory");
    for (size_t i = 0; ok && i < string_count; i++)
        ok = prepare_string(&stops->strings[stops->string_count++], strings[i], error) ||
             FAIL_IN(error, "stop[%zu]", i);
    for (size_t i = 0; ok && i < pattern_count; i++)
        ok = prepare_pattern(&stops->patterns[stops->pattern_count++], patterns[i], error) ||
             FAIL_IN(error, "stop_regex[%zu]", i);
    if (ok) return stops;
    stop_set_free(stops);
    return NULL;
}

void stop_set_free(struct stop_set *stops) {
    if (!stops) return;
    for (size_t i = 0; i < stops->string_count; i++) {
        buffer_free(&stops->strings[i].text);
        free(stops->strings[i].borders);
    }
    for (size_t i = 0; i < stops->pattern_count; i++) {
        buffer_free(&stops->patterns[i].text);
        pcre2_code_free(stops->patterns[i].code);
    }
    free(stops);
}

/* ---- Counting a pattern's work ---- */

/* How far an item may read and then fail, which no later position would show. */
static size_t hidden_reach(const struct stop_pattern *pattern, const char *item, size_t length) {
    if (length < 2) return 0;
    bool is_reference = item[0] == '\\' ? isdigit((uint8_t)item[1]) || item[1] == 'g' || item[1] == 'k'
                                        : strncmp(item, "(?P=", 4) == 0;
    if ((is_reference && pattern->has_backreference) || strncmp(item, "\\X", 2) == 0) return SIZE_MAX;
    size_t reach = 0;
    for (size_t i = 1; i < length; i++)
        if (item[i] == '{') reach = MAX(reach, strtoul(item + i + 1, NULL, 10));
    return reach;
}

/* PCRE2 calls this before each item. Its own match limit would not do: that starts afresh at each place in
 * the text, and does not count what a repeat reads. */
static int count_work(pcre2_callout_block *block, void *context) {
    struct stop_scan *scan = context;
    size_t position = block->current_position;
    size_t reach = hidden_reach(scan->pattern, scan->pattern->text.data + block->pattern_position,
                                block->next_item_length);
    scan->work += STEP_WORK +
                  (position > scan->position ? position - scan->position : scan->position - position) +
                  MIN(reach, block->subject_length - position);
    scan->position = position;
    return scan->work > MAX_WORK ? PCRE2_ERROR_MATCHLIMIT : 0;
}

/* ---- Scanning ---- */

struct stop_scan *stop_scan_new(const struct stop_set *stops) {
    static const struct stop_set none;
    struct stop_scan *scan = calloc(1, sizeof *scan);
    if (!scan) return NULL;
    scan->stops = stops ? stops : &none;
    if (scan->stops->pattern_count == 0) return scan;

    scan->data = pcre2_match_data_create(1, NULL);
    scan->context = pcre2_match_context_create(NULL);
    if (!scan->data || !scan->context) {
        stop_scan_free(scan);
        return NULL;
    }
    pcre2_set_callout(scan->context, count_work, scan);
    pcre2_set_match_limit(scan->context, MAX_WORK / STEP_WORK);
    pcre2_set_heap_limit(scan->context, MAX_HEAP_KIB);
    return scan;
}

void stop_scan_free(struct stop_scan *scan) {
    if (!scan) return;
    pcre2_match_data_free(scan->data);
    pcre2_match_context_free(scan->context);
    free(scan);
}

void stop_scan_rewind(struct stop_scan *scan, size_t offset) {
    scan->scanned = offset;
    for (size_t i = 0; i < MAX_STOPS; i++) {
        scan->prefix_lengths[i] = 0;
        scan->open_starts[i] = offset;
    }
}

/* Like stop_scan_advance, for one string. */
static enum text_status scan_string(struct stop_scan *scan, size_t index, ud_text text,
                                    struct stop_match *match) {
    const struct stop_string *string = &scan->stops->strings[index];
    size_t length = scan->prefix_lengths[index], at = scan->scanned;
    while (at < text.length && length < string->text.length)
        length = extend_prefix(string, length, text.data[at++]);
    scan->prefix_lengths[index] = length;
    *match = (struct stop_match){at - length, at, {string->text.data, string->text.length}};
    return length == string->text.length ? TEXT_STOPPED : TEXT_MORE;
}

/* Like stop_scan_advance, for one pattern. A soft partial match prefers a whole match in the text so far, so
 * "\d+" stops at the first token with a digit, as it does in SGLang. */
static enum text_status scan_pattern(struct stop_scan *scan, size_t index, ud_text text,
                                     struct stop_match *match, ud_error *error) {
    const struct stop_pattern *pattern = scan->pattern = &scan->stops->patterns[index];
    size_t from = scan->position = scan->open_starts[index];
    int status = pcre2_match(pattern->code, (PCRE2_SPTR)text.data, text.length, from,
                             PCRE2_PARTIAL_SOFT | PCRE2_NO_UTF_CHECK, scan->data, scan->context);
    if (status < PCRE2_ERROR_PARTIAL) {
        bool is_memory = status == PCRE2_ERROR_NOMEMORY;
        error_set(error, is_memory ? UD_ERR_MEMORY : UD_ERR_INVALID, "stop_regex[%zu]: \"%s\" %s", index,
                  pattern->text.data,
                  is_memory
                      ? "ran out of memory"
                      : "takes too much work on this reply; avoid nested repeats, and start with fixed text");
        return TEXT_FAILED;
    }

    const PCRE2_SIZE *offsets = pcre2_get_ovector_pointer(scan->data);
    size_t start = status == PCRE2_ERROR_NOMATCH ? text.length : MAX(offsets[0], from);
    *match = (struct stop_match){start,
                                 status >= 0 ? MAX(offsets[1], start) : text.length,
                                 {pattern->text.data, pattern->text.length}};
    scan->open_starts[index] = start;
    if (status >= 0) return TEXT_STOPPED;
    if (text.length - start <= MAX_OPEN_MATCH_BYTES) return TEXT_MORE;
    error_set(
        error, UD_ERR_INVALID,
        "stop_regex[%zu]: a match of \"%s\" is still open after the limit of %d bytes; bound its repeats",
        index, pattern->text.data, MAX_OPEN_MATCH_BYTES);
    return TEXT_FAILED;
}

enum text_status stop_scan_advance(struct stop_scan *scan, ud_text text, struct stop_match *match,
                                   ud_error *error) {
    const struct stop_set *stops = scan->stops;
    enum text_status status = TEXT_MORE;
    *match = (struct stop_match){.start = text.length, .end = text.length};
    scan->work = 0;
    for (size_t i = 0; i < stops->string_count + stops->pattern_count; i++) {
        struct stop_match next;
        enum text_status result = i < stops->string_count
                                      ? scan_string(scan, i, text, &next)
                                      : scan_pattern(scan, i - stops->string_count, text, &next, error);
        if (result == TEXT_FAILED) return result;
        bool is_earlier = next.start < match->start || (next.start == match->start && next.end < match->end);
        if (result == status ? is_earlier : result == TEXT_STOPPED) {
            *match = next;
            status = result;
        }
    }
    scan->scanned = text.length;
    return status;
}
