#include "text/jinja/string_ops.h"

#include <ctype.h>

struct value jinja_string_of(struct run *run, struct value value) {
    return jinja_expect(run, value, KIND(STRING), "a string");
}

static uint32_t count_characters(struct run *run, struct value string, size_t begin, size_t end) {
    return jinja_string(run, string.text + begin, end - begin).count;
}

struct value jinja_cut(struct run *run, struct value string, size_t begin, size_t end) {
    struct value part = string;
    part.text += begin;
    part.size = end - begin;
    /* Count whichever is shorter, the part or the rest, so that trimming a long text is cheap. */
    if (string.count == string.size)
        part.count = part.size;
    else if (part.size < string.size / 2)
        part.count = count_characters(run, string, begin, end);
    else
        part.count -=
            count_characters(run, string, 0, begin) + count_characters(run, string, end, string.size);
    return part;
}

/* Walks from the nearer end. */
static size_t offset_of(struct run *run, struct value string, size_t index) {
    if (string.count == string.size) return index;
    bool forward = index < string.count / 2;
    size_t distance = forward ? index : string.count - index, at = forward ? 0 : string.size;
    jinja_charge(run, distance / 2);
    while (distance--) (forward ? jinja_next_code : jinja_previous_code)(string, &at);
    return at;
}

struct value jinja_substring(struct run *run, struct value string, size_t first, size_t count) {
    return jinja_cut(run, string, offset_of(run, string, first), offset_of(run, string, first + count));
}

size_t jinja_find(struct run *run, struct value string, size_t begin, struct value part) {
    jinja_string_of(run, part);
    const char *found = memmem(string.text + begin, string.size - begin, part.text, part.size);
    size_t at = found ? (size_t)(found - string.text) : string.size;
    jinja_charge_bytes(run, at - begin + part.size);
    return found ? at : JINJA_NOT_FOUND;
}

size_t jinja_find_last(struct run *run, struct value string, size_t end, struct value part) {
    if (jinja_string_of(run, part).size == 0) return end;
    for (; end >= part.size; end--) {
        const char *candidate = string.text + end - part.size;
        if (end % 16 == 0) jinja_charge(run, 1);
        if (*candidate != *part.text) continue;
        jinja_charge_bytes(run, part.size);
        if (memcmp(candidate, part.text, part.size) == 0) return end - part.size;
    }
    return JINJA_NOT_FOUND;
}

/* A walk over a string from one end. What is left of it lies between `begin` and `end`. */
struct cursor {
    struct value string;
    size_t begin, end;
};

/* Passes the characters that are in the set, or those that are not. Without a set, it is white space. */
static void pass(struct run *run, struct cursor *cursor, int side, struct value set, bool members) {
    size_t *edge = side == SIDE_START ? &cursor->begin : &cursor->end;
    while (cursor->begin < cursor->end) {
        size_t next = *edge;
        int32_t code = (side == SIDE_START ? jinja_next_code : jinja_previous_code)(cursor->string, &next);
        bool member = set.kind == VALUE_STRING
                          ? memmem(set.text, set.size, cursor->string.text + MIN(next, *edge),
                                   MAX(next, *edge) - MIN(next, *edge)) != NULL
                          : jinja_is_space(code);
        jinja_charge_bytes(run, set.size);
        if (member != members) break;
        *edge = next;
    }
}

struct value jinja_strip(struct run *run, struct value string, struct value characters, int sides) {
    jinja_expect(run, characters, KINDS_NOTHING | KIND(STRING), "a string of characters to strip");
    struct cursor cursor = {string, 0, string.size};
    if (sides & SIDE_START) pass(run, &cursor, SIDE_START, characters, true);
    if (sides & SIDE_END) pass(run, &cursor, SIDE_END, characters, true);
    return jinja_cut(run, string, cursor.begin, cursor.end);
}

static struct list split_at_space(struct run *run, struct value string, size_t limit, int side) {
    struct list parts = {0};
    struct cursor cursor = {string, 0, string.size};
    while (pass(run, &cursor, side, JINJA_NONE, true), cursor.begin < cursor.end) {
        struct cursor word = cursor;
        if (parts.count == limit) {
            cursor.begin = cursor.end;
        } else {
            pass(run, &cursor, side, JINJA_NONE, false);
            if (side == SIDE_START)
                word.end = cursor.begin;
            else
                word.begin = cursor.end;
        }
        jinja_push(run, &parts, jinja_cut(run, string, word.begin, word.end));
    }
    return parts;
}

