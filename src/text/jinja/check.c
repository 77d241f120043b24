#include "text/jinja/builtin.h"
#include "text/jinja/syntax.h"

/* Where a node stands. */
struct place {
    bool in_loop;
    /* Under an `if`, in its own scope. jinja2 lets an unknown filter pass there until it is reached. */
    bool conditional;
};

static int special_name_flag(struct value name) {
    return jinja_spells(name, "caller")    ? FLAG_CALLER
           : jinja_spells(name, "varargs") ? FLAG_VARARGS
           : jinja_spells(name, "kwargs")  ? FLAG_KWARGS
                                           : 0;
}

static struct place place_of_child(const struct node *node, int index, struct place place) {
    struct place scope = {.in_loop = place.in_loop};
    switch (node->kind) {
    case NODE_IF:
    case NODE_CHOICE: return (struct place){.in_loop = place.in_loop, .conditional = true};
    case NODE_MACRO: return (struct place){0};
    case NODE_CAPTURE: return scope;
    case NODE_WITH: return index == 0 ? place : scope;
    case NODE_FOR:
        scope.in_loop = index == FOR_BODY || (place.in_loop && !(node->flags & FLAG_RECURSIVE));
        return index == FOR_SEQUENCE ? place : scope;
    default: return place;
    }
}

static void check_node(struct run *run, struct node *node, struct place place) {
    run->line = node->line;
    if (node->kind == NODE_FILTER || node->kind == NODE_TEST) {
        enum builtin_family family = node->kind == NODE_FILTER ? FAMILY_FILTER : FAMILY_TEST;
        node->builtin = place.conditional ? jinja_find_builtin(family, node->value)
                                          : jinja_require_builtin(run, family, node->value);
    } else if ((node->kind == NODE_BREAK || node->kind == NODE_CONTINUE) && !place.in_loop) {
        jinja_fail(run, "'%s' is outside a loop", node->kind == NODE_BREAK ? "break" : "continue");
    }
}

/* Gives the flags of the special names that the chain mentions. */
static int check_chain(struct run *run, struct node *node, struct place place) {
    int mentioned = 0;
    jinja_enter(run);
    for (; node; node = node->next) {
        check_node(run, node, place);
        int inside = node->kind == NODE_NAME ? special_name_flag(node->value) : 0;
        for (int i = 0; i < MAX_CHILDREN; i++)
            if (node->child[i]) inside |= check_chain(run, node->child[i], place_of_child(node, i, place));
        mentioned |= inside;
        if (node->kind != NODE_MACRO) continue;
        for (const struct node *parameter = node->child[0]; parameter; parameter = parameter->next)
            inside &= ~special_name_flag(parameter->child[0]->value);
        node->flags = inside;
    }
    jinja_leave(run);
    return mentioned;
}

void jinja_check(struct run *run, struct node *body) {
    check_chain(run, body, (struct place){0});
}
