/* The walk over the tree that renders it. */
#pragma once

#include "text/jinja/syntax.h"

/* The template has a scope, and so has each turn of a loop, call of a macro and block that yields text.
 * `set` binds in the innermost, which is why only a namespace carries a value out of a loop. */
struct scope {
    struct dict names;
    const struct scope *outer;
};

struct macro {
    const struct node *definition;
    const struct scope *scope;
};

/* How a run of statements ended. */
enum flow { FLOW_NEXT, FLOW_BREAK, FLOW_CONTINUE };

static inline struct scope *jinja_new_scope(struct run *run, const struct scope *outer) {
    return JINJA_NEW(run, struct scope, .outer = outer);
}

/* ---- evaluate.c ---- */

struct value jinja_evaluate(struct run *run, const struct scope *scope, const struct node *node);

/* A chain of filters whose innermost has no subject, applied to `text`. */
struct value jinja_filter_text(struct run *run, const struct scope *scope, const struct node *filter,
                               struct value text);

/* ---- execute.c ---- */

enum flow jinja_execute(struct run *run, struct scope *scope, const struct node *statements);
void jinja_assign(struct run *run, struct scope *scope, const struct node *target, struct value value);
struct value jinja_call_macro(struct run *run, const struct macro *macro, const struct arguments *arguments);

/* ---- loop.c ---- */

enum flow jinja_execute_for(struct run *run, const struct scope *scope, const struct node *node);

/* Absent if a loop has none of this name. */
struct value jinja_loop_attribute(struct run *run, struct loop *loop, struct value name);

/* loop(items), loop.cycle(...) and loop.changed(...). */
struct value jinja_loop_recurse(struct run *run, const struct loop *loop, const struct arguments *arguments);
struct value jinja_loop_cycle(struct run *run, const struct loop *loop, struct list choices);
bool jinja_loop_changed(struct run *run, struct loop *loop, struct list values);
