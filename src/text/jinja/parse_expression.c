#include "text/jinja/parser.h"

static _Noreturn void fail_expected(struct parser *parser, const char *quote, const char *wanted) {
    static const char *const descriptions[] = {[TOKEN_TEXT] = "text",
                                               [TOKEN_STRING] = "a string",
                                               [TOKEN_NUMBER] = "a number",
                                               [TOKEN_END] = "the end of the template"};
    const char *found = descriptions[parser->token->kind];
    struct value word = parser_take(parser);
    if (found) jinja_fail(parser->run, "expected %s%s%s, not %s", quote, wanted, quote, found);
    jinja_fail(parser->run, "expected %s%s%s, not '%.*s'", quote, wanted, quote, JINJA_QUOTE(word));
}

void jinja_parse_word(struct parser *parser, const char *word) {
    if (!parser_accept(parser, word)) fail_expected(parser, "'", word);
}

struct value jinja_parse_name(struct parser *parser) {
    if (parser->token->kind != TOKEN_NAME) fail_expected(parser, "", "a name");
    return parser_take(parser);
}

bool jinja_parse_more(struct parser *parser, const char *closer, bool is_first) {
    if (is_first || parser_accept(parser, ",")) return !parser_accept(parser, closer);
    jinja_parse_word(parser, closer);
    return false;
}

struct node *jinja_parse_tuple(struct parser *parser, struct node *(*parse_item)(struct parser *parser)) {
    struct node *first = parse_item(parser), **tail = &first->next;
    if (!token_is(parser->token, ",")) return first;
    while (parser_accept(parser, ",") && !token_is(parser->token, ")") && !token_is(parser->token, "}}") &&
           !token_is(parser->token, "%}"))
        tail = node_append(tail, parse_item(parser));
    return parser_node(parser, NODE_TUPLE, first, NULL);
}

static struct node *parse_pair(struct parser *parser) {
    struct node *key = jinja_parse_expression(parser);
    jinja_parse_word(parser, ":");
    return parser_node(parser, NODE_PAIR, key, jinja_parse_expression(parser));
}

static struct node *parse_chain(struct parser *parser, struct node *(*parse_item)(struct parser *parser),
                                const char *closer) {
    struct node *first = NULL, **tail = &first;
    while (jinja_parse_more(parser, closer, tail == &first)) tail = node_append(tail, parse_item(parser));
    return first;
}

static struct node *parse_word(struct parser *parser) {
    struct value name = parser_take(parser);
    if (jinja_spells(name, "true") || jinja_spells(name, "True"))
        return parser_leaf(parser, NODE_LITERAL, jinja_bool(true));
    if (jinja_spells(name, "false") || jinja_spells(name, "False"))
        return parser_leaf(parser, NODE_LITERAL, jinja_bool(false));
    if (jinja_spells(name, "none") || jinja_spells(name, "None"))
        return parser_leaf(parser, NODE_LITERAL, JINJA_NONE);
    return parser_leaf(parser, NODE_NAME, name);
}

static struct node *parse_strings(struct parser *parser) {
    size_t begin = jinja_begin_text(parser->run);
    while (parser->token->kind == TOKEN_STRING) jinja_write_str(parser->run, parser_take(parser));
    return parser_leaf(parser, NODE_LITERAL, jinja_end_text(parser->run, begin));
}

struct node *jinja_parse_primary(struct parser *parser) {
    if (parser->token->kind == TOKEN_NAME) return parse_word(parser);
    if (parser->token->kind == TOKEN_STRING) return parse_strings(parser);
    if (parser->token->kind == TOKEN_NUMBER) return parser_leaf(parser, NODE_LITERAL, parser_take(parser));
    if (parser_accept(parser, "["))
        return parser_node(parser, NODE_LIST, parse_chain(parser, jinja_parse_expression, "]"), NULL);
    if (parser_accept(parser, "{"))
        return parser_node(parser, NODE_DICT, parse_chain(parser, parse_pair, "}"), NULL);
    if (!parser_accept(parser, "(")) fail_expected(parser, "", "an expression");
    if (parser_accept(parser, ")")) return parser_node(parser, NODE_TUPLE, NULL, NULL);
    struct node *inner = jinja_parse_tuple(parser, jinja_parse_expression);
    jinja_parse_word(parser, ")");
    return inner;
}

