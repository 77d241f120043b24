/* Statements, other than loops, and calls of macros. */
#include "text/jinja/builtin.h"
#include "text/jinja/evaluate.h"

static void assign_attribute(struct run *run, const struct scope *scope, const struct node *target,
                             struct value value) {
    struct value object = jinja_evaluate(run, scope, target->child[0]);
    struct dict *dict = jinja_expect(run, object, KIND(NAMESPACE), "a namespace to set an attribute of").dict;
    uint32_t count = dict->count;
    jinja_check_attribute_name(run, target->value);
    jinja_dict_set(run, dict, target->value, value);
    if (dict->count != count || !jinja_is(value, KINDS_NUMBER | KIND(NONE))) run->escapes++;
}

static void unpack(struct run *run, struct scope *scope, const struct node *targets, struct value value) {
    struct value sequence = jinja_iterate(run, value);
    size_t count = 0;
    for (const struct node *target = targets; target; target = target->next) count++;
    if (count != sequence.count)
        jinja_fail(run, "cannot unpack %u values into %zu names", sequence.count, count);
    for (size_t i = 0; targets; targets = targets->next)
        jinja_assign(run, scope, targets, jinja_at(sequence, i++));
}

void jinja_assign(struct run *run, struct scope *scope, const struct node *target, struct value value) {
    jinja_enter(run);
    if (target->kind == NODE_NAME)
        jinja_dict_set(run, &scope->names, target->value, value);
    else if (target->kind == NODE_ATTRIBUTE)
        assign_attribute(run, scope, target, value);
    else
        unpack(run, scope, target->child[0], value);
    jinja_leave(run);
}

/* A `break` or `continue` inside a block of text abandons the text. */
static enum flow capture(struct run *run, const struct scope *scope, const struct node *node,
                         struct value *value) {
    struct scope *inner = jinja_new_scope(run, scope);
    size_t begin = jinja_begin_text(run);
    enum flow flow = jinja_execute(run, inner, node->child[0]);
    *value = jinja_end_text(run, begin);
    if (flow == FLOW_NEXT) *value = jinja_filter_text(run, inner, node->child[1], *value);
    return flow;
}

static enum flow print_or_set(struct run *run, struct scope *scope, const struct node *node) {
    const struct node *source = node->child[node->kind == NODE_SET];
    struct value value;
    if (source->kind == NODE_CAPTURE) {
        enum flow flow = capture(run, scope, source, &value);
        if (flow != FLOW_NEXT) return flow;
        if (node->kind == NODE_PRINT) jinja_expect(run, value, KIND(STRING), "a string from a filter block");
    } else {
        value = jinja_evaluate(run, scope, source);
    }
    if (node->kind == NODE_SET)
        jinja_assign(run, scope, node->child[0], value);
    else
        jinja_write_str(run, value);
    return FLOW_NEXT;
}

static enum flow execute_if(struct run *run, struct scope *scope, const struct node *node) {
    for (const struct node *branch = node->child[0]; branch; branch = branch->next)
        if (!branch->child[0] || jinja_truth(jinja_evaluate(run, scope, branch->child[0])))
            return jinja_execute(run, scope, branch->child[1]);
    return FLOW_NEXT;
}

static enum flow execute_with(struct run *run, const struct scope *scope, const struct node *node) {
    struct scope *inner = jinja_new_scope(run, scope);
    for (const struct node *pair = node->child[0]; pair; pair = pair->next)
        jinja_assign(run, inner, pair->child[0], jinja_evaluate(run, scope, pair->child[1]));
    return jinja_execute(run, inner, node->child[1]);
}

enum flow jinja_execute(struct run *run, struct scope *scope, const struct node *statements) {
    enum flow flow = FLOW_NEXT;
    jinja_enter(run);
    for (const struct node *node = statements; node && flow == FLOW_NEXT; node = node->next) {
        run->line = node->line;
        switch (node->kind) {
        case NODE_IF: flow = execute_if(run, scope, node); break;
        case NODE_FOR: flow = jinja_execute_for(run, scope, node); break;
        case NODE_WITH: flow = execute_with(run, scope, node); break;
        case NODE_BREAK: flow = FLOW_BREAK; break;
        case NODE_CONTINUE: flow = FLOW_CONTINUE; break;
        default: flow = print_or_set(run, scope, node);
        }
    }
    jinja_leave(run);
    return flow;
}

