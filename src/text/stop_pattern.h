/* A request's regular expression, run with a bound on its work. Work is counted, not timed, so that a request
 * fails on every machine or on none. */
#pragma once

#include "text/stop_scan.h"

/* What all of a stream's patterns may spend on one token: some milliseconds. A unit is about a byte read. */
enum { MAX_PATTERN_WORK = 1 << 22 };

struct stop_pattern;

/* `text` is UTF-8 of at most MAX_STOP_REGEX_BYTES with a NUL after it, and must outlive the pattern. */
struct stop_pattern *stop_pattern_new(ud_text text, ud_error *error);
void stop_pattern_free(struct stop_pattern *pattern);

/* Like stop_scan_advance, for matches that start at `from` or later. Adds to `*work`. */
enum text_status stop_pattern_find(const struct stop_pattern *pattern, ud_text text, size_t from,
                                   size_t *work, struct stop_match *match, ud_error *error);
