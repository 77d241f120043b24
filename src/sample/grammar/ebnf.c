/* Parses GBNF, the dialect of EBNF that xgrammar and llama.cpp take. */
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "sample/grammar/compile.h"
#include "sample/grammar/scanner.h"

enum { MAX_QUOTED_NAME = 100 };

/* The notes of a name. */
struct rule {
    uint32_t call, is_defined;
    uint32_t at, length; /* its first mention */
};

struct parser {
    struct scanner scanner;
    struct grammar_builder *builder;
    struct pool names;
};

/* What xgrammar has beside rules. */
static const char *const macros[] = {"TagDispatch", "Token", "ExcludeToken", "TokenTagDispatch"};

static bool is_name_byte(int byte) {
    return ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z') || (byte >= '0' && byte <= '9') || byte == '_' ||
           byte == '-' || byte == '.';
}

static ud_text read_name(struct scanner *scanner) {
    size_t start = scanner->at;
    if (scanner_peek(scanner) != '.')
        while (is_name_byte(scanner_peek(scanner))) scanner->at++;
    return (ud_text){scanner->text.data + start, scanner->at - start};
}

static bool take_token(struct scanner *scanner, const char *token) {
    scanner_skip_space(scanner);
    return scanner_take(scanner, token);
}

/* A rule ends only where the next one starts. */
static bool ends_sequence(const struct scanner *scanner) {
    struct scanner ahead = *scanner;
    int byte = scanner_peek(scanner);
    return byte == SCANNER_END || byte == '|' || byte == ')' || scanner_take(&ahead, "(=") ||
           (read_name(&ahead).length > 0 && take_token(&ahead, "::="));
}

/* NULL on failure. The next call moves it. */
static struct rule *find_rule(struct parser *parser, ud_text name) {
    bool is_new;
    uint32_t id = builder_intern_name(parser->builder, &parser->names, name, &is_new);
    if (grammar_failed(parser->builder)) return NULL;
    struct rule *rule = (struct rule *)pool_notes(&parser->names, id);
    if (is_new)
        *rule = (struct rule){grammar_rule(parser->builder), false,
                              (uint32_t)(name.data - parser->scanner.text.data), (uint32_t)name.length};
    return rule;
}

static grammar_expr fail_unexpected(struct scanner *scanner, const char *expected) {
    size_t start = scanner->at;
    if (scanner_character(scanner) == SCANNER_END)
        return scanner_fail(scanner, start, UD_ERR_INVALID, "expected %s, but the grammar ends", expected);
    return scanner_fail(scanner, start, UD_ERR_INVALID, "expected %s, not '%.*s'", expected,
                        (int)(scanner->at - start), scanner->text.data + start);
}

/* ---- Elements ---- */

static grammar_expr parse_choice(struct parser *parser);

static grammar_expr parse_string(struct parser *parser) {
    struct scanner *scanner = &parser->scanner;
    size_t open = scanner->at - 1;
    struct buffer text = {0};
    while (!scanner_take(scanner, "\"") && !grammar_failed(parser->builder)) {
        size_t start = scanner->at;
        int32_t code = scanner_character(scanner);
        if (code == SCANNER_END || code == '\n' || code == '\r')
            scanner_fail(scanner, open, UD_ERR_INVALID,
                         "this string is not closed on its line; write a line end as \\n");
        if (code == '\\') code = scanner_escape(scanner, NULL);
        if (code >= FIRST_SURROGATE && code <= LAST_SURROGATE)
            scanner_fail(scanner, start, UD_ERR_INVALID, "a surrogate alone is not a character");
        char bytes[4];
        if (code >= 0) buffer_append(&text, bytes, utf8_encode(code, bytes));
    }
    if (text.failed) terms_fail_memory(&parser->builder->terms);
    grammar_expr string = grammar_text(parser->builder, (ud_text){buffer_string(&text), text.length});
    buffer_free(&text);
    return string;
}

static grammar_expr parse_class(struct parser *parser) {
    struct code_set set = {0};
    bool negated = scanner_class(&parser->scanner, &set);
    grammar_expr class = grammar_class(parser->builder, set.ranges, set.count, negated);
    free(set.ranges);
    return class;
}

static grammar_expr parse_group(struct parser *parser, size_t open) {
    if (!scanner_enter_group(&parser->scanner, open)) return GRAMMAR_NOTHING;
    grammar_expr inner = parse_choice(parser);
    scanner_leave_group(&parser->scanner, open);
    return inner;
}