static struct node *parse_argument(struct parser *parser) {
    if (parser_accept(parser, "*"))
        return parser_node(parser, NODE_SPREAD, jinja_parse_expression(parser), NULL);
    if (parser_accept(parser, "**"))
        return parser_node(parser, NODE_SPREAD_KEYWORDS, jinja_parse_expression(parser), NULL);
    if (parser->token->kind != TOKEN_NAME || !token_is(parser->token->next, "="))
        return jinja_parse_expression(parser);
    struct node *keyword = parser_leaf(parser, NODE_KEYWORD, parser_take(parser));
    parser_take(parser);
    keyword->child[0] = jinja_parse_expression(parser);
    return keyword;
}

/* After the opening bracket. */
static struct node *parse_arguments(struct parser *parser) {
    struct node *arguments = parse_chain(parser, parse_argument, ")");
    bool positions_ended = false;
    for (const struct node *at = arguments; at; at = at->next) {
        bool is_special =
            at->kind == NODE_KEYWORD || at->kind == NODE_SPREAD || at->kind == NODE_SPREAD_KEYWORDS;
        if (positions_ended && !is_special) jinja_fail(parser->run, "positional arguments must come first");
        positions_ended = is_special;
    }
    return arguments;
}

static struct node *parse_call(struct parser *parser, struct node *callee) {
    struct node *call = parser_node(parser, NODE_CALL, callee, NULL);
    call->child[1] = parse_arguments(parser);
    return call;
}

static struct node *parse_bound(struct parser *parser) {
    return token_is(parser->token, ":") || token_is(parser->token, "]") ? NULL
                                                                        : jinja_parse_expression(parser);
}

static struct node *parse_subscript(struct parser *parser, struct node *object) {
    struct node *node = parser_node(parser, NODE_ITEM, object, NULL);
    if (token_is(parser->token, "]"))
        node->child[1] = parser_node(parser, NODE_TUPLE, NULL, NULL);
    else if (!token_is(parser->token, ":"))
        node->child[1] = jinja_parse_tuple(parser, jinja_parse_expression);
    for (int i = 2; i <= 3 && parser_accept(parser, ":"); i++) {
        node->kind = NODE_SLICE;
        node->child[i] = parse_bound(parser);
    }
    jinja_parse_word(parser, "]");
    return node;
}

static struct node *parse_attribute(struct parser *parser, struct node *object) {
    if (parser->token->value.kind == VALUE_INT)
        return parser_node(parser, NODE_ITEM, object, jinja_parse_primary(parser));
    struct node *node = parser_leaf(parser, NODE_ATTRIBUTE, jinja_parse_name(parser));
    node->child[0] = object;
    return node;
}

static struct node *parse_postfixes(struct parser *parser, struct node *node) {
    for (;;) {
        if (parser_accept(parser, "."))
            node = parse_attribute(parser, node);
        else if (parser_accept(parser, "["))
            node = parse_subscript(parser, node);
        else if (parser_accept(parser, "("))
            node = parse_call(parser, node);
        else
            return node;
    }
}

struct node *jinja_parse_filters(struct parser *parser, struct node *subject) {
    do {
        struct node *filter = parser_leaf(parser, NODE_FILTER, jinja_parse_name(parser));
        filter->child[0] = subject;
        if (parser_accept(parser, "(")) filter->child[1] = parse_arguments(parser);
        subject = filter;
    } while (parser_accept(parser, "|"));
    return subject;
}

/* As in `x is divisibleby 3`. */
static bool starts_bare_argument(const struct token *token) {
    if (token->kind == TOKEN_NAME)
        return !token_is(token, "else") && !token_is(token, "or") && !token_is(token, "and");
    return token->kind == TOKEN_STRING || token->kind == TOKEN_NUMBER || token_is(token, "[") ||
           token_is(token, "{");
}

static struct node *parse_test(struct parser *parser, struct node *subject) {
    bool negated = parser_accept(parser, "not");
    struct node *test = parser_leaf(parser, NODE_TEST, jinja_parse_name(parser));
    test->child[0] = subject;
    if (parser_accept(parser, "("))
        test->child[1] = parse_arguments(parser);
    else if (token_is(parser->token, "is"))
        jinja_fail(parser->run, "tests cannot be chained with 'is'");
    else if (starts_bare_argument(parser->token))
        test->child[1] = parse_postfixes(parser, jinja_parse_primary(parser));
    return negated ? parser_node(parser, NODE_NOT, test, NULL) : test;
}

