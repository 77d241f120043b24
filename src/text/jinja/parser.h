/* What the parsers of statements and of expressions share. Both descend as jinja2's grammar does. */
#pragma once

#include "text/jinja/syntax.h"

struct parser {
    struct run *run;
    const struct token *token; /* the next one */
};

/* Whether a token is this keyword or symbol. */
static inline bool token_is(const struct token *token, const char *word) {
    return (token->kind == TOKEN_NAME || token->kind == TOKEN_SYMBOL) && jinja_spells(token->value, word);
}

static inline struct value parser_take(struct parser *parser) {
    const struct token *token = parser->token;
    parser->token = token->next;
    parser->run->line = token->line;
    return token->value;
}

static inline bool parser_accept(struct parser *parser, const char *word) {
    if (!token_is(parser->token, word)) return false;
    parser_take(parser);
    return true;
}

static inline struct node *parser_node(struct parser *parser, enum node_kind kind, struct node *first,
                                       struct node *second) {
    return JINJA_NEW(parser->run, struct node, .kind = kind, .line = parser->run->line,
                     .child = {first, second});
}

static inline struct node *parser_leaf(struct parser *parser, enum node_kind kind, struct value value) {
    return JINJA_NEW(parser->run, struct node, .kind = kind, .line = parser->run->line, .value = value);
}

/* Links a node to the end of a chain, and gives the new end. */
static inline struct node **node_append(struct node **tail, struct node *node) {
    *tail = node;
    return &node->next;
}

void jinja_parse_word(struct parser *parser, const char *word);
struct value jinja_parse_name(struct parser *parser);

struct node *jinja_parse_expression(struct parser *parser);
struct node *jinja_parse_disjunction(struct parser *parser); /* an expression that stops before `if` */
struct node *jinja_parse_primary(struct parser *parser);

/* One item, or several with commas and no brackets. */
struct node *jinja_parse_tuple(struct parser *parser, struct node *(*parse_item)(struct parser *parser));

/* Whether another item follows in brackets; passes the comma before it, or the closer. */
bool jinja_parse_more(struct parser *parser, const char *closer, bool is_first);

/* NAME(ARGUMENTS) | NAME ..., after the first bar. */
struct node *jinja_parse_filters(struct parser *parser, struct node *subject);
