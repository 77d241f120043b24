/* A marker is a string that a model writes around its thoughts or calls. One spelling serves to recognize it
 * and to write it. Whitespace in a marker is written as it stands, and matches any amount or none. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

#define MARK_NAME "\1" /* a tool's name */
#define MARK_ANY "\2"  /* the rest of the line, up to what the marker goes on with */
#define MARK_GAP "\3"  /* whitespace that is allowed, but not written */

/* No match looks further, which keeps the cost of a reply linear and bounds what a stream holds back. */
enum { MAX_MARKER_BYTES = 512 };

/* MARKER_MAYBE: the text ends too soon to tell. The other two hold however it goes on. */
enum marker_verdict { MARKER_NO, MARKER_MAYBE, MARKER_YES };

struct marker_match {
    size_t length;
    ud_text capture; /* what the first MARK_NAME or MARK_ANY stands for */
};

/* Matches at the start of `text`. Whitespace that ends the marker is left unread. */
enum marker_verdict marker_match(const char *marker, ud_text text, struct marker_match *match);

void marker_write(const char *marker, ud_text name, struct buffer *out);

/* The marker's start, up to the first place where its spelling may vary. */
ud_text marker_head(const char *marker);

static inline bool marker_is_space(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

/* Whether MARK_NAME takes this byte. */
bool marker_is_name_byte(char byte);