static grammar_expr parse_reference(struct parser *parser) {
    struct scanner *scanner = &parser->scanner;
    size_t start = scanner->at;
    ud_text name = read_name(scanner);
    if (name.length == 0) return fail_unexpected(scanner, "a string, a class, a group or a rule's name");
    for (size_t i = 0; i < COUNT_OF(macros) && scanner_peek(scanner) == '('; i++)
        if (name.length == strlen(macros[i]) && memcmp(name.data, macros[i], name.length) == 0)
            return scanner_fail(scanner, start, UD_ERR_UNSUPPORTED,
                                "%s is not supported; use a structural tag", macros[i]);
    const struct rule *rule = find_rule(parser, name);
    return rule ? rule->call : GRAMMAR_NOTHING;
}

static grammar_expr parse_element(struct parser *parser) {
    struct scanner *scanner = &parser->scanner;
    if (scanner_take(scanner, "\"")) return parse_string(parser);
    if (scanner_take(scanner, "[")) return parse_class(parser);
    if (scanner_take(scanner, "(")) return parse_group(parser, scanner->at - 1);
    if (scanner_take(scanner, ".")) return grammar_class(parser->builder, NULL, 0, true);
    return parse_reference(parser);
}

/* ---- Operators ---- */

static grammar_expr parse_repeat(struct parser *parser) {
    struct scanner *scanner = &parser->scanner;
    grammar_expr body = parse_element(parser);
    for (uint32_t min, max; scanner_skip_space(scanner), scanner_quantifier(scanner, &min, &max);)
        body = grammar_repeat(parser->builder, body, min, max);
    if (scanner_peek(scanner) == '{')
        scanner_fail(scanner, scanner->at, UD_ERR_INVALID, "a count is written {n}, {m,n}, {m,} or {,n}");
    return body;
}

static grammar_expr parse_sequence(struct parser *parser) {
    struct terms *terms = &parser->builder->terms;
    size_t height = terms->height;
    scanner_skip_space(&parser->scanner);
    while (!ends_sequence(&parser->scanner) && terms_spend(terms, 2))
        terms_push(terms, (uint32_t[]){parse_repeat(parser)}, 1);
    return term_join(terms, height);
}

static grammar_expr parse_choice(struct parser *parser) {
    struct terms *terms = &parser->builder->terms;
    size_t height = terms->height;
    do terms_push(terms, (uint32_t[]){parse_sequence(parser)}, 1);
    while (scanner_take(&parser->scanner, "|") && terms_spend(terms, 1));
    return term_factored_choice(terms, height);
}

/* ---- Rules ---- */

static void parse_rule(struct parser *parser) {
    struct scanner *scanner = &parser->scanner;
    size_t start = scanner->at;
    ud_text name = read_name(scanner);
    if (name.length == 0) fail_unexpected(scanner, "a rule's name");
    if (!take_token(scanner, "::=")) fail_unexpected(scanner, "::= after the rule's name");
    struct rule *rule = find_rule(parser, name);
    if (!rule) return;
    if (rule->is_defined)
        scanner_fail(scanner, start, UD_ERR_INVALID, "the rule \"%.*s\" is defined twice",
                     (int)MIN(name.length, (size_t)MAX_QUOTED_NAME), name.data);
    rule->is_defined = true;
    grammar_expr call = rule->call;
    grammar_define(parser->builder, call, parse_choice(parser));
    /* xgrammar's hint of what follows the rule, which changes no mask. */
    if (scanner_take(scanner, "(=")) parse_group(parser, scanner->at - 2);
    scanner_skip_space(scanner);
}

static grammar_expr find_root(struct parser *parser) {
    grammar_expr root = GRAMMAR_NOTHING;
    for (uint32_t id = 0; id < parser->names.end; id++) {
        const struct rule *rule = (const struct rule *)pool_notes(&parser->names, id);
        const char *name = parser->scanner.text.data + rule->at;
        if (!rule->is_defined)
            return scanner_fail(&parser->scanner, rule->at, UD_ERR_INVALID,
                                "the rule \"%.*s\" is not defined",
                                (int)MIN(rule->length, (uint32_t)MAX_QUOTED_NAME), name);
        if (rule->length == strlen("root") && memcmp(name, "root", rule->length) == 0) root = rule->call;
    }
    return root ? root
                : grammar_fail(parser->builder, UD_ERR_INVALID,
                               "the grammar has no rule named \"root\" to start from");
}

grammar_expr grammar_from_ebnf(struct grammar_builder *builder, ud_text source) {
    struct parser parser = {.scanner = {.builder = builder, .text = source, .dialect = DIALECT_EBNF},
                            .builder = builder,
                            .names.note_words = sizeof(struct rule) / sizeof(uint32_t)};
    scanner_start(&parser.scanner);
    scanner_take(&parser.scanner, "\xEF\xBB\xBF"); /* the byte-order mark of a file that was sent as it is */
    scanner_skip_space(&parser.scanner);
    while (scanner_peek(&parser.scanner) != SCANNER_END) parse_rule(&parser);
    grammar_expr root = grammar_failed(builder) ? GRAMMAR_NOTHING : find_root(&parser);
    pool_free(&parser.names);
    return root;
}