static struct node *parse_signed(struct parser *parser) {
    bool negative = parser_accept(parser, "-");
    if (!negative && !parser_accept(parser, "+")) return parse_postfixes(parser, jinja_parse_primary(parser));
    jinja_enter(parser->run);
    struct node *node = parser_node(parser, NODE_SIGN, parse_signed(parser), NULL);
    node->operation = negative ? OP_SUBTRACT : OP_ADD;
    jinja_leave(parser->run);
    return node;
}

static struct node *parse_filtered(struct parser *parser) {
    for (struct node *node = parse_signed(parser);;) {
        if (parser_accept(parser, "|"))
            node = jinja_parse_filters(parser, node);
        else if (parser_accept(parser, "is"))
            node = parse_test(parser, node);
        else if (parser_accept(parser, "("))
            node = parse_call(parser, node);
        else
            return node;
    }
}

static bool accept_operation(struct parser *parser, enum operation first, enum operation last,
                             enum operation *found) {
    for (*found = first; *found <= last; ++*found)
        if (parser_accept(parser, jinja_operation_symbol(*found))) return true;
    return false;
}

/* From the loosest to the tightest. All group to the left, ** too. */
static const enum operation precedence[][2] = {
    {OP_ADD, OP_SUBTRACT}, {OP_JOIN, OP_JOIN}, {OP_MULTIPLY, OP_MODULO}, {OP_POWER, OP_POWER}};

static struct node *parse_binary(struct parser *parser, size_t level) {
    if (level == COUNT_OF(precedence)) return parse_filtered(parser);
    jinja_enter(parser->run);
    struct node *node = parse_binary(parser, level + 1);
    for (enum operation operation;
         accept_operation(parser, precedence[level][0], precedence[level][1], &operation);) {
        node = parser_node(parser, NODE_BINARY, node, NULL);
        node->operation = operation;
        node->child[1] = parse_binary(parser, level + 1);
    }
    jinja_leave(parser->run);
    return node;
}

static bool accept_comparison(struct parser *parser, enum operation *found) {
    if (accept_operation(parser, OP_EQUAL, OP_IN, found)) return true;
    *found = OP_NOT_IN;
    return token_is(parser->token->next, "in") && parser_accept(parser, "not") && parser_accept(parser, "in");
}

static struct node *parse_comparison(struct parser *parser) {
    struct node *first = parse_binary(parser, 0), *operands = NULL, **tail = &operands;
    for (enum operation operation; accept_comparison(parser, &operation);) {
        struct node *operand = parser_node(parser, NODE_OPERAND, parse_binary(parser, 0), NULL);
        operand->operation = operation;
        tail = node_append(tail, operand);
    }
    return operands ? parser_node(parser, NODE_COMPARE, first, operands) : first;
}

static struct node *parse_negation(struct parser *parser) {
    jinja_enter(parser->run);
    struct node *node = parser_accept(parser, "not")
                            ? parser_node(parser, NODE_NOT, parse_negation(parser), NULL)
                            : parse_comparison(parser);
    jinja_leave(parser->run);
    return node;
}

static struct node *parse_conjunction(struct parser *parser) {
    struct node *node = parse_negation(parser);
    while (parser_accept(parser, "and")) node = parser_node(parser, NODE_AND, node, parse_negation(parser));
    return node;
}

struct node *jinja_parse_disjunction(struct parser *parser) {
    struct node *node = parse_conjunction(parser);
    while (parser_accept(parser, "or")) node = parser_node(parser, NODE_OR, node, parse_conjunction(parser));
    return node;
}

struct node *jinja_parse_expression(struct parser *parser) {
    jinja_enter(parser->run);
    struct node *node = jinja_parse_disjunction(parser);
    while (parser_accept(parser, "if")) {
        node = parser_node(parser, NODE_CHOICE, jinja_parse_disjunction(parser), node);
        if (parser_accept(parser, "else")) node->child[2] = jinja_parse_expression(parser);
    }
    jinja_leave(parser->run);
    return node;
}
