#include "text/tokenizer/dialect.h"

#include <ctype.h>
#include <string.h>

#include "base/utf8.h"
#include "text/tokenizer/unicode.h"

enum { MAX_DEPTH = 32, FIRST_SUPPLEMENTARY_HAN = 0x20000 };

#define DIGITS "0123456789"
#define HEX_DIGITS DIGITS "abcdefABCDEF"

struct translator {
    const char *at, *end;
    bool add_recent;
    struct buffer *out;
    ud_error *error;
};

static bool refuse(const struct translator *translator) {
    if (translator->at == translator->end)
        return FAIL(translator->error, UD_ERR_CORRUPT, "it ends too early");
    return FAIL(translator->error, UD_ERR_UNSUPPORTED, "the syntax at \"%.12s\" is not supported",
                translator->at);
}

static bool check_depth(const struct translator *translator, int depth) {
    return depth < MAX_DEPTH || FAIL(translator->error, UD_ERR_UNSUPPORTED,
                                     "its groups and classes nest deeper than the limit of %d", MAX_DEPTH);
}

static bool accept(struct translator *translator, const char *prefix) {
    if (strncmp(translator->at, prefix, strlen(prefix)) != 0) return false;
    translator->at += strlen(prefix);
    return true;
}

static bool copy(struct translator *translator, size_t length) {
    buffer_append(translator->out, translator->at, length);
    translator->at += length;
    return true;
}

static bool copy_character(struct translator *translator) {
    int32_t code;
    return copy(translator, utf8_decode(translator->at, (size_t)(translator->end - translator->at), &code));
}

static void insert(struct buffer *out, size_t at, const char *text, size_t length) {
    buffer_append(out, text, length);
    if (out->failed) return;
    memmove(out->data + at + length, out->data + at, out->length - length - at);
    memcpy(out->data + at, text, length);
}

/* Writes a property as members of a class. A bare script name would take in the script's extensions. */
static void write_property(struct translator *translator, const char *name, size_t length) {
    bool is_category = length == 1 || (length == 2 && name[0] != 'Y'); /* Yi is a script */
    buffer_printf(translator->out, "\\p{%s%.*s}", is_category ? "" : "sc:", (int)length, name);
    if (!translator->add_recent) return;
    bool is_han = length == 3 && memcmp(name, "Han", 3) == 0;
    for (size_t i = 0; i < unicode_recent_count; i++) {
        const struct unicode_range *range = &unicode_recent[i];
        if (is_han ? range->first >= FIRST_SUPPLEMENTARY_HAN
                   : is_category && memcmp(range->category, name, length) == 0)
            buffer_printf(translator->out, "\\x{%X}-\\x{%X}", range->first, range->last);
    }
}

static void write_word_members(struct translator *translator, bool in_class) {
    static const char *const categories[] = {"L", "M", "Nd", "Nl", "Pc"};
    for (size_t i = 0; i < COUNT_OF(categories); i++)
        write_property(translator, categories[i], strlen(categories[i]));
    buffer_append_string(translator->out, "\\p{Alphabetic}");
    /* Outside a class, Oniguruma also counts the superscripts and fractions of Latin-1. */
    if (!in_class) buffer_append_string(translator->out, "\\xB2\\xB3\\xB9\\xBC-\\xBE");
}

/* \s, \d, \w and \p{...}, and their opposites in capitals. */
static bool translate_set(struct translator *translator, bool in_class) {
    char letter = (char)tolower((uint8_t)translator->at[1]);
    bool negated = letter != translator->at[1];
    const char *name = translator->at + 3;
    size_t length = letter == 'p' && translator->at[2] == '{' ? strcspn(name, "^}") : 0;
    if (letter == 'p' && (length == 0 || name[length] != '}')) return refuse(translator);
    /* Recent characters can be added to a class, but not taken from one. */
    if (negated && in_class && letter != 's') return refuse(translator);
    translator->at += letter == 'p' ? length + 4 : 2;

    if (!in_class) buffer_append_string(translator->out, negated ? "[^" : "[");
    switch (letter) {
    case 's': buffer_printf(translator->out, "\\%c{White_Space}", negated && in_class ? 'P' : 'p'); break;
    case 'd': write_property(translator, "Nd", 2); break;
    case 'w': write_word_members(translator, in_class); break;
    default: write_property(translator, name, length);
    }
    if (!in_class) buffer_append_byte(translator->out, ']');
    return true;
}

static bool translate_escape(struct translator *translator, bool in_class) {
    const char *at = translator->at;
    if (at[1] == '\0') return refuse(translator);
    if (strchr("sSdDwWpP", at[1])) return translate_set(translator, in_class);
    if (!isalnum((uint8_t)at[1]) || strchr(in_class ? "tnrfae" : "tnrfaeAzZ", at[1]))
        return copy(translator, 1) && copy_character(translator);
    if (accept(translator, "\\v")) {
        buffer_append_string(translator->out, "\\x0B");
        return true;
    }
    if (at[1] == 'u' && strspn(at + 2, HEX_DIGITS) >= 4) {
        buffer_printf(translator->out, "\\x{%.4s}", at + 2);
        translator->at += 6;
        return true;
    }
    if (at[1] == 'x' && at[2] == '{') return copy(translator, 3 + strspn(at + 3, HEX_DIGITS "}"));
    /* From \x80 up, Oniguruma means a byte and PCRE2 a character. */
    if (at[1] == 'x' && strspn(at + 2, HEX_DIGITS) >= 2 && at[2] < '8') return copy(translator, 4);
    return refuse(translator);
}

