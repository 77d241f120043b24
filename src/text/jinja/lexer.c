#include <ctype.h>
#include <stdlib.h>

#include "base/utf8.h"
#include "text/jinja/string_ops.h"
#include "text/jinja/syntax.h"

struct lexer {
    struct run *run;
    const char *start, *at, *end; /* a NUL lies at the end, so looking ahead is safe */
    const char *counted;          /* run->line is the line of this place */
    struct token **tail;
};

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static void update_line(struct lexer *lexer) {
    for (; lexer->counted < lexer->at; lexer->counted++) lexer->run->line += *lexer->counted == '\n';
}

static struct token *emit(struct lexer *lexer, enum token_kind kind, struct value value) {
    struct token *token = JINJA_NEW(lexer->run, struct token, kind, lexer->run->line, value, NULL);
    *lexer->tail = token;
    lexer->tail = &token->next;
    return token;
}

static const char *after_space(const struct lexer *lexer, const char *at) {
    return jinja_trim((ud_text){at, (size_t)(lexer->end - at)}, true, false).data;
}

/* ---- Inside a tag ---- */

static int digit_value(char digit) {
    return isdigit((unsigned char)digit)    ? digit - '0'
           : isxdigit((unsigned char)digit) ? (digit | 32) - 'a' + 10
                                            : 16;
}

/* Digits may have single underscores between them. */
static const char *after_digits(const char *at, int base) {
    while (digit_value(*at) < base) at += at[1] == '_' && digit_value(at[2]) < base ? 2 : 1;
    return at;
}

static const char *after_fraction_and_exponent(const char *at) {
    if (*at == '.' && isdigit((unsigned char)at[1])) at = after_digits(at + 1, 10);
    if (*at != 'e' && *at != 'E') return at;
    const char *digits = at + 1 + (at[1] == '+' || at[1] == '-');
    return isdigit((unsigned char)*digits) ? after_digits(digits, 10) : at;
}

static struct value read_real(struct run *run, const char *at, const char *end) {
    size_t begin = jinja_begin_text(run);
    for (; at < end; at++)
        if (*at != '_') jinja_write(run, at, 1);
    jinja_write(run, "", 1);
    return jinja_float(strtod(jinja_end_text(run, begin).text, NULL));
}

static struct value read_number(struct lexer *lexer) {
    const char *at = lexer->at, *digits_end = after_digits(at, 10);
    lexer->at = after_fraction_and_exponent(digits_end);
    if (lexer->at != digits_end && at[-1] != '.') return read_real(lexer->run, at, lexer->at); /* not x.0.1 */

    int base = jinja_base_of_prefix(at);
    if (base != 10 && digit_value(at[2]) < base)
        at += 2;
    else
        base = *at == '0' ? 1 : 10; /* only zeros may follow a leading zero */
    lexer->at = after_digits(at, base);
    int64_t number = 0;
    for (; at < lexer->at; at++)
        if (*at != '_' && (__builtin_mul_overflow(number, base, &number) ||
                           __builtin_add_overflow(number, digit_value(*at), &number)))
            jinja_fail(lexer->run, "the number does not fit in a 64-bit integer");
    return jinja_int(number);
}

static int32_t read_code(struct lexer *lexer, int base, int fewest, int most) {
    uint32_t code = 0;
    int count = 0;
    for (; count < most && digit_value(*lexer->at) < base; count++)
        code = code * base + digit_value(*lexer->at++);
    if (count < fewest) jinja_fail(lexer->run, "the escape needs %d hexadecimal digits", fewest);
    return (int32_t)code;
}

