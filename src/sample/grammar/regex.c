/* Parses regular expressions. */
#include "sample/grammar/regex.h"

#include <stdlib.h>

#include "sample/grammar/compile.h"
#include "sample/grammar/scanner.h"

/* A repetition that holds an assertion is written out. */
enum { MAX_UNROLLED = 128 };

enum flag { IGNORES_CASE = 1, DOT_IS_ALL = 2, IS_VERBOSE = 4 };

struct parser {
    struct scanner scanner;
    struct grammar_builder *builder;
    struct regex_options options;
    unsigned flags;
    struct regex_node *nodes; /* number 0 matches nothing, and stands in after a failure */
    size_t count, capacity;
};

static const struct {
    const char *opening, *name;
} refusals[] = {
    {"(?<=", "look-behinds"}, {"(?<!", "look-behinds"},      {"(?P=", "back-references"},
    {"(?>", "atomic groups"}, {"(?(", "conditional groups"}, {"(?R", "recursive patterns"},
};

static const struct {
    const char *text;
    enum regex_kind kind;
} anchors[] = {
    {"^", REGEX_START},          {"\\A", REGEX_START}, {"$", REGEX_END},
    {"\\Z", REGEX_END},          {"\\z", REGEX_END},   {"\\b", REGEX_BOUNDARY},
    {"\\B", REGEX_NOT_BOUNDARY},
};

static uint32_t add_node(struct parser *parser, struct regex_node node) {
    if (!grammar_spend(parser->builder, 4)) return 0;
    if (!ARRAY_RESERVE(parser->nodes, parser->capacity, parser->count + 1))
        return terms_fail_memory(&parser->builder->terms);
    parser->nodes[parser->count] = node;
    return (uint32_t)parser->count++;
}

/* Takes the place of the nodes from `first` on. */
static uint32_t add_plain(struct parser *parser, size_t first, grammar_expr plain) {
    parser->count = first;
    return add_node(parser, (struct regex_node){.kind = REGEX_PLAIN, .plain = plain});
}

static void link_sibling(struct parser *parser, uint32_t *last, uint32_t node) {
    if (node == 0) return;
    parser->nodes[node].previous_sibling = *last;
    *last = node;
}

/* A sequence or a choice of the siblings that end with `last`, which were made from node `first` on. */
static uint32_t add_parent(struct parser *parser, enum regex_kind kind, size_t first, uint32_t last) {
    const struct regex_node *nodes = parser->nodes;
    for (uint32_t child = last; child; child = nodes[child].previous_sibling)
        if (nodes[child].kind != REGEX_PLAIN)
            return add_node(parser, (struct regex_node){.kind = kind, .last_child = last});
    struct terms *terms = &parser->builder->terms;
    size_t height = terms->height;
    grammar_expr rest = GRAMMAR_EMPTY;
    for (uint32_t child = last; child; child = nodes[child].previous_sibling) {
        if (kind == REGEX_CHOICE)
            terms_push(terms, &nodes[child].plain, 1);
        else
            rest = term_sequence(terms, nodes[child].plain, rest);
    }
    return add_plain(parser, first, kind == REGEX_CHOICE ? term_factored_choice(terms, height) : rest);
}

/* ---- Characters ---- */

/* Frees the set. */
static grammar_expr spell(struct parser *parser, struct code_set *set, bool negated) {
    code_set_settle(parser->builder, set, negated);
    grammar_expr expr = GRAMMAR_NOTHING;
    if (set->count > 0 && !grammar_failed(parser->builder))
        expr = parser->options.spell ? parser->options.spell(parser->builder, set->ranges, set->count)
                                     : grammar_class(parser->builder, set->ranges, set->count, false);
    free(set->ranges);
    return expr;
}

