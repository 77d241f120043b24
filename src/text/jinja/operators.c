#include <math.h>

#include "text/jinja/value.h"

const char *jinja_operation_symbol(enum operation operation) {
    static const char *const symbols[] = {
        [OP_ADD] = "+",           [OP_SUBTRACT] = "-",       [OP_MULTIPLY] = "*", [OP_DIVIDE] = "/",
        [OP_FLOOR_DIVIDE] = "//", [OP_MODULO] = "%",         [OP_POWER] = "**",   [OP_JOIN] = "~",
        [OP_EQUAL] = "==",        [OP_NOT_EQUAL] = "!=",     [OP_LESS] = "<",     [OP_LESS_EQUAL] = "<=",
        [OP_GREATER] = ">",       [OP_GREATER_EQUAL] = ">=", [OP_IN] = "in",      [OP_NOT_IN] = "not in",
    };
    return symbols[operation];
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent; exponent >>= 1) {
        if ((exponent & 1) && __builtin_mul_overflow(*result, base, result)) return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return true;
    }
    return false;
}

/* Python's quotients round down, so a remainder takes the sign of the divisor. */
static bool integer_overflows(enum operation operation, int64_t a, int64_t b, int64_t *result) {
    switch (operation) {
    case OP_ADD: return __builtin_add_overflow(a, b, result);
    case OP_SUBTRACT: return __builtin_sub_overflow(a, b, result);
    case OP_MULTIPLY: return __builtin_mul_overflow(a, b, result);
    case OP_POWER: return power_overflows(a, b, result);
    default: break;
    }
    if (b == -1) return __builtin_mul_overflow(a, operation == OP_MODULO ? 0 : -1, result);
    bool adjust = a % b != 0 && (a < 0) != (b < 0);
    *result = operation == OP_MODULO ? a % b + adjust * b : a / b - adjust;
    return false;
}

static double real_result(struct run *run, enum operation operation, double a, double b) {
    switch (operation) {
    case OP_ADD: return a + b;
    case OP_SUBTRACT: return a - b;
    case OP_MULTIPLY: return a * b;
    case OP_DIVIDE: return a / b;
    case OP_POWER:
        if (isfinite(a) && isfinite(b) && !isfinite(pow(a, b)))
            jinja_fail(run, "%g ** %g is not a float", a, b);
        return pow(a, b);
    default: break;
    }
    double remainder = fmod(a, b);
    bool adjust = remainder != 0 && (remainder < 0) != (b < 0);
    if (operation == OP_MODULO) return adjust ? remainder + b : copysign(remainder, b);
    double quotient = round((a - remainder) / b - adjust);
    return quotient != 0 ? quotient : copysign(0, a / b);
}

static struct value calculate(struct run *run, enum operation operation, struct value left,
                              struct value right) {
    bool divides = operation == OP_DIVIDE || operation == OP_FLOOR_DIVIDE || operation == OP_MODULO;
    if (divides && !jinja_truth(right)) jinja_fail(run, "division by zero");
    if (left.kind == VALUE_FLOAT || right.kind == VALUE_FLOAT || operation == OP_DIVIDE ||
        (operation == OP_POWER && right.integer < 0))
        return jinja_float(real_result(run, operation, jinja_real_of(run, left), jinja_real_of(run, right)));
    int64_t result;
    if (integer_overflows(operation, left.integer, right.integer, &result))
        jinja_fail(run, "the result of '%s' does not fit in a 64-bit integer",
                   jinja_operation_symbol(operation));
    return jinja_int(result);
}

static struct value add_sequences(struct run *run, struct value left, struct value right) {
    if (!left.markup && !right.markup) return jinja_concatenate(run, left, right);
    struct value sum = jinja_concatenate(run, jinja_escape(run, left), jinja_escape(run, right));
    sum.markup = true;
    return sum;
}

static struct value repeat(struct run *run, struct value sequence, int64_t times) {
    if (sequence.kind == VALUE_STRING) {
        size_t begin = jinja_begin_text(run);
        jinja_write_repeated(run, sequence.text, sequence.size, times);
        struct value repeated = jinja_end_text(run, begin);
        repeated.markup = sequence.markup;
        return repeated;
    }
    size_t copies = times > 0 ? (size_t)times : 0;
    struct list list = {.items = jinja_allocate(run, copies, sequence.count * sizeof *list.items),
                        .count = copies * sequence.count};
    jinja_charge(run, list.count);
    for (size_t i = 0; i < list.count; i++) list.items[i] = sequence.items[i % sequence.count];
    return jinja_list(sequence.kind, list);
}

static struct value arithmetic(struct run *run, enum operation operation, struct value left,
                               struct value right) {
    const int sequences = KINDS_ARRAY | KIND(STRING);
    if (jinja_is(left, KINDS_NUMBER) && jinja_is(right, KINDS_NUMBER))
        return calculate(run, operation, left, right);
    if (operation == OP_ADD && left.kind == right.kind && jinja_is(left, sequences))
        return add_sequences(run, left, right);
    if (operation == OP_MULTIPLY && jinja_is(left, sequences) && jinja_is(right, KINDS_INTEGER))
        return repeat(run, left, right.integer);
    if (operation == OP_MULTIPLY && jinja_is(right, sequences) && jinja_is(left, KINDS_INTEGER))
        return repeat(run, right, left.integer);
    if (operation == OP_MODULO && left.kind == VALUE_STRING) return jinja_format_percent(run, left, right);
    jinja_require_defined(run, left);
    jinja_require_defined(run, right);
    jinja_fail(run, "cannot apply '%s' to %s and %s", jinja_operation_symbol(operation),
               jinja_type_name(left), jinja_type_name(right));
}

static struct value join(struct run *run, struct value left, struct value right) {
    struct value joined = jinja_concatenate(run, jinja_str(run, left), jinja_str(run, right));
    joined.markup = false;
    return joined;
}

struct value jinja_operate(struct run *run, enum operation operation, struct value left, struct value right) {
    switch (operation) {
    case OP_JOIN: return join(run, left, right);
    case OP_EQUAL: return jinja_bool(jinja_equal(run, left, right));
    case OP_NOT_EQUAL: return jinja_bool(!jinja_equal(run, left, right));
    case OP_LESS: return jinja_bool(jinja_order(run, left, right) & ORDER_LESS);
    case OP_LESS_EQUAL: return jinja_bool(jinja_order(run, left, right) & (ORDER_LESS | ORDER_EQUAL));
    case OP_GREATER: return jinja_bool(jinja_order(run, left, right) & ORDER_GREATER);
    case OP_GREATER_EQUAL: return jinja_bool(jinja_order(run, left, right) & (ORDER_GREATER | ORDER_EQUAL));
    case OP_IN: return jinja_bool(jinja_contains(run, right, left));
    case OP_NOT_IN: return jinja_bool(!jinja_contains(run, right, left));
    default: return arithmetic(run, operation, left, right);
    }
}
