#include "text/stop_scan.h"

#include <stdlib.h>

#include "base/utf8.h"
#include "text/stop_pattern.h"

struct stop_string {
    struct buffer text;
    uint16_t *borders; /* [n]: the longest proper prefix of the first n bytes that is also their suffix */
};

struct stop_regex {
    struct buffer text;
    struct stop_pattern *compiled;
};

struct stop_set {
    struct stop_string strings[MAX_STOPS];
    struct stop_regex patterns[MAX_STOP_REGEXES];
    size_t string_count, pattern_count;
};

struct stop_scan {
    const struct stop_set *stops;
    size_t scanned;
    uint16_t prefix_lengths[MAX_STOPS];   /* how much of each string the text ends in */
    size_t open_starts[MAX_STOP_REGEXES]; /* where each pattern may first match */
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

static bool prepare_pattern(struct stop_regex *pattern, ud_text text, ud_error *error) {
    if (!copy_stop(&pattern->text, text, MAX_STOP_REGEX_BYTES, error)) return false;
    pattern->compiled = stop_pattern_new((ud_text){pattern->text.data, text.length}, error);
    return pattern->compiled != NULL;
}

static bool check_count(const char *field, size_t count, size_t most, ud_error *error) {
    return count <= most ||
           FAIL(error, UD_ERR_INVALID, "%s has %zu entries, and may have at most %zu", field, count, most);
}

struct stop_set *stop_set_new(const ud_text *strings, size_t string_count, const ud_text *patterns,
                              size_t pattern_count, ud_error *error) {
    if (!check_count("stop", string_count, MAX_STOPS, error) ||
        !check_count("stop_regex", pattern_count, MAX_STOP_REGEXES, error))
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
        stop_pattern_free(stops->patterns[i].compiled);
    }
    free(stops);
}

/* ---- Scanning ---- */

struct stop_scan *stop_scan_new(const struct stop_set *stops) {
    static const struct stop_set none;
    struct stop_scan *scan = calloc(1, sizeof *scan);
    if (scan) scan->stops = stops ? stops : &none;
    return scan;
}

void stop_scan_free(struct stop_scan *scan) {
    free(scan);
}

void stop_scan_rewind(struct stop_scan *scan, size_t offset) {
    scan->scanned = offset;
    for (size_t i = 0; i < scan->stops->string_count; i++) scan->prefix_lengths[i] = 0;
    for (size_t i = 0; i < scan->stops->pattern_count; i++) scan->open_starts[i] = offset;
}

/* Like stop_scan_advance, for one string. */
static enum text_status scan_string(struct stop_scan *scan, size_t index, ud_text text,
                                    struct stop_match *match) {
    const struct stop_string *string = &scan->stops->strings[index];
    size_t length = scan->prefix_lengths[index], at = scan->scanned;
    while (at < text.length && length < string->text.length)
        length = extend_prefix(string, length, text.data[at++]);
    scan->prefix_lengths[index] = (uint16_t)length;
    *match = (struct stop_match){at - length, at, {string->text.data, string->text.length}};
    return length == string->text.length ? TEXT_STOPPED : TEXT_MORE;
}

static enum text_status scan_pattern(struct stop_scan *scan, size_t index, ud_text text, size_t *work,
                                     struct stop_match *match, ud_error *error) {
    enum text_status status = stop_pattern_find(scan->stops->patterns[index].compiled, text,
                                                scan->open_starts[index], work, match, error);
    if (status == TEXT_FAILED) error_prefix(error, "stop_regex[%zu]", index);
    scan->open_starts[index] = match->start;
    return status;
}

enum text_status stop_scan_advance(struct stop_scan *scan, ud_text text, struct stop_match *match,
                                   ud_error *error) {
    const struct stop_set *stops = scan->stops;
    enum text_status status = TEXT_MORE;
    *match = (struct stop_match){.start = text.length, .end = text.length};
    size_t work = 0;
    for (size_t i = 0; i < stops->string_count + stops->pattern_count; i++) {
        struct stop_match next;
        enum text_status result =
            i < stops->string_count ? scan_string(scan, i, text, &next)
                                    : scan_pattern(scan, i - stops->string_count, text, &work, &next, error);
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