static void add_line_ends(struct parser *parser, struct code_set *set) {
    static const struct code_range ends[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
    if (!(parser->flags & DOT_IS_ALL))
        code_set_join(parser->builder, set, ends, parser->options.search ? COUNT_OF(ends) : 1, false);
}

static grammar_expr parse_character(struct parser *parser) {
    struct scanner *scanner = &parser->scanner;
    struct code_set set = {0};
    bool negated = false;
    if (scanner_take(scanner, ".")) {
        add_line_ends(parser, &set);
        negated = true;
    } else if (scanner_take(scanner, "[")) {
        negated = scanner_class(scanner, &set);
    } else {
        int32_t code =
            scanner_take(scanner, "\\") ? scanner_escape(scanner, &set) : scanner_character(scanner);
        code_set_add(parser->builder, &set, code, code);
    }
    if (parser->flags & IGNORES_CASE) code_set_add_cases(parser->builder, &set);
    return spell(parser, &set, negated);
}

/* ---- Groups ---- */

static uint32_t parse_choice(struct parser *parser);

static void skip_past(struct scanner *scanner, size_t open, const char *end) {
    while (!scanner_take(scanner, end))
        if (scanner_character(scanner) == SCANNER_END) {
            scanner_fail(scanner, open, UD_ERR_INVALID, "this group has no %s", end);
            return;
        }
}

/* After "(?". Returns whether the group goes on, rather than setting flags for what follows it. */
static bool parse_flags(struct parser *parser, size_t open) {
    struct scanner *scanner = &parser->scanner;
    for (bool is_on = true;;) {
        int32_t letter = scanner_character(scanner);
        unsigned flag = letter == 'i'   ? IGNORES_CASE
                        : letter == 's' ? DOT_IS_ALL
                        : letter == 'x' ? IS_VERBOSE
                                        : 0;
        if (letter == ':' || letter == ')') return letter == ':';
        if (letter == '-')
            is_on = false;
        else if (flag)
            parser->flags = is_on ? parser->flags | flag : parser->flags & ~flag;
        else if (letter >= 'a' && letter <= 'z')
            return scanner_fail(scanner, open, UD_ERR_UNSUPPORTED,
                                "the flag %c is not supported; i, s and x are", letter);
        else
            return scanner_fail(scanner, open, UD_ERR_INVALID, "this is not a known kind of group");
    }
}

static uint32_t parse_group(struct parser *parser) {
    struct scanner *scanner = &parser->scanner;
    size_t open = scanner->at - 1;
    unsigned outer_flags = parser->flags;
    enum regex_kind kind = REGEX_PLAIN;
    if (scanner_take(scanner, "?="))
        kind = REGEX_AHEAD;
    else if (scanner_take(scanner, "?!"))
        kind = REGEX_NOT_AHEAD;
    else if (scanner_take(scanner, "?P<") || scanner_take(scanner, "?<"))
        skip_past(scanner, open, ">");
    else if (scanner_take(scanner, "?") && !parse_flags(parser, open))
        return add_plain(parser, parser->count, GRAMMAR_EMPTY);
    if (!scanner_enter_group(scanner, open)) return 0;
    uint32_t inner = parse_choice(parser);
    scanner_leave_group(scanner, open);
    parser->flags = outer_flags;
    return kind == REGEX_PLAIN ? inner
                               : add_node(parser, (struct regex_node){.kind = kind, .last_child = inner});
}

/* ---- Operators ---- */

static void skip_ignored(struct parser *parser) {
    for (;;) {
        if (parser->flags & IS_VERBOSE) scanner_skip_space(&parser->scanner);
        size_t open = parser->scanner.at;
        if (!scanner_take(&parser->scanner, "(?#")) return;
        skip_past(&parser->scanner, open, ")");
    }
}

static uint32_t parse_atom(struct parser *parser) {
    struct scanner *scanner = &parser->scanner;
    size_t start = scanner->at;
    uint32_t min, max;
    if (scanner_quantifier(scanner, &min, &max))
        return scanner_fail(scanner, start, UD_ERR_INVALID, "this %c has nothing to repeat",
                            scanner->text.data[start]);
    for (size_t i = 0; i < COUNT_OF(refusals); i++)
        if (scanner_take(scanner, refusals[i].opening))
            return scanner_fail(scanner, start, UD_ERR_UNSUPPORTED, "%s, such as %s, are not supported",
                                refusals[i].name, refusals[i].opening);
    for (size_t i = 0; i < COUNT_OF(anchors); i++)
        if (scanner_take(scanner, anchors[i].text))
            return add_node(parser, (struct regex_node){.kind = anchors[i].kind});
    return scanner_take(scanner, "(") ? parse_group(parser)
                                      : add_plain(parser, parser->count, parse_character(parser));
}

static uint32_t parse_repeat(struct parser *parser) {
    struct scanner *scanner = &parser->scanner;
    size_t first = parser->count;
    uint32_t body = parse_atom(parser), min, max;
    skip_ignored(parser);
    size_t start = scanner->at;
    if (!scanner_quantifier(scanner, &min, &max)) return body;
    if (scanner_take(scanner, "+"))
        return scanner_fail(scanner, start, UD_ERR_UNSUPPORTED, "possessive quantifiers are not supported");
    scanner_take(scanner, "?"); /* a lazy one matches the same texts */
    if (parser->nodes[body].kind == REGEX_PLAIN)
        return add_plain(parser, first, grammar_repeat(parser->builder, parser->nodes[body].plain, min, max));
    if (max > MAX_UNROLLED)
        return scanner_fail(
            scanner, start, UD_ERR_UNSUPPORTED,
            "an anchor, a \\b or a look-ahead can be repeated at most %d times; move it out of the "
            "group, or give a count",
            MAX_UNROLLED);
    return add_node(parser,
                    (struct regex_node){.kind = REGEX_REPEAT, .last_child = body, .min = min, .max = max});
}

static uint32_t parse_sequence(struct parser *parser) {
    size_t first = parser->count;
    uint32_t last = 0;
    for (int byte; skip_ignored(parser),
                   (byte = scanner_peek(&parser->scanner)) != SCANNER_END && byte != '|' && byte != ')';)
        link_sibling(parser, &last, parse_repeat(parser));
    return add_parent(parser, REGEX_SEQUENCE, first, last);
}

static uint32_t parse_choice(struct parser *parser) {
    size_t first = parser->count;
    uint32_t last = 0;
    do link_sibling(parser, &last, parse_sequence(parser));
    while (scanner_take(&parser->scanner, "|"));
    return add_parent(parser, REGEX_CHOICE, first, last);
}

static grammar_expr parse_pattern(struct parser *parser) {
    struct grammar_builder *builder = parser->builder;
    uint32_t root = parse_choice(parser);
    if (scanner_peek(&parser->scanner) == ')')
        scanner_fail(&parser->scanner, parser->scanner.at, UD_ERR_INVALID, "this ) closes no group");
    if (parser->nodes[root].kind == REGEX_PLAIN && !parser->options.search) return parser->nodes[root].plain;
    struct code_set word = {0};
    code_set_add_word_characters(builder, &word, false);
    struct regex_tree tree = {builder, parser->nodes, .word_character = spell(parser, &word, false)};
    tree.character = spell(parser, &(struct code_set){0}, true);
    return regex_resolve(&tree, root, parser->options.search);
}

grammar_expr grammar_regex(struct grammar_builder *builder, ud_text pattern, struct regex_options options) {
    struct parser parser = {.scanner = {.builder = builder,
                                        .text = pattern,
                                        .dialect = options.search ? DIALECT_JAVASCRIPT : DIALECT_PYTHON},
                            .builder = builder,
                            .options = options};
    add_plain(&parser, 0, GRAMMAR_NOTHING);
    grammar_expr expr =
        parser.nodes && scanner_start(&parser.scanner) ? parse_pattern(&parser) : GRAMMAR_NOTHING;
    free(parser.nodes);
    return grammar_failed(builder) ? GRAMMAR_NOTHING : expr;
}

grammar_expr grammar_from_regex(struct grammar_builder *builder, ud_text source) {
    return grammar_regex(builder, source, (struct regex_options){0});
}
