/* Statements. Those with a body that yields text (macros, call blocks, block sets, filter blocks) become
 * an expression inside a NODE_SET or a NODE_PRINT. */
#include "text/jinja/parser.h"

static struct node *parse_statements(struct parser *parser, const char *const *enders);

static bool is_any(const struct token *token, const char *const *words) {
    while (*words && !token_is(token, *words)) words++;
    return *words != NULL;
}

/* The rest of the opening tag, then statements up to a tag that starts with one of `enders`. */
static struct node *parse_body(struct parser *parser, const char *const *enders) {
    parser_accept(parser, ":");
    jinja_parse_word(parser, "%}");
    int line = parser->run->line;
    struct node *body = parse_statements(parser, enders);
    if (parser->token->kind != TOKEN_END) return body;
    parser->run->line = line;
    jinja_fail(parser->run, "the block has no '%s'", enders[0]);
}

static struct node *parse_body_until(struct parser *parser, const char *ender) {
    struct node *body = parse_body(parser, (const char *[]){ender, NULL});
    parser_take(parser);
    return body;
}

static void check_target(struct parser *parser, const struct node *target) {
    if (target->kind == NODE_TUPLE)
        for (const struct node *item = target->child[0]; item; item = item->next) check_target(parser, item);
    else if (target->kind != NODE_NAME)
        jinja_fail(parser->run, "only names can be assigned to");
}

static struct node *parse_target(struct parser *parser) {
    struct node *target = jinja_parse_primary(parser);
    check_target(parser, target);
    return target;
}

static struct node *parse_target_or_attribute(struct parser *parser) {
    struct node *target = parse_target(parser);
    if (target->kind != NODE_NAME || !parser_accept(parser, ".")) return target;
    struct node *attribute = parser_leaf(parser, NODE_ATTRIBUTE, jinja_parse_name(parser));
    attribute->child[0] = target;
    return attribute;
}

static struct node *parse_if(struct parser *parser) {
    struct node *node = parser_node(parser, NODE_IF, NULL, NULL), **tail = &node->child[0];
    do {
        struct node *condition = jinja_parse_tuple(parser, jinja_parse_disjunction);
        struct node *body = parse_body(parser, (const char *[]){"endif", "elif", "else", NULL});
        tail = node_append(tail, parser_node(parser, NODE_BRANCH, condition, body));
    } while (parser_accept(parser, "elif"));
    if (parser_accept(parser, "else"))
        *tail = parser_node(parser, NODE_BRANCH, NULL, parse_body_until(parser, "endif"));
    else
        parser_take(parser);
    return node;
}

static struct node *parse_for(struct parser *parser) {
    struct node *node = parser_node(parser, NODE_FOR, NULL, NULL);
    node->child[FOR_TARGET] = jinja_parse_tuple(parser, parse_target);
    jinja_parse_word(parser, "in");
    node->child[FOR_SEQUENCE] = jinja_parse_tuple(parser, jinja_parse_disjunction);
    if (parser_accept(parser, "if")) node->child[FOR_CONDITION] = jinja_parse_expression(parser);
    if (parser_accept(parser, "recursive")) node->flags = FLAG_RECURSIVE;
    node->child[FOR_BODY] = parse_body(parser, (const char *[]){"endfor", "else", NULL});
    if (parser_accept(parser, "else"))
        node->child[FOR_ELSE] = parse_body_until(parser, "endfor");
    else
        parser_take(parser);
    return node;
}

static struct node *parse_capture(struct parser *parser, bool has_filters, const char *ender) {
    struct node *filters = has_filters ? jinja_parse_filters(parser, NULL) : NULL;
    return parser_node(parser, NODE_CAPTURE, parse_body_until(parser, ender), filters);
}

static struct node *parse_set(struct parser *parser) {
    struct node *node =
        parser_node(parser, NODE_SET, jinja_parse_tuple(parser, parse_target_or_attribute), NULL);
    node->child[1] = parser_accept(parser, "=") ? jinja_parse_tuple(parser, jinja_parse_expression)
                                                : parse_capture(parser, parser_accept(parser, "|"), "endset");
    return node;
}

static struct node *parse_filter_block(struct parser *parser) {
    return parser_node(parser, NODE_PRINT, parse_capture(parser, true, "endfilter"), NULL);
}

static struct node *parse_with(struct parser *parser) {
    struct node *pairs = NULL, **tail = &pairs;
    for (bool is_first = true; !token_is(parser->token, "%}"); is_first = false) {
        if (!is_first) jinja_parse_word(parser, ",");
        struct node *target = jinja_parse_tuple(parser, parse_target);
        jinja_parse_word(parser, "=");
        tail = node_append(tail, parser_node(parser, NODE_PAIR, target, jinja_parse_expression(parser)));
    }
    return parser_node(parser, NODE_WITH, pairs, parse_body_until(parser, "endwith"));
}

