#include "sample/grammar/scanner.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/utf8.h"

enum { MAX_COUNT = 1000000000, FIRST_LOW_SURROGATE = 0xDC00 };

static const struct code_range digits[] = {{'0', '9'}};
/* JavaScript's are all but the first, and Unicode's all but the last. */
static const struct code_range spaces[] = {{0x85, 0x85},     {'\t', '\r'},     {' ', ' '},
                                           {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
                                           {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F},
                                           {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};

static const char controls[][2] = {{'0', 0},    {'a', '\a'}, {'b', '\b'}, {'e', 0x1B}, {'f', '\f'},
                                   {'n', '\n'}, {'r', '\r'}, {'t', '\t'}, {'v', '\v'}};

grammar_expr scanner_fail(struct scanner *scanner, size_t at, ud_status status, const char *format, ...) {
    if (grammar_failed(scanner->builder)) return GRAMMAR_NOTHING;
    char message[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    size_t line = 1, column = 1;
    for (size_t i = 0; i < at; i++) {
        const char *byte = scanner->text.data + i;
        bool ends_line = *byte == '\n' || (*byte == '\r' && i + 1 < scanner->text.length && byte[1] != '\n');
        if (scanner->dialect == DIALECT_EBNF && ends_line)
            line++, column = 1;
        else
            column += (*byte & 0xC0) != 0x80;
    }
    if (scanner->dialect == DIALECT_EBNF)
        return grammar_fail(scanner->builder, status, "line %zu, column %zu: %s", line, column, message);
    return grammar_fail(scanner->builder, status, "character %zu of the pattern: %s", column, message);
}

bool scanner_start(struct scanner *scanner) {
    for (size_t at = 0, size; at < scanner->text.length; at += size) {
        int32_t code;
        size = utf8_decode(scanner->text.data + at, scanner->text.length - at, &code);
        if (code < 0) return scanner_fail(scanner, at, UD_ERR_INVALID, "this is not valid UTF-8");
    }
    return grammar_spend(scanner->builder, 1 + scanner->text.length / 8);
}

bool scanner_take(struct scanner *scanner, const char *word) {
    size_t length = strlen(word);
    if (scanner_peek(scanner) != (uint8_t)*word || scanner->text.length - scanner->at < length ||
        memcmp(scanner->text.data + scanner->at, word, length) != 0)
        return false;
    scanner->at += length;
    return true;
}

int32_t scanner_character(struct scanner *scanner) {
    int32_t code = SCANNER_END;
    if (scanner_peek(scanner) != SCANNER_END)
        scanner->at +=
            utf8_decode(scanner->text.data + scanner->at, scanner->text.length - scanner->at, &code);
    return code;
}

void scanner_skip_space(struct scanner *scanner) {
    bool in_comment = false;
    for (int byte; (byte = scanner_peek(scanner)) != SCANNER_END; scanner->at++) {
        in_comment = byte == '#' || (in_comment && byte != '\n' && byte != '\r');
        if (!in_comment && byte != ' ' && (byte < '\t' || byte > '\r')) return;
    }
}

/* ---- Escapes ---- */

static bool is_digit(int32_t code) {
    return code >= '0' && code <= '9';
}

static bool is_letter(int32_t code) {
    return (code | 0x20) >= 'a' && (code | 0x20) <= 'z';
}

/* From `min` to `max` digits; -1 if there are too few. */
static int64_t read_hex(struct scanner *scanner, int min, int max) {
    int64_t value = 0;
    int count = 0;
    for (int byte; count < max && (byte = scanner_peek(scanner),
                                  is_digit(byte) || (is_letter(byte) && (byte | 0x20) <= 'f'));
         count++, scanner->at++)
        value = value * 16 + (is_digit(byte) ? byte - '0' : (byte | 0x20) - 'a' + 10);
    return count < min ? -1 : value;
}

/* JSON and JavaScript write a high code as a pair of surrogates. */
static int64_t join_surrogates(struct scanner *scanner, int64_t high) {
    size_t at = scanner->at;
    if (high < FIRST_SURROGATE || high >= FIRST_LOW_SURROGATE || !scanner_take(scanner, "\\u")) return high;
    int64_t low = read_hex(scanner, 4, 4);
    if (low >= FIRST_LOW_SURROGATE && low <= LAST_SURROGATE)
        return 0x10000 + ((high - FIRST_SURROGATE) << 10) + (low - FIRST_LOW_SURROGATE);
    scanner->at = at;
    return high;
}

static int32_t read_code(struct scanner *scanner, size_t start, char letter) {
    int digit_count = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
    bool has_braces = scanner_take(scanner, "{");
    int64_t code = has_braces ? read_hex(scanner, 1, 8) : read_hex(scanner, digit_count, digit_count);
    if (code < 0 || (has_braces && !scanner_take(scanner, "}")))
        scanner_fail(scanner, start, UD_ERR_INVALID, "\\%c takes %d hexadecimal digits, or some in braces",
                     letter, digit_count);
    if (code > LAST_CODE) scanner_fail(scanner, start, UD_ERR_INVALID, "Unicode ends at 10FFFF");
    return grammar_failed(scanner->builder) ? -1 : (int32_t)join_surrogates(scanner, code);
}

static void read_property(struct scanner *scanner, size_t start, struct code_set *set, bool negated) {
    bool has_braces = scanner_take(scanner, "{");
    ud_text name = {scanner->text.data + scanner->at, 0};
    for (int byte;
         (byte = scanner_peek(scanner)) > 0 &&
         (is_letter(byte) || is_digit(byte) || strchr("_=&^ -:", byte)) && (has_braces || name.length == 0);
         scanner->at++)
        name.length++;
    if (name.length == 0 || (has_braces && !scanner_take(scanner, "}")))
        scanner_fail(scanner, start, UD_ERR_INVALID, "\\p takes a property's name in braces, as in \\p{L}");
    else if (!code_set_add_property(scanner->builder, set, name, negated))
        scanner_fail(scanner, start, UD_ERR_INVALID, "\"%.*s\" is not a known Unicode property",
                     (int)MIN(name.length, (size_t)64), name.data);
}

static bool read_shorthand(struct scanner *scanner, size_t start, int32_t letter, struct code_set *set) {
    struct grammar_builder *builder = scanner->builder;
    bool negated = letter < 'a';
    switch (letter | 0x20) {
    case 'd': code_set_join(builder, set, digits, COUNT_OF(digits), negated); break;
    case 'w': code_set_add_word_characters(builder, set, negated); break;
    case 's':
        code_set_join(builder, set, spaces + (scanner->dialect == DIALECT_JAVASCRIPT), COUNT_OF(spaces) - 1,
                      negated);
        break;
    case 'p': read_property(scanner, start, set, negated); break;
    default: return false;
    }
    return true;
}

int32_t scanner_escape(struct scanner *scanner, struct code_set *set) {
    size_t start = scanner->at - 1;
    int32_t letter = scanner_character(scanner);
    if (letter == 'x' || letter == 'u' || letter == 'U') return read_code(scanner, start, (char)letter);
    if (letter == 'c' && is_letter(scanner_peek(scanner))) return scanner_character(scanner) % 32;
    if (set && read_shorthand(scanner, start, letter, set)) return -1;
    bool is_octal = is_digit(letter) &&
                    (letter != '0' || (is_digit(scanner_peek(scanner)) && scanner->dialect != DIALECT_EBNF));
    for (size_t i = 0; i < COUNT_OF(controls) && !is_octal; i++)
        if (letter == controls[i][0]) return controls[i][1];
    if (letter == SCANNER_END)
        scanner_fail(scanner, start, UD_ERR_INVALID, "nothing follows the backslash");
    else if (is_octal || letter == 'k')
        scanner_fail(scanner, start, UD_ERR_UNSUPPORTED,
                     "back-references and octal escapes, such as \\%c, are not supported", letter);
    else if (is_letter(letter))
        scanner_fail(scanner, start, UD_ERR_INVALID, "\\%c is not a known escape here", letter);
    return grammar_failed(scanner->builder) ? -1 : letter;
}

/* ---- Classes ---- */

static bool starts_posix_class(const struct scanner *scanner) {
    struct scanner ahead = *scanner;
    if (!scanner_take(&ahead, "[:") || !is_letter(scanner_peek(&ahead))) return false;
    while (is_letter(scanner_peek(&ahead))) ahead.at++;
    return scanner_take(&ahead, ":]");
}

static int32_t read_member(struct scanner *scanner, struct code_set *set) {
    if (starts_posix_class(scanner))
        scanner_fail(scanner, scanner->at, UD_ERR_UNSUPPORTED,
                     "POSIX classes such as [:alpha:] are not supported; write the ranges, as in [A-Za-z]");
    return scanner_take(scanner, "\\") ? scanner_escape(scanner, set) : scanner_character(scanner);
}

static bool take_hyphen(struct scanner *scanner) {
    struct scanner ahead = *scanner;
    return !scanner_take(&ahead, "-]") && scanner_take(scanner, "-");
}

bool scanner_class(struct scanner *scanner, struct code_set *set) {
    size_t open = scanner->at - 1;
    bool negated = scanner_take(scanner, "^");
    for (bool takes_bracket = scanner->dialect == DIALECT_PYTHON;
         takes_bracket || !scanner_take(scanner, "]"); takes_bracket = false) {
        size_t start = scanner->at;
        if (scanner_peek(scanner) == SCANNER_END)
            return scanner_fail(scanner, open, UD_ERR_INVALID, "this [ is never closed");
        int32_t first = read_member(scanner, set), last = first;
        if (first < 0) continue;
        if (take_hyphen(scanner) && (last = read_member(scanner, set)) < 0) { /* as in [+-\d] */
            code_set_add(scanner->builder, set, '-', '-');
            last = first;
        }
        if (last < first) scanner_fail(scanner, start, UD_ERR_INVALID, "this range ends before it starts");
        code_set_add(scanner->builder, set, first, last);
    }
    return negated;
}

/* ---- Counts and groups ---- */

/* Leaves `*count` alone if no digit comes. A count past the limit is read as some such count. */
static bool read_count(struct scanner *scanner, uint32_t *count) {
    if (scanner->dialect == DIALECT_EBNF) scanner_skip_space(scanner);
    bool has_digits = is_digit(scanner_peek(scanner));
    if (has_digits) *count = 0;
    for (; is_digit(scanner_peek(scanner)); scanner->at++)
        *count =
            (uint32_t)MIN((uint64_t)*count * 10 + (uint64_t)(scanner_peek(scanner) - '0'), MAX_COUNT + 1);
    if (scanner->dialect == DIALECT_EBNF) scanner_skip_space(scanner);
    return has_digits;
}

static bool read_counts(struct scanner *scanner, uint32_t *min, uint32_t *max) {
    if (!scanner_take(scanner, "{")) return false;
    bool has_min = read_count(scanner, min), has_comma = scanner_take(scanner, ",");
    if (has_comma)
        read_count(scanner, max);
    else
        *max = *min;
    return (has_min || has_comma) && scanner_take(scanner, "}");
}

bool scanner_quantifier(struct scanner *scanner, uint32_t *min, uint32_t *max) {
    size_t start = scanner->at;
    int byte = scanner_peek(scanner);
    *min = byte == '+';
    *max = byte == '?' ? 1 : GRAMMAR_UNBOUNDED;
    if (byte == '*' || byte == '+' || byte == '?') {
        scanner->at++;
    } else if (!read_counts(scanner, min, max)) {
        scanner->at = start;
        return false;
    }
    if (*min > MAX_COUNT || (*max > MAX_COUNT && *max != GRAMMAR_UNBOUNDED))
        scanner_fail(scanner, start, UD_ERR_INVALID, "a count can be at most %d", MAX_COUNT);
    if (*min > *max)
        scanner_fail(scanner, start, UD_ERR_INVALID, "the least count, %u, is above the greatest, %u", *min,
                     *max);
    return true;
}

bool scanner_enter_group(struct scanner *scanner, size_t open) {
    if (++scanner->nesting > MAX_GROUP_NESTING)
        scanner_fail(scanner, open, UD_ERR_INVALID, "groups nest more than the limit of %d deep",
                     MAX_GROUP_NESTING);
    return !grammar_failed(scanner->builder);
}

void scanner_leave_group(struct scanner *scanner, size_t open) {
    scanner->nesting--;
    if (!scanner_take(scanner, ")")) scanner_fail(scanner, open, UD_ERR_INVALID, "this ( is never closed");
}
