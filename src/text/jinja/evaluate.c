/* Expressions. */
#include "text/jinja/evaluate.h"

#include "text/jinja/builtin.h"

static struct value evaluate_name(struct run *run, const struct scope *scope, const struct node *node) {
    for (; scope; scope = scope->outer) {
        const struct value *found = jinja_dict_find(run, &scope->names, node->value);
        if (found) return *found;
        jinja_charge(run, 1);
    }
    const struct builtin *global = jinja_find_builtin(FAMILY_GLOBAL, node->value);
    return global ? (struct value){.kind = VALUE_BUILTIN, .builtin = global} : jinja_undefined(node->value);
}

static struct value evaluate_items(struct run *run, const struct scope *scope, const struct node *node) {
    struct list list = {0};
    for (const struct node *item = node->child[0]; item; item = item->next)
        jinja_push(run, &list, jinja_evaluate(run, scope, item));
    return jinja_list(node->kind == NODE_LIST ? VALUE_LIST : VALUE_TUPLE, list);
}

static struct value evaluate_dict(struct run *run, const struct scope *scope, const struct node *node) {
    struct dict *dict = JINJA_NEW(run, struct dict, 0);
    for (const struct node *pair = node->child[0]; pair; pair = pair->next) {
        struct value key = jinja_evaluate(run, scope, pair->child[0]);
        jinja_dict_set(run, dict, key, jinja_evaluate(run, scope, pair->child[1]));
    }
    return jinja_dict(dict);
}

static struct value evaluate_attribute(struct run *run, const struct scope *scope, const struct node *node) {
    return jinja_get_attribute(run, jinja_evaluate(run, scope, node->child[0]), node->value);
}

static struct value evaluate_item(struct run *run, const struct scope *scope, const struct node *node) {
    struct value object = jinja_evaluate(run, scope, node->child[0]);
    return jinja_get_item(run, object, jinja_evaluate(run, scope, node->child[1]));
}

static struct value evaluate_slice(struct run *run, const struct scope *scope, const struct node *node) {
    struct value parts[4];
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        parts[i] = node->child[i] ? jinja_evaluate(run, scope, node->child[i]) : JINJA_NONE;
    return jinja_slice(run, parts[0], parts[1], parts[2], parts[3]);
}

static void add_keyword(struct run *run, struct arguments *arguments, struct value name, struct value value) {
    jinja_expect(run, name, KIND(STRING), "a string as an argument's name");
    if (jinja_dict_find(run, &arguments->keywords, name))
        jinja_fail(run, "the argument '%.*s' is given twice", JINJA_QUOTE(name));
    jinja_dict_set(run, &arguments->keywords, name, value);
}

static void spread(struct run *run, struct arguments *arguments, struct value value, bool as_keywords) {
    if (as_keywords) {
        const struct dict *dict = jinja_expect(run, value, KIND(DICT), "a dict after '**'").dict;
        for (size_t i = 0; i < dict->count; i++)
            add_keyword(run, arguments, dict->entries[i].key, dict->entries[i].value);
    } else {
        struct value sequence = jinja_iterate(run, value);
        for (size_t i = 0; i < sequence.count; i++)
            jinja_push(run, &arguments->positional, jinja_at(sequence, i));
    }
}

static struct arguments evaluate_arguments(struct run *run, const struct scope *scope,
                                           const struct node *node) {
    struct arguments arguments = {0};
    for (; node; node = node->next) {
        if (node->kind == NODE_KEYWORD)
            add_keyword(run, &arguments, node->value, jinja_evaluate(run, scope, node->child[0]));
        else if (node->kind == NODE_SPREAD || node->kind == NODE_SPREAD_KEYWORDS)
            spread(run, &arguments, jinja_evaluate(run, scope, node->child[0]),
                   node->kind == NODE_SPREAD_KEYWORDS);
        else
            jinja_push(run, &arguments.positional, jinja_evaluate(run, scope, node));
    }
    return arguments;
}

static struct value evaluate_call(struct run *run, const struct scope *scope, const struct node *node) {
    struct value callee = jinja_evaluate(run, scope, node->child[0]);
    struct arguments arguments = evaluate_arguments(run, scope, node->child[1]);
    if (callee.kind == VALUE_MACRO) return jinja_call_macro(run, callee.macro, &arguments);
    if (callee.kind == VALUE_LOOP) return jinja_loop_recurse(run, callee.loop, &arguments);
    if (callee.kind == VALUE_UNDEFINED && node->child[0]->kind == NODE_ATTRIBUTE &&
        jinja_method_mutates(callee))
        jinja_fail(run, "'%.*s' is not allowed: a template cannot change a list or a dict",
                   JINJA_QUOTE(callee));
    jinja_expect(run, callee, KIND(BUILTIN), "something to call");
    return jinja_call_builtin(run, callee.builtin, callee.self ? *callee.self : JINJA_ABSENT, &arguments);
}