/* After the opening bracket. */
static struct node *parse_parameters(struct parser *parser) {
    struct node *parameters = NULL, **tail = &parameters;
    bool has_default = false;
    for (bool is_first = true; jinja_parse_more(parser, ")", is_first); is_first = false) {
        struct node *name = parser_leaf(parser, NODE_NAME, jinja_parse_name(parser));
        struct node *fallback = parser_accept(parser, "=") ? jinja_parse_expression(parser) : NULL;
        if (has_default && !fallback)
            jinja_fail(parser->run, "'%.*s' needs a default, as those before it have",
                       JINJA_QUOTE(name->value));
        has_default = fallback != NULL;
        tail = node_append(tail, parser_node(parser, NODE_PAIR, name, fallback));
    }
    return parameters;
}

static struct node *parse_macro_body(struct parser *parser, struct value name, struct node *parameters,
                                     const char *ender) {
    struct node *macro = parser_node(parser, NODE_MACRO, parameters, parse_body_until(parser, ender));
    macro->value = name;
    return macro;
}

static struct node *parse_macro(struct parser *parser) {
    struct node *name = parser_leaf(parser, NODE_NAME, jinja_parse_name(parser));
    jinja_parse_word(parser, "(");
    struct node *parameters = parse_parameters(parser);
    return parser_node(parser, NODE_SET, name, parse_macro_body(parser, name->value, parameters, "endmacro"));
}

static struct node *parse_call_block(struct parser *parser) {
    struct node *parameters = parser_accept(parser, "(") ? parse_parameters(parser) : NULL;
    struct node *call = jinja_parse_expression(parser);
    if (call->kind != NODE_CALL) jinja_fail(parser->run, "'call' must be followed by a call");
    struct node *caller = parser_leaf(parser, NODE_KEYWORD, jinja_ascii("caller"));
    caller->child[0] = parse_macro_body(parser, caller->value, parameters, "endcall");
    caller->next = call->child[1];
    call->child[1] = caller;
    return parser_node(parser, NODE_PRINT, call, NULL);
}

/* transformers marks the assistant's words with it, for training. To the text it is a scope and no more. */
static struct node *parse_generation(struct parser *parser) {
    struct node *macro = parse_macro_body(parser, jinja_ascii("generation"), NULL, "endgeneration");
    return parser_node(parser, NODE_PRINT, parser_node(parser, NODE_CALL, macro, NULL), NULL);
}

static struct node *parse_break(struct parser *parser) {
    return parser_node(parser, NODE_BREAK, NULL, NULL);
}

static struct node *parse_continue(struct parser *parser) {
    return parser_node(parser, NODE_CONTINUE, NULL, NULL);
}

static const struct {
    const char *name;
    struct node *(*parse)(struct parser *parser);
} tags[] = {
    {"if", parse_if},           {"for", parse_for},
    {"set", parse_set},         {"macro", parse_macro},
    {"call", parse_call_block}, {"filter", parse_filter_block},
    {"with", parse_with},       {"generation", parse_generation},
    {"break", parse_break},     {"continue", parse_continue},
};

static struct node *parse_tag(struct parser *parser, const char *awaited) {
    struct value name = jinja_parse_name(parser);
    for (size_t i = 0; i < COUNT_OF(tags); i++) {
        if (!jinja_spells(name, tags[i].name)) continue;
        struct node *node = tags[i].parse(parser);
        jinja_parse_word(parser, "%}");
        return node;
    }
    if (awaited) jinja_fail(parser->run, "unknown tag '%.*s' before '%s'", JINJA_QUOTE(name), awaited);
    jinja_fail(parser->run, "unknown tag '%.*s'", JINJA_QUOTE(name));
}

static struct node *parse_print(struct parser *parser) {
    if (!parser_accept(parser, "{{"))
        return parser_node(parser, NODE_PRINT, parser_leaf(parser, NODE_LITERAL, parser_take(parser)), NULL);
    struct node *expression = jinja_parse_tuple(parser, jinja_parse_expression);
    jinja_parse_word(parser, "}}");
    return parser_node(parser, NODE_PRINT, expression, NULL);
}

static struct node *parse_statements(struct parser *parser, const char *const *enders) {
    struct node *first = NULL, **tail = &first;
    jinja_enter(parser->run);
    while (parser->token->kind != TOKEN_END) {
        bool is_tag = parser_accept(parser, "{%");
        if (is_tag && is_any(parser->token, enders)) break;
        tail = node_append(tail, is_tag ? parse_tag(parser, enders[0]) : parse_print(parser));
    }
    jinja_leave(parser->run);
    return first;
}

struct node *jinja_parse(struct run *run, const struct token *tokens) {
    return parse_statements(&(struct parser){run, tokens}, (const char *[]){NULL});
}
