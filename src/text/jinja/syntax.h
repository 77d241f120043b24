/* From source to tokens to a tree. */
#pragma once

#include "text/jinja/value.h"

enum token_kind {
    TOKEN_TEXT,
    TOKEN_SYMBOL, /* an operator, a bracket, or one of {{ }} {% %} */
    TOKEN_NAME,
    TOKEN_STRING,
    TOKEN_NUMBER,
    TOKEN_END,
};

struct token {
    enum token_kind kind;
    int line;
    struct value value;
    struct token *next; /* the last points to itself */
};

/* Each comment lists the node's children in order. `?` may be NULL, and `...` is a chain through `next`. */
enum node_kind {
    NODE_LITERAL,   /* `value` */
    NODE_NAME,      /* `value` */
    NODE_LIST,      /* items... */
    NODE_TUPLE,     /* items... */
    NODE_DICT,      /* pairs... */
    NODE_PAIR,      /* key or target, value; for a parameter: name, default? */
    NODE_ATTRIBUTE, /* object; `value` */
    NODE_ITEM,      /* object, key */
    NODE_SLICE,     /* object, start?, stop?, step? */
    NODE_CALL,      /* callee, arguments... */
    NODE_FILTER,    /* subject?, arguments...; `value`. A block's text stands in for a missing subject */
    NODE_TEST,      /* subject, arguments...; `value` */
    NODE_KEYWORD,   /* argument; `value` */
    NODE_SPREAD,    /* the operand of * */
    NODE_SPREAD_KEYWORDS, /* the operand of ** */
    NODE_NOT,             /* operand */
    NODE_SIGN,            /* operand; `operation` */
    NODE_AND,             /* left, right */
    NODE_OR,              /* left, right */
    NODE_BINARY,          /* left, right; `operation` */
    NODE_COMPARE,         /* first, operands... */
    NODE_OPERAND,         /* right side; `operation` */
    NODE_CHOICE,          /* condition, then, otherwise? */
    NODE_CAPTURE,         /* body..., filters? */
    NODE_MACRO,           /* parameters..., body...; `value`, `flags` */

    NODE_PRINT,  /* expression */
    NODE_IF,     /* branches... */
    NODE_BRANCH, /* condition?, body... */
    NODE_FOR,    /* target, sequence, condition?, body..., else...; `flags` */
    NODE_SET,    /* target, expression */
    NODE_WITH,   /* pairs..., body... */
    NODE_BREAK,
    NODE_CONTINUE,
};

enum { FOR_TARGET, FOR_SEQUENCE, FOR_CONDITION, FOR_BODY, FOR_ELSE, MAX_CHILDREN };

/* A macro accepts a caller and surplus arguments only if its body mentions them. */
enum { FLAG_RECURSIVE = 1, FLAG_CALLER = 2, FLAG_VARARGS = 4, FLAG_KWARGS = 8 };

struct node {
    enum node_kind kind;
    enum operation operation;
    int line, flags;
    struct value value;
    const struct builtin *builtin; /* of a filter or a test; NULL if there is none of that name */
    struct node *child[MAX_CHILDREN], *next;
};

const struct token *jinja_lex(struct run *run, ud_text source);
struct node *jinja_parse(struct run *run, const struct token *tokens);

/* Resolves filters and tests, sets macros' flags, and refuses what jinja2's compiler would. */
void jinja_check(struct run *run, struct node *body);