static struct list split_at(struct run *run, struct value string, struct value separator, size_t limit,
                            int side) {
    if (jinja_string_of(run, separator).size == 0) jinja_fail(run, "cannot split at an empty separator");
    struct list parts = {0};
    size_t begin = 0, end = string.size;
    while (parts.count < limit) {
        size_t at = side == SIDE_START ? jinja_find(run, string, begin, separator)
                                       : jinja_find_last(run, string, end, separator);
        if (at == JINJA_NOT_FOUND) break;
        if (side == SIDE_START) {
            jinja_push(run, &parts, jinja_cut(run, string, begin, at));
            begin = at + separator.size;
        } else {
            jinja_push(run, &parts, jinja_cut(run, string, at + separator.size, end));
            end = at;
        }
    }
    jinja_push(run, &parts, jinja_cut(run, string, begin, end));
    return parts;
}

struct value jinja_split(struct run *run, struct value string, struct value separator, int64_t limit,
                         int side) {
    size_t most = limit < 0 ? SIZE_MAX : (size_t)limit;
    struct value parts = jinja_list(VALUE_LIST, jinja_is(separator, KINDS_NOTHING)
                                                    ? split_at_space(run, string, most, side)
                                                    : split_at(run, string, separator, most, side));
    return side == SIDE_START ? parts : jinja_slice(run, parts, JINJA_NONE, JINJA_NONE, jinja_int(-1));
}

static bool ends_line(int32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

struct value jinja_split_lines(struct run *run, struct value string, bool keep_ends) {
    struct list lines = {0};
    size_t begin = 0;
    jinja_charge(run, string.count / 2);
    for (size_t at = 0; at < string.size;) {
        size_t end = at;
        int32_t code = jinja_next_code(string, &at);
        if (!ends_line(code)) continue;
        if (code == '\r' && at < string.size && string.text[at] == '\n') at++;
        jinja_push(run, &lines, jinja_cut(run, string, begin, keep_ends ? at : end));
        begin = at;
    }
    if (begin < string.size) jinja_push(run, &lines, jinja_cut(run, string, begin, string.size));
    return jinja_list(VALUE_LIST, lines);
}

struct value jinja_replace(struct run *run, struct value string, struct value old, struct value new,
                           int64_t limit) {
    new = string.markup ? jinja_escape(run, new) : jinja_string_of(run, new);
    size_t begin = jinja_begin_text(run), copied = 0, from = 0, at;
    for (int64_t done = 0; done != limit && (at = jinja_find(run, string, from, old)) != JINJA_NOT_FOUND;
         done++) {
        jinja_write(run, string.text + copied, at - copied);
        jinja_write(run, new.text, new.size);
        copied = from = at + old.size;
        if (old.size) continue;
        if (from == string.size) break;
        jinja_next_code(string, &from); /* an empty string matches once between characters */
    }
    if (copied == 0 && jinja_begin_text(run) == begin) return string;
    jinja_write(run, string.text + copied, string.size - copied);
    struct value replaced = jinja_end_text(run, begin);
    replaced.markup = string.markup;
    return replaced;
}

struct value jinja_join(struct run *run, struct value separator, struct value strings) {
    struct value sequence = jinja_iterate(run, strings);
    size_t begin = jinja_begin_text(run);
    for (size_t i = 0; i < sequence.count; i++) {
        struct value item = jinja_at(sequence, i);
        if (i) jinja_write(run, separator.text, separator.size);
        jinja_write_str(run, separator.markup ? jinja_escape(run, item) : jinja_string_of(run, item));
    }
    struct value joined = jinja_end_text(run, begin);
    joined.markup = separator.markup;
    return joined;
}

struct value jinja_pad(struct run *run, struct value string, int64_t width, struct value fill, int sides) {
    if (jinja_string_of(run, fill).count != 1) jinja_fail(run, "the filling must be one character");
    if (width <= string.count) return string;
    int64_t missing = width - string.count;
    /* Python puts an odd one in front when the width is odd too. */
    int64_t before = sides == SIDE_BOTH    ? missing / 2 + (missing & width & 1)
                     : sides == SIDE_START ? missing
                                           : 0;
    size_t begin = jinja_begin_text(run);
    jinja_write_repeated(run, fill.text, fill.size, before);
    jinja_write(run, string.text, string.size);
    jinja_write_repeated(run, fill.text, fill.size, missing - before);
    struct value padded = jinja_end_text(run, begin);
    padded.markup = string.markup;
    return padded;
}

int jinja_base_of_prefix(const char *numeral) {
    int letter = numeral[0] == '0' ? tolower((unsigned char)numeral[1]) : 0;
    return letter == 'x' ? 16 : letter == 'o' ? 8 : letter == 'b' ? 2 : 10;
}
