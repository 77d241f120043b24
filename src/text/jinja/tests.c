/* What may follow `is`. */
#include "text/jinja/builtin.h"
#include "text/jinja/string_ops.h"

static struct value is_kind(const struct call *call) {
    return jinja_bool(jinja_is(call->self, call->variant));
}

static struct value is_constant(const struct call *call) {
    return jinja_bool(call->self.kind == VALUE_BOOL && call->self.integer == call->variant);
}

static struct value is_related(const struct call *call) {
    return jinja_operate(call->run, call->variant, call->self, call->arg[0]);
}

static struct value has_remainder(const struct call *call) {
    struct value remainder =
        jinja_operate(call->run, OP_MODULO, call->self, jinja_or(call->arg[0], jinja_int(2)));
    return jinja_bool(jinja_equal(call->run, remainder, jinja_int(call->variant)));
}

static struct value has_case(const struct call *call) {
    return jinja_bool(jinja_has_only_case(call->run, jinja_str(call->run, call->self), call->variant));
}

static struct value is_same(const struct call *call) {
    struct value a = call->self, b = call->arg[0];
    if (a.kind != b.kind || a.kind == VALUE_UNDEFINED) return jinja_bool(false);
    if (jinja_is(a, KINDS_NUMBER | KIND(NONE) | KIND(STRING)))
        return jinja_bool(jinja_equal(call->run, a, b));
    return jinja_bool(a.count == b.count && a.items == b.items);
}

static struct value is_escaped(const struct call *call) {
    return jinja_bool(call->self.markup);
}

static struct value names_builtin(const struct call *call) {
    return jinja_bool(call->self.kind == VALUE_STRING && jinja_find_builtin(call->variant, call->self));
}

const struct builtin jinja_tests[] = {
    {"defined", is_kind, .variant = ~KIND(UNDEFINED)},
    {"undefined", is_kind, .variant = KIND(UNDEFINED)},
    {"none", is_kind, .variant = KIND(NONE)},
    {"boolean", is_kind, .variant = KIND(BOOL)},
    {"integer", is_kind, .variant = KIND(INT)},
    {"float", is_kind, .variant = KIND(FLOAT)},
    {"number", is_kind, .variant = KINDS_NUMBER},
    {"string", is_kind, .variant = KIND(STRING)},
    {"mapping", is_kind, .variant = KIND(DICT)},
    {"sequence", is_kind, .variant = KINDS_SIZED & ~KINDS_VIEW},
    {"iterable", is_kind, .variant = KINDS_SIZED | KIND(GENERATOR) | KIND(LOOP)},
    {"callable", is_kind, .variant = KIND(MACRO) | KIND(BUILTIN) | KIND(LOOP) | KIND(UNDEFINED)},
    {"true", is_constant, .variant = true},
    {"false", is_constant, .variant = false},
    {"==", is_related, {"other"}, 1, .variant = OP_EQUAL},
    {"eq", is_related, {"other"}, 1, .variant = OP_EQUAL},
    {"equalto", is_related, {"other"}, 1, .variant = OP_EQUAL},
    {"!=", is_related, {"other"}, 1, .variant = OP_NOT_EQUAL},
    {"ne", is_related, {"other"}, 1, .variant = OP_NOT_EQUAL},
    {"<", is_related, {"other"}, 1, .variant = OP_LESS},
    {"lt", is_related, {"other"}, 1, .variant = OP_LESS},
    {"lessthan", is_related, {"other"}, 1, .variant = OP_LESS},
    {"<=", is_related, {"other"}, 1, .variant = OP_LESS_EQUAL},
    {"le", is_related, {"other"}, 1, .variant = OP_LESS_EQUAL},
    {">", is_related, {"other"}, 1, .variant = OP_GREATER},
    {"gt", is_related, {"other"}, 1, .variant = OP_GREATER},
    {"greaterthan", is_related, {"other"}, 1, .variant = OP_GREATER},
    {">=", is_related, {"other"}, 1, .variant = OP_GREATER_EQUAL},
    {"ge", is_related, {"other"}, 1, .variant = OP_GREATER_EQUAL},
    {"in", is_related, {"seq"}, 1, .variant = OP_IN},
    {"odd", has_remainder, .variant = 1},
    {"even", has_remainder, .variant = 0},
    {"divisibleby", has_remainder, {"num"}, 1, .variant = 0},
    {"lower", has_case, .variant = CLASS_LOWER},
    {"upper", has_case, .variant = CLASS_UPPER},
    {"sameas", is_same, {"other"}, .required = 1},
    {"escaped", is_escaped, .required = 0},
    {"filter", names_builtin, .variant = FAMILY_FILTER},
    {"test", names_builtin, .variant = FAMILY_TEST},
    {0},
};