static struct value apply(struct run *run, const struct scope *scope, const struct node *node,
                          struct value subject) {
    const struct builtin *builtin = node->builtin;
    if (!builtin)
        builtin =
            jinja_require_builtin(run, node->kind == NODE_FILTER ? FAMILY_FILTER : FAMILY_TEST, node->value);
    struct arguments arguments = evaluate_arguments(run, scope, node->child[1]);
    return jinja_call_builtin(run, builtin, subject, &arguments);
}

static struct value evaluate_filter_or_test(struct run *run, const struct scope *scope,
                                            const struct node *node) {
    return apply(run, scope, node, jinja_evaluate(run, scope, node->child[0]));
}

struct value jinja_filter_text(struct run *run, const struct scope *scope, const struct node *filter,
                               struct value text) {
    if (!filter) return text;
    jinja_enter(run);
    run->line = filter->line;
    text = apply(run, scope, filter, jinja_filter_text(run, scope, filter->child[0], text));
    jinja_leave(run);
    return text;
}

static struct value evaluate_not(struct run *run, const struct scope *scope, const struct node *node) {
    return jinja_bool(!jinja_truth(jinja_evaluate(run, scope, node->child[0])));
}

static struct value evaluate_sign(struct run *run, const struct scope *scope, const struct node *node) {
    struct value number =
        jinja_expect(run, jinja_evaluate(run, scope, node->child[0]), KINDS_NUMBER, "a number");
    return jinja_operate(run, OP_MULTIPLY, number, jinja_int(node->operation == OP_SUBTRACT ? -1 : 1));
}

static struct value evaluate_logic(struct run *run, const struct scope *scope, const struct node *node) {
    struct value left = jinja_evaluate(run, scope, node->child[0]);
    return jinja_truth(left) == (node->kind == NODE_OR) ? left : jinja_evaluate(run, scope, node->child[1]);
}

static struct value evaluate_binary(struct run *run, const struct scope *scope, const struct node *node) {
    struct value left = jinja_evaluate(run, scope, node->child[0]);
    return jinja_operate(run, node->operation, left, jinja_evaluate(run, scope, node->child[1]));
}

static struct value evaluate_comparison(struct run *run, const struct scope *scope, const struct node *node) {
    struct value left = jinja_evaluate(run, scope, node->child[0]);
    for (const struct node *operand = node->child[1]; operand; operand = operand->next) {
        struct value right = jinja_evaluate(run, scope, operand->child[0]);
        if (!jinja_truth(jinja_operate(run, operand->operation, left, right))) return jinja_bool(false);
        left = right;
    }
    return jinja_bool(true);
}

static struct value evaluate_choice(struct run *run, const struct scope *scope, const struct node *node) {
    const struct node *chosen = node->child[jinja_truth(jinja_evaluate(run, scope, node->child[0])) ? 1 : 2];
    return chosen ? jinja_evaluate(run, scope, chosen) : jinja_undefined(jinja_ascii("else"));
}

static struct value evaluate_macro(struct run *run, const struct scope *scope, const struct node *node) {
    return (struct value){.kind = VALUE_MACRO, .macro = JINJA_NEW(run, struct macro, node, scope)};
}

struct value jinja_evaluate(struct run *run, const struct scope *scope, const struct node *node) {
    static struct value (*const evaluators[])(struct run *, const struct scope *, const struct node *) = {
        [NODE_NAME] = evaluate_name,
        [NODE_LIST] = evaluate_items,
        [NODE_TUPLE] = evaluate_items,
        [NODE_DICT] = evaluate_dict,
        [NODE_ATTRIBUTE] = evaluate_attribute,
        [NODE_ITEM] = evaluate_item,
        [NODE_SLICE] = evaluate_slice,
        [NODE_CALL] = evaluate_call,
        [NODE_FILTER] = evaluate_filter_or_test,
        [NODE_TEST] = evaluate_filter_or_test,
        [NODE_NOT] = evaluate_not,
        [NODE_SIGN] = evaluate_sign,
        [NODE_AND] = evaluate_logic,
        [NODE_OR] = evaluate_logic,
        [NODE_BINARY] = evaluate_binary,
        [NODE_COMPARE] = evaluate_comparison,
        [NODE_CHOICE] = evaluate_choice,
        [NODE_MACRO] = evaluate_macro,
    };
    int outer_line = run->line;
    run->line = node->line;
    jinja_enter(run);
    struct value value = node->kind == NODE_LITERAL ? node->value : evaluators[node->kind](run, scope, node);
    jinja_leave(run);
    run->line = outer_line;
    return value;
}
