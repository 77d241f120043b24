/* Looks for a stop set in a text that grows, without reading again what can no longer match. */
#pragma once

#include "text/text_stream.h"

struct stop_scan;

/* `stops` may be NULL. NULL when out of memory. */
struct stop_scan *stop_scan_new(const struct stop_set *stops);
void stop_scan_free(struct stop_scan *scan);

struct stop_match {
    size_t start, end;
    ud_text stop;
};

/* `text` is valid UTF-8, and extends that of the last call. With TEXT_STOPPED, `match` is the one that starts
 * first. With TEXT_MORE, `match->start` is the earliest place where one may yet start. */
enum text_status stop_scan_advance(struct stop_scan *scan, ud_text text, struct stop_match *match,
                                   ud_error *error);

/* For a text that has changed: starts again at `offset`, before which no match may start. */
void stop_scan_rewind(struct stop_scan *scan, size_t offset);
