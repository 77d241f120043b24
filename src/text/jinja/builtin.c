#include "text/jinja/builtin.h"

static const struct builtin *find_row(const struct builtin *table, struct value name) {
    if (name.size == 0) return NULL;
    for (; table->name; table++)
        if (*table->name == *name.text && jinja_spells(name, table->name)) return table;
    return NULL;
}

const struct builtin *jinja_find_builtin(enum builtin_family family, struct value name) {
    if (family != FAMILY_FILTER) return find_row(family == FAMILY_TEST ? jinja_tests : jinja_globals, name);
    const struct builtin *filter = find_row(jinja_value_filters, name);
    return filter ? filter : find_row(jinja_sequence_filters, name);
}

const struct builtin *jinja_require_builtin(struct run *run, enum builtin_family family, struct value name) {
    const struct builtin *builtin =
        jinja_find_builtin(family, jinja_expect(run, name, KIND(STRING), "a name"));
    if (builtin) return builtin;
    jinja_fail(run, "there is no %s named '%.*s'", family == FAMILY_TEST ? "test" : "filter",
               JINJA_QUOTE(name));
}

const struct builtin *jinja_find_method(struct value object, struct value name) {
    switch (object.kind) {
    case VALUE_STRING: return find_row(jinja_string_methods, name);
    case VALUE_LIST:
    case VALUE_TUPLE: return find_row(jinja_list_methods, name);
    case VALUE_DICT: return find_row(jinja_dict_methods, name);
    case VALUE_LOOP: return find_row(jinja_loop_methods, name);
    default: return NULL;
    }
}

bool jinja_method_mutates(struct value name) {
    const struct builtin *method = find_row(jinja_list_methods, name);
    if (!method) method = find_row(jinja_dict_methods, name);
    return method && (method->flags & BUILTIN_MUTATES);
}

static void bind_parameters(struct call *call, const struct builtin *builtin) {
    const struct arguments *given = call->given;
    size_t count = 0;
    while (count < MAX_PARAMETERS && builtin->parameters[count]) count++;
    if (given->positional.count > count)
        jinja_fail(call->run, "'%s' takes at most %zu arguments", builtin->name, count);
    for (size_t i = 0; i < given->positional.count; i++) call->arg[i] = given->positional.items[i];

    for (size_t i = 0; i < given->keywords.count; i++) {
        const struct dict_entry *entry = &given->keywords.entries[i];
        size_t index = given->positional.count;
        while (index < count && !jinja_spells(entry->key, builtin->parameters[index])) index++;
        if (index == count)
            jinja_fail(call->run, "'%s' takes no further argument '%.*s'", builtin->name,
                       JINJA_QUOTE(entry->key));
        call->arg[index] = entry->value;
    }
    for (int i = 0; i < builtin->required; i++)
        if (call->arg[i].kind == VALUE_ABSENT)
            jinja_fail(call->run, "'%s' needs the argument '%s'", builtin->name, builtin->parameters[i]);
}

struct value jinja_call_builtin(struct run *run, const struct builtin *builtin, struct value self,
                                const struct arguments *arguments) {
    if (!builtin->function) jinja_fail(run, "'%s' is not supported", builtin->name);
    struct call call = {.run = run, .self = self, .given = arguments, .variant = builtin->variant};
    if (!(builtin->flags & BUILTIN_VARIADIC)) bind_parameters(&call, builtin);
    jinja_enter(run); /* `map` calls filters, itself among them */
    struct value result = builtin->function(&call);
    jinja_leave(run);
    return result;
}

int64_t jinja_integer_argument(const struct call *call, int index, int64_t fallback) {
    return jinja_is(call->arg[index], KINDS_NOTHING) ? fallback
                                                     : jinja_integer_of(call->run, call->arg[index]);
}