/* What follows a backslash. One that starts no escape stays. */
static void read_escape(struct lexer *lexer) {
    static const char meanings[128] = {
        ['\\'] = '\\', ['\''] = '\'', ['"'] = '"',  ['a'] = '\a', ['b'] = '\b',
        ['f'] = '\f',  ['n'] = '\n',  ['r'] = '\r', ['t'] = '\t', ['v'] = '\v'};
    struct run *run = lexer->run;
    if (digit_value(*lexer->at) < 8) {
        jinja_write_code(run, read_code(lexer, 8, 1, 3));
        return;
    }
    int32_t code;
    lexer->at += utf8_decode(lexer->at, (size_t)(lexer->end - lexer->at), &code);
    int digits = code == 'x' ? 2 : code == 'u' ? 4 : code == 'U' ? 8 : 0;
    if (code == 'N') jinja_fail(run, "escapes by name are not supported; write the character itself");
    if (digits)
        jinja_write_code(run, read_code(lexer, 16, digits, digits));
    else if (code < 0 || code >= 0x80)
        jinja_write_code_escape(run, code); /* an accident of how jinja2 decodes strings */
    else if (meanings[code])
        jinja_write(run, &meanings[code], 1);
    else if (code != '\n')
        jinja_write(run, lexer->at - 2, 2);
}

static struct value read_string(struct lexer *lexer) {
    size_t begin = jinja_begin_text(lexer->run);
    for (char quote = *lexer->at++; *lexer->at != quote;) {
        if (lexer->end - lexer->at < 2) jinja_fail(lexer->run, "the string has no closing quote");
        if (*lexer->at++ == '\\')
            read_escape(lexer);
        else
            jinja_write(lexer->run, lexer->at - 1, 1);
    }
    lexer->at++;
    return jinja_end_text(lexer->run, begin);
}

static size_t name_length(const struct lexer *lexer) {
    const char *at = lexer->at;
    while (at < lexer->end) {
        int32_t code;
        size_t size = utf8_decode(at, (size_t)(lexer->end - at), &code);
        if (code != '_' && !(jinja_classes_of(code) & (CLASS_LETTER | CLASS_DIGIT))) break;
        at += size;
    }
    return (size_t)(at - lexer->at);
}

static size_t symbol_length(const struct lexer *lexer) {
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        if (starts_with(lexer->at, pairs[i])) return 2;
    if (*lexer->at && strchr("+-*/%~()[]{}<>=.,:|", *lexer->at)) return 1;
    int32_t code;
    int size = (int)utf8_decode(lexer->at, (size_t)(lexer->end - lexer->at), &code);
    jinja_fail(lexer->run, "unexpected character '%.*s'", size, lexer->at);
}

static void read_token(struct lexer *lexer) {
    if (isdigit((unsigned char)*lexer->at)) {
        emit(lexer, TOKEN_NUMBER, read_number(lexer));
    } else if (*lexer->at == '"' || *lexer->at == '\'') {
        emit(lexer, TOKEN_STRING, read_string(lexer));
    } else {
        size_t name = name_length(lexer), size = name ? name : symbol_length(lexer);
        emit(lexer, name ? TOKEN_NAME : TOKEN_SYMBOL, jinja_string(lexer->run, lexer->at, size));
        lexer->at += size;
    }
}

/* ---- Tags, and the white space around them ---- */

/* If `closer` stands at `at`, perhaps after a sign, gives the end of the white space that it swallows. */
static const char *after_closer(const struct lexer *lexer, const char *at, const char *closer) {
    bool is_block = *closer != '}';
    if (*at == '-' && starts_with(at + 1, closer)) return after_space(lexer, at + 3);
    if (*at == '+' && is_block && starts_with(at + 1, closer)) return at + 3;
    if (starts_with(at, closer)) return at + 2 + (is_block && at[2] == '\n');
    return NULL;
}

static const char *after_opener(const char *tag) {
    return tag + 2 + (tag[2] == '-' || tag[2] == '+');
}

/* If the tag is a statement that starts with `word`, gives what follows that. */
static const char *after_word(const struct lexer *lexer, const char *tag, const char *word) {
    if (!starts_with(tag, "{%")) return NULL;
    const char *at = after_space(lexer, after_opener(tag));
    return starts_with(at, word) ? after_space(lexer, at + strlen(word)) : NULL;
}

