/* Python's operations on strings. Parts of markup are markup too. */
#pragma once

#include "text/jinja/value.h"

#define JINJA_NOT_FOUND SIZE_MAX

enum { SIDE_START = 1, SIDE_END = 2, SIDE_BOTH = SIDE_START | SIDE_END };

/* ---- string_ops.c ---- */

struct value jinja_string_of(struct run *run, struct value value);

/* By characters, and by bytes. */
struct value jinja_substring(struct run *run, struct value string, size_t first, size_t count);
struct value jinja_cut(struct run *run, struct value string, size_t begin, size_t end);

/* The byte offset of the first match from `begin` on, or of the last that lies before `end`. */
size_t jinja_find(struct run *run, struct value string, size_t begin, struct value part);
size_t jinja_find_last(struct run *run, struct value string, size_t end, struct value part);

/* Without `characters`, these strip and split at white space. A negative limit is none. */
struct value jinja_strip(struct run *run, struct value string, struct value characters, int sides);
struct value jinja_split(struct run *run, struct value string, struct value separator, int64_t limit,
                         int side);
struct value jinja_split_lines(struct run *run, struct value string, bool keep_ends);
struct value jinja_replace(struct run *run, struct value string, struct value old, struct value new,
                           int64_t limit);
struct value jinja_join(struct run *run, struct value separator, struct value strings);

/* Adds copies of `fill` on the given sides, to make `width` characters. */
struct value jinja_pad(struct run *run, struct value string, int64_t width, struct value fill, int sides);

/* The base that a numeral announces with 0x, 0o or 0b, or else 10. A NUL must follow it. */
int jinja_base_of_prefix(const char *numeral);

/* ---- unicode.c ---- */

/* Reads the character after or before `*at`, and moves over it. */
int32_t jinja_next_code(struct value string, size_t *at);
int32_t jinja_previous_code(struct value string, size_t *at);

enum character_class {
    CLASS_SPACE = 1,
    CLASS_LETTER = 2,
    CLASS_DIGIT = 4,
    CLASS_OTHER_NUMBER = 8,
    CLASS_LOWER = 16,
    CLASS_UPPER = 32,
    CLASS_TITLE = 64,
    CLASS_CASE_IGNORABLE = 128,
    CLASS_PRINTABLE = 256,
    CLASS_ASCII = 512,
    CLASS_CASED = CLASS_LOWER | CLASS_UPPER | CLASS_TITLE,
    CLASS_ALPHANUMERIC = CLASS_LETTER | CLASS_DIGIT | CLASS_OTHER_NUMBER,
};

int jinja_classes_of(int32_t code);
bool jinja_is_space(int32_t code);

/* str.islower and str.isupper, for CLASS_LOWER and CLASS_UPPER. */
bool jinja_has_only_case(struct run *run, struct value string, int wanted);

enum casing { CASING_LOWER, CASING_UPPER, CASING_CAPITALIZE, CASING_TITLE };

struct value jinja_change_case(struct run *run, struct value string, enum casing casing);
