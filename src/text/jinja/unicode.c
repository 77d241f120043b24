/* Characters' classes and cases, as Python's str has them. */
#include <utf8proc.h>

#include "base/utf8.h"
#include "text/jinja/string_ops.h"

enum {
    CAPITAL_I_WITH_DOT = 0x130,
    DOT_ABOVE = 0x307,
    IOTA_BELOW = 0x345,
    CAPITAL_SIGMA = 0x3A3,
    SMALL_IOTA = 0x3B9,
    FINAL_SIGMA = 0x3C2,
    MAX_EXPANSION = 3,
};

int32_t jinja_next_code(struct value string, size_t *at) {
    int32_t code;
    *at += utf8_decode(string.text + *at, string.size - *at, &code);
    return code;
}

int32_t jinja_previous_code(struct value string, size_t *at) {
    do --*at;
    while (*at > 0 && (string.text[*at] & 0xC0) == 0x80);
    size_t start = *at;
    return jinja_next_code(string, &start);
}

bool jinja_is_space(int32_t code) {
    if (code < 0x80) return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ');
    utf8proc_category_t category = utf8proc_category(code);
    return code == 0x85 || (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

ud_text jinja_trim(ud_text text, bool start, bool end) {
    struct value string = {.kind = VALUE_STRING, .size = text.length, .text = text.data};
    size_t first = 0, last = text.length;
    for (size_t at = first; start && at < last && jinja_is_space(jinja_next_code(string, &at));) first = at;
    for (size_t at = last; end && at > first && jinja_is_space(jinja_previous_code(string, &at));) last = at;
    return (ud_text){text.data + first, last - first};
}

int jinja_classes_of(int32_t code) {
    static const int by_category[UTF8PROC_CATEGORY_CO + 1] = {
        [UTF8PROC_CATEGORY_LU] = CLASS_LETTER | CLASS_UPPER,
        [UTF8PROC_CATEGORY_LL] = CLASS_LETTER | CLASS_LOWER,
        [UTF8PROC_CATEGORY_LT] = CLASS_LETTER | CLASS_TITLE,
        [UTF8PROC_CATEGORY_LM] = CLASS_LETTER | CLASS_CASE_IGNORABLE,
        [UTF8PROC_CATEGORY_LO] = CLASS_LETTER,
        [UTF8PROC_CATEGORY_MN] = CLASS_CASE_IGNORABLE,
        [UTF8PROC_CATEGORY_ME] = CLASS_CASE_IGNORABLE,
        [UTF8PROC_CATEGORY_SK] = CLASS_CASE_IGNORABLE,
        [UTF8PROC_CATEGORY_CF] = CLASS_CASE_IGNORABLE,
        [UTF8PROC_CATEGORY_ND] = CLASS_DIGIT,
        [UTF8PROC_CATEGORY_NL] = CLASS_OTHER_NUMBER,
        [UTF8PROC_CATEGORY_NO] = CLASS_OTHER_NUMBER,
    };
    utf8proc_category_t category = utf8proc_category(code);
    int classes = by_category[category];
    if (!(classes & CLASS_CASED)) { /* Roman numerals and circled letters have a case too */
        if (utf8proc_toupper(code) != code) classes |= CLASS_LOWER;
        if (utf8proc_tolower(code) != code) classes |= CLASS_UPPER;
    }
    if (code == '\'' || code == '.' || code == ':' || code == 0xB7 || code == 0x2018 || code == 0x2019)
        classes |= CLASS_CASE_IGNORABLE;
    if (code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS))
        classes |= CLASS_PRINTABLE;
    return classes | (jinja_is_space(code) ? CLASS_SPACE : 0) | (code < 0x80 ? CLASS_ASCII : 0);
}

bool jinja_has_only_case(struct run *run, struct value string, int wanted) {
    int seen = 0;
    jinja_charge(run, string.count);
    for (size_t at = 0; at < string.size;) seen |= jinja_classes_of(jinja_next_code(string, &at));
    return (seen & CLASS_CASED) == wanted;
}

static bool cased_letter_adjoins(struct run *run, struct value string, size_t at, int side) {
    while (side == SIDE_START ? at > 0 : at < string.size) {
        jinja_charge(run, 1);
        int classes =
            jinja_classes_of((side == SIDE_START ? jinja_previous_code : jinja_next_code)(string, &at));
        if (!(classes & CLASS_CASE_IGNORABLE)) return classes & CLASS_CASED;
    }
    return false;
}

/* The character lies between `begin` and `end`. */
static void write_lower(struct run *run, int32_t code, struct value string, size_t begin, size_t end) {
    bool ends_word = code == CAPITAL_SIGMA && cased_letter_adjoins(run, string, begin, SIDE_START) &&
                     !cased_letter_adjoins(run, string, end, SIDE_END);
    jinja_write_code(run, ends_word ? FINAL_SIGMA : utf8proc_tolower(code));
    if (code == CAPITAL_I_WITH_DOT) jinja_write_code(run, DOT_ABOVE);
}

/* Some small letters become several capitals, as ß does. They are those that case folding expands. */
static size_t expand(int32_t code, int32_t parts[MAX_EXPANSION]) {
    if (code < 0x80 || utf8proc_category(code) == UTF8PROC_CATEGORY_LU) return 1;
    return (size_t)utf8proc_decompose_char(code, parts, MAX_EXPANSION, UTF8PROC_CASEFOLD, NULL);
}

static void write_upper(struct run *run, int32_t code) {
    int32_t parts[MAX_EXPANSION];
    size_t count = expand(code, parts);
    for (size_t i = 0; i < count; i++) jinja_write_code(run, utf8proc_toupper(count > 1 ? parts[i] : code));
}

static void write_title(struct run *run, int32_t code) {
    int32_t parts[MAX_EXPANSION];
    size_t count = expand(code, parts);
    if (count == 1 || utf8proc_category(utf8proc_totitle(code)) == UTF8PROC_CATEGORY_LT) {
        jinja_write_code(run, utf8proc_totitle(code));
        return;
    }
    bool started = false;
    for (size_t i = 0; i < count; i++) {
        jinja_write_code(run, !started                 ? utf8proc_totitle(parts[i])
                              : parts[i] == SMALL_IOTA ? IOTA_BELOW
                                                       : parts[i]);
        started = started || (jinja_classes_of(parts[i]) & CLASS_CASED);
    }
}

struct value jinja_change_case(struct run *run, struct value string, enum casing casing) {
    size_t begin = jinja_begin_text(run);
    bool starts_word = casing != CASING_LOWER;
    for (size_t at = 0; at < string.size;) {
        size_t start = at;
        int32_t code = jinja_next_code(string, &at);
        if (casing == CASING_UPPER)
            write_upper(run, code);
        else if (starts_word)
            write_title(run, code);
        else
            write_lower(run, code, string, start, at);
        starts_word = casing == CASING_TITLE && !(jinja_classes_of(code) & CLASS_CASED);
    }
    struct value changed = jinja_end_text(run, begin);
    changed.markup = string.markup;
    return changed;
}