/* Emits the text up to a tag or the end, less the white space that the tag swallows. */
static void read_text(struct lexer *lexer, const char *tag) {
    ud_text text = {lexer->at, (size_t)(tag - lexer->at)};
    if (tag < lexer->end && tag[2] == '-') {
        text = jinja_trim(text, false, true);
    } else if (tag < lexer->end && tag[2] != '+' && tag[1] != '{') {
        const char *line = tag;
        while (line > lexer->at && line[-1] != '\n') line--;
        if ((line == lexer->start || line[-1] == '\n') && after_space(lexer, line) == tag)
            text.length = (size_t)(line - lexer->at);
    }
    update_line(lexer);
    if (text.length) emit(lexer, TOKEN_TEXT, jinja_string(lexer->run, text.data, text.length));
    lexer->at = tag;
    update_line(lexer);
}

static void read_comment(struct lexer *lexer) {
    for (const char *at = after_opener(lexer->at); at < lexer->end; at++)
        if ((lexer->at = after_closer(lexer, at, "#}"))) return;
    jinja_fail(lexer->run, "the comment has no closing '#}'");
}

static bool read_raw(struct lexer *lexer) {
    const char *at = after_word(lexer, lexer->at, "raw");
    if (!at || !(starts_with(at, "%}") || starts_with(at, "-%}"))) return false;
    lexer->at = *at == '-' ? after_space(lexer, at + 3) : at + 2;
    for (const char *tag = lexer->at; tag < lexer->end; tag++) {
        if (!(at = after_word(lexer, tag, "endraw")) || !(at = after_closer(lexer, at, "%}"))) continue;
        read_text(lexer, tag);
        lexer->at = at;
        return true;
    }
    jinja_fail(lexer->run, "'raw' has no 'endraw'");
}

static void read_tag(struct lexer *lexer, const char *opener, const char *closer) {
    int line = lexer->run->line, open_braces = 0; /* the }} that ends two dicts does not end the tag */
    emit(lexer, TOKEN_SYMBOL, jinja_ascii(opener));
    lexer->at = after_opener(lexer->at);
    while ((lexer->at = after_space(lexer, lexer->at)) < lexer->end) {
        update_line(lexer);
        const char *after = open_braces > 0 ? NULL : after_closer(lexer, lexer->at, closer);
        if (after) {
            emit(lexer, TOKEN_SYMBOL, jinja_ascii(closer));
            lexer->at = after;
            return;
        }
        open_braces += (*lexer->at == '{') - (*lexer->at == '}');
        read_token(lexer);
    }
    lexer->run->line = line;
    jinja_fail(lexer->run, "'%s' has no closing '%s'", opener, closer);
}

static const char *next_tag(const struct lexer *lexer) {
    const char *at = lexer->at;
    while (at < lexer->end && !(*at == '{' && (at[1] == '{' || at[1] == '%' || at[1] == '#'))) at++;
    return at;
}

/* Every line ending becomes LF, and the last one is dropped. */
static ud_text normalize(struct run *run, ud_text source) {
    jinja_check_text_size(run, source.length);
    if (!utf8_is_valid(source.data, source.length))
        jinja_fail(run, "the template is not UTF-8; save it as UTF-8");
    char *text = jinja_allocate(run, source.length + 1, 1);
    size_t length = 0;
    for (size_t i = 0; i < source.length; i++) {
        if (source.data[i] == '\n' && i && source.data[i - 1] == '\r') continue;
        text[length++] = source.data[i] == '\r' ? '\n' : source.data[i];
    }
    if (length && text[length - 1] == '\n') length--;
    text[length] = '\0';
    return (ud_text){text, length};
}

const struct token *jinja_lex(struct run *run, ud_text source) {
    source = normalize(run, source);
    struct token *first = NULL;
    struct lexer lexer = {run, source.data, source.data, source.data + source.length, source.data, &first};
    run->line = 1;
    while (read_text(&lexer, next_tag(&lexer)), lexer.at < lexer.end) {
        if (lexer.at[1] == '#')
            read_comment(&lexer);
        else if (lexer.at[1] == '{')
            read_tag(&lexer, "{{", "}}");
        else if (!read_raw(&lexer))
            read_tag(&lexer, "{%", "%}");
    }
    struct token *last = emit(&lexer, TOKEN_END, jinja_ascii(""));
    last->next = last;
    return first;
}
