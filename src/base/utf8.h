#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define UTF8_REPLACEMENT "\xEF\xBF\xBD"

enum { UTF8_INVALID = -1, UTF8_INCOMPLETE = -2 };

/* Decodes the character at the start of `text` (length > 0) and returns the bytes it takes. `*code` is
 * UTF8_INCOMPLETE if the text ends inside a character, or UTF8_INVALID; the result is then the length of the
 * longest valid prefix, at least 1, which is the unit that Python and Rust replace with U+FFFD. */
size_t utf8_decode(const char *text, size_t length, int32_t *code);

/* Writes a code point and returns its length. */
size_t utf8_encode(int32_t code, char out[4]);

bool utf8_is_valid(const char *text, size_t length);

/* Overwrites control characters and broken sequences with '?', for messages that quote users' text. */
void utf8_make_printable(char *text);