/* Gives how many parameters there are. A parameter without an argument is left absent. */
static size_t bind_positional(struct run *run, struct scope *scope, const struct node *definition,
                              struct list given) {
    size_t count = 0;
    for (const struct node *parameter = definition->child[0]; parameter; parameter = parameter->next, count++)
        jinja_assign(run, scope, parameter->child[0],
                     count < given.count ? given.items[count] : JINJA_ABSENT);
    if (given.count > count && !(definition->flags & FLAG_VARARGS))
        jinja_fail(run, "macro '%.*s' takes at most %zu arguments", JINJA_QUOTE(definition->value), count);
    return count;
}

/* Gives those that match no parameter. */
static struct dict *bind_keywords(struct run *run, struct scope *scope, const struct node *definition,
                                  const struct dict *given) {
    struct dict *surplus = JINJA_NEW(run, struct dict, 0);
    for (size_t i = 0; i < given->count; i++) {
        const struct dict_entry *entry = &given->entries[i];
        struct value *bound = jinja_dict_find(run, &scope->names, entry->key);
        if (bound && bound->kind == VALUE_ABSENT)
            *bound = entry->value;
        else if (definition->flags & FLAG_KWARGS)
            jinja_dict_set(run, surplus, entry->key, entry->value);
        else
            jinja_fail(run, "macro '%.*s' takes no further argument '%.*s'", JINJA_QUOTE(definition->value),
                       JINJA_QUOTE(entry->key));
    }
    return surplus;
}

/* A default may read any parameter, so all become undefined before the first is evaluated. */
static void bind_defaults(struct run *run, struct scope *scope, const struct node *definition) {
    bool *missing = jinja_allocate(run, scope->names.count, sizeof *missing);
    size_t count = scope->names.count, index = 0;
    for (size_t i = 0; i < count; i++) {
        struct dict_entry *entry = &scope->names.entries[i];
        missing[i] = entry->value.kind == VALUE_ABSENT;
        if (missing[i]) entry->value = jinja_undefined(entry->key);
    }
    for (const struct node *parameter = definition->child[0]; parameter && index < count;
         parameter = parameter->next)
        if (missing[index++] && parameter->child[1])
            jinja_assign(run, scope, parameter->child[0], jinja_evaluate(run, scope, parameter->child[1]));
}

static struct scope *bind_arguments(struct run *run, const struct macro *macro,
                                    const struct arguments *arguments) {
    const struct node *definition = macro->definition;
    struct scope *scope = jinja_new_scope(run, macro->scope);
    size_t count = bind_positional(run, scope, definition, arguments->positional);
    if (definition->flags & FLAG_CALLER)
        jinja_dict_set(run, &scope->names, jinja_ascii("caller"), JINJA_ABSENT);
    struct dict *surplus = bind_keywords(run, scope, definition, &arguments->keywords);
    if (definition->flags & FLAG_KWARGS)
        jinja_dict_set(run, &scope->names, jinja_ascii("kwargs"), jinja_dict(surplus));
    if (definition->flags & FLAG_VARARGS) {
        struct value all = jinja_list(VALUE_TUPLE, arguments->positional);
        jinja_dict_set(run, &scope->names, jinja_ascii("varargs"),
                       jinja_slice(run, all, jinja_int((int64_t)count), JINJA_NONE, JINJA_NONE));
    }
    bind_defaults(run, scope, definition);
    return scope;
}

struct value jinja_call_macro(struct run *run, const struct macro *macro, const struct arguments *arguments) {
    size_t begin = jinja_begin_text(run);
    jinja_execute(run, bind_arguments(run, macro, arguments), macro->definition->child[1]);
    return jinja_end_text(run, begin);
}