/* Stops before "]" or "&&". Nested classes are merged into this one. */
static bool translate_members(struct translator *translator, int depth) {
    for (const char *first = translator->at;;) {
        const char *at = translator->at;
        if (at == translator->end) return refuse(translator);
        if ((*at == ']' && at > first) || (at[0] == '&' && at[1] == '&'))
            return at > first || refuse(translator);
        if (*at == '[') {
            if (at[1] == '^' || at[1] == ':') return refuse(translator);
            translator->at++;
            if (!check_depth(translator, depth) || !translate_members(translator, depth + 1)) return false;
            if (!accept(translator, "]")) return refuse(translator);
        } else if (*at == '\\') {
            if (!translate_escape(translator, true)) return false;
        } else {
            bool is_range = *at == '-' && at > first && at[1] != ']' && at[1] != '[';
            if (ispunct((uint8_t)*at) && !is_range) buffer_append_byte(translator->out, '\\');
            copy_character(translator);
        }
    }
}

/* An intersection [A&&[B]] becomes (?:[A](?<=[B])). */
static bool translate_class(struct translator *translator, int depth) {
    size_t start = translator->out->length;
    bool negated = translator->at[1] == '^';
    copy(translator, negated ? 2 : 1);
    if (!translate_members(translator, depth)) return false;
    buffer_append_byte(translator->out, ']');
    if (accept(translator, "]")) return true;

    if (negated) return refuse(translator);
    if (!check_depth(translator, depth)) return false;
    insert(translator->out, start, "(?:", 3);
    while (accept(translator, "&&")) {
        if (*translator->at != '[') return refuse(translator);
        buffer_append_string(translator->out, "(?<=");
        if (!translate_class(translator, depth + 1)) return false;
        buffer_append_byte(translator->out, ')');
    }
    buffer_append_byte(translator->out, ')');
    return accept(translator, "]") || refuse(translator);
}

/* Translates {n}, {n,}, {n,m} or {,m} after the atom that was written at `atom`, if one comes next. */
static void translate_interval(struct translator *translator, size_t atom) {
    const char *at = translator->at;
    if (*at != '{') return;
    size_t low = strspn(at + 1, DIGITS), comma = at[1 + low] == ',',
           high = strspn(at + 1 + low + comma, DIGITS);
    const char *close = at + 1 + low + comma + high;
    if (*close != '}' || low + high == 0) return;

    buffer_append_string(translator->out, low ? "{" : "{0");
    translator->at++;
    copy(translator, (size_t)(close - at));
    /* These repeat the repeat, where PCRE2 would make it possessive or lazy. */
    if (close[1] == '+' || (close[1] == '?' && !comma)) {
        insert(translator->out, atom, "(?:", 3);
        buffer_append_byte(translator->out, ')');
    }
}

static bool translate_sequence(struct translator *translator, int depth);

static bool translate_group(struct translator *translator, int depth) {
    static const char *const openings[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
    size_t length = translator->at[1] == '?' || translator->at[1] == '*' ? 0 : 1;
    for (size_t i = 0; i < COUNT_OF(openings); i++)
        if (strncmp(translator->at, openings[i], strlen(openings[i])) == 0) length = strlen(openings[i]);
    if (length == 0) return refuse(translator);
    if (!check_depth(translator, depth)) return false;
    copy(translator, length);
    if (!translate_sequence(translator, depth + 1)) return false;
    return *translator->at == ')' ? copy(translator, 1) : refuse(translator);
}

/* Stops before ")" or at the end. */
static bool translate_sequence(struct translator *translator, int depth) {
    while (translator->at < translator->end && *translator->at != ')') {
        size_t atom = translator->out->length;
        bool ok;
        switch (*translator->at) {
        case '\\': ok = translate_escape(translator, false); break;
        case '[': ok = translate_class(translator, depth); break;
        case '(': ok = translate_group(translator, depth); break;
        default: ok = copy_character(translator);
        }
        if (!ok) return false;
        translate_interval(translator, atom);
    }
    return true;
}

bool dialect_translate(ud_text pattern, bool add_recent, struct buffer *out, ud_error *error) {
    struct translator translator = {pattern.data, pattern.data + pattern.length, add_recent, out, error};
    /* Further in, a bare option would reach across alternatives differently. */
    if (accept(&translator, "(?i)")) buffer_append_string(out, "(?i)");
    if (!translate_sequence(&translator, 0)) return false;
    if (translator.at < translator.end) return refuse(&translator);
    return buffer_reserve(out, 0) || FAIL_MEMORY(error, "a pattern");
}
