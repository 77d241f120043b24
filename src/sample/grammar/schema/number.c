/* Numbers as text. A range is cut out of all numbers by comparing digits with those of its bounds. */
#include <float.h>
#include <math.h>
#include <stdio.h>

#include "sample/grammar/schema/compiler.h"

enum {
    MAX_DIGITS = 40,     /* on each side of the point, so that a number cannot run on for ever */
    MAX_EXPONENT = 99,   /* with those digits, far from overflowing a double */
    EXACT_DIGITS = 15,   /* a double holds this many */
    MAX_DIVISOR = 4096,  /* of multipleOf, without its point and its zeros */
    DECIMAL_BYTES = 384, /* for any double, with no exponent */
};

/* A number without its sign. The fraction does not end in 0. */
struct decimal {
    char digits[DECIMAL_BYTES];
    uint32_t whole, fraction; /* how many digits come before and after the point */
};

/* The fewest digits that read back as the same double. */
static struct decimal decimal_of(long double number) {
    char text[DECIMAL_BYTES] = "";
    number = fabsl(number);
    if (number == floorl(number)) {
        snprintf(text, sizeof text, "%.0Lf", number);
    } else {
        for (int places = MAX((int)-log10l(number), 1); places < DECIMAL_BYTES - 32; places++) {
            snprintf(text, sizeof text, "%.*f", places, (double)number);
            if (strtod(text, NULL) == (double)number) break;
        }
    }
    struct decimal decimal = {.whole = (uint32_t)strspn(text, "0123456789")};
    uint32_t count = 0;
    for (const char *at = text; *at; at++) /* the point is the locale's */
        if (*at >= '0' && *at <= '9') decimal.digits[count++] = *at;
    decimal.fraction = count - decimal.whole;
    return decimal;
}

void schema_number_text(long double number, struct buffer *text) {
    struct decimal decimal = decimal_of(number);
    if (number < 0) buffer_append_byte(text, '-');
    buffer_append(text, decimal.digits, decimal.whole);
    if (decimal.fraction) buffer_printf(text, ".%s", decimal.digits + decimal.whole);
}

/* ---- Ranges ---- */

static grammar_expr digits(struct grammar_builder *b, uint32_t min, uint32_t max) {
    return grammar_repeat(b, grammar_range(b, '0', '9'), min, max);
}

static grammar_expr wholes(struct grammar_builder *b, uint32_t max_digits) {
    return GRAMMAR_CHOICE(b, grammar_string(b, "0"),
                          GRAMMAR_SEQUENCE(b, grammar_range(b, '1', '9'), digits(b, 0, max_digits - 1)));
}

static grammar_expr fractions(struct grammar_builder *b, uint32_t max_digits) {
    return GRAMMAR_SEQUENCE(b, grammar_string(b, "."), digits(b, 1, max_digits));
}

/* A higher digit and then `anything`, or the same digit and then `same`. */
static grammar_expr compare_digit(struct grammar_builder *b, char digit, grammar_expr anything,
                                  grammar_expr same) {
    grammar_expr higher = digit < '9' ? grammar_range(b, digit + 1, '9') : GRAMMAR_NOTHING;
    return GRAMMAR_CHOICE(b, GRAMMAR_SEQUENCE(b, higher, anything),
                          GRAMMAR_SEQUENCE(b, grammar_range(b, digit, digit), same));
}

/* Of the numbers with no sign, exponent or leading zero, it matches those above the bound. */
static grammar_expr above(struct grammar_builder *b, const struct decimal *bound, bool or_equal) {
    grammar_expr any = digits(b, 0, GRAMMAR_UNBOUNDED);
    grammar_expr any_fraction = grammar_optional(b, fractions(b, GRAMMAR_UNBOUNDED));
    grammar_expr zeros = grammar_repeat(b, grammar_string(b, "0"), 0, GRAMMAR_UNBOUNDED);
    grammar_expr rest = or_equal ? any : GRAMMAR_SEQUENCE(b, zeros, grammar_range(b, '1', '9'), any);
    for (uint32_t i = bound->fraction; i-- > 0;)
        rest = compare_digit(b, bound->digits[bound->whole + i], any, rest);
    rest = or_equal && !bound->fraction ? any_fraction : GRAMMAR_SEQUENCE(b, grammar_string(b, "."), rest);
    for (uint32_t left = 0; left < bound->whole; left++)
        rest = compare_digit(b, bound->digits[bound->whole - 1 - left],
                             GRAMMAR_SEQUENCE(b, digits(b, left, left), any_fraction), rest);
    return GRAMMAR_CHOICE(b, rest,
                          GRAMMAR_SEQUENCE(b, digits(b, bound->whole + 1, GRAMMAR_UNBOUNDED), any_fraction));
}

/* The numbers with no sign or exponent between two bounds, of which the lower is not negative. */
static grammar_expr magnitudes(struct grammar_builder *b, struct number_bound low, struct number_bound high,
                               bool integers) {
    if (high.value < low.value) return GRAMMAR_NOTHING;
    struct decimal from = decimal_of(low.value), to = decimal_of(isinf(high.value) ? 0 : high.value);
    grammar_expr numbers = wholes(b, MAX((uint32_t)MAX_DIGITS, from.whole + 1));
    /* After more digits, a fraction could be rounded across an integer bound. */
    if (!integers)
        numbers = GRAMMAR_CHOICE(
            b, numbers,
            GRAMMAR_SEQUENCE(b, wholes(b, EXACT_DIGITS),
                             fractions(b, MAX((uint32_t)MAX_DIGITS, MAX(from.fraction, to.fraction)))));
    if (low.value > 0 || low.exclusive) numbers = grammar_both(b, numbers, above(b, &from, !low.exclusive));
    if (!isinf(high.value) && to.whole <= MAX((uint32_t)MAX_DIGITS, from.whole + 1))
        numbers = grammar_except(b, numbers, above(b, &to, high.exclusive));
    return numbers;
}

static grammar_expr exponents(struct grammar_builder *b, const char *sign, int first, int last) {
    if (first > last) return GRAMMAR_NOTHING;
    grammar_expr values =
        magnitudes(b, (struct number_bound){.value = first}, (struct number_bound){.value = last}, true);
    grammar_expr padded =
        GRAMMAR_SEQUENCE(b, grammar_string(b, "0"), grammar_both(b, values, digits(b, 1, 1)));
    grammar_expr written = grammar_string(b, sign);
    return GRAMMAR_SEQUENCE(b, *sign == '+' ? grammar_optional(b, written) : written,
                            GRAMMAR_CHOICE(b, values, padded));
}

static grammar_expr exponent_part(struct grammar_builder *b, int first, int last) {
    return GRAMMAR_SEQUENCE(
        b, GRAMMAR_CHOICE(b, grammar_string(b, "e"), grammar_string(b, "E")),
        GRAMMAR_CHOICE(b, exponents(b, "+", MAX(first, 0), last), exponents(b, "-", MAX(-last, 1), -first)));
}

/* Such as 2.5e-05, for each power of ten whose whole decade lies between the bounds. */
static grammar_expr scientific(struct grammar_builder *b, long double low, long double high) {
    if (high <= low) return GRAMMAR_NOTHING;
    int first = (int)MAX(floorl(log10l(low)), (long double)-MAX_EXPONENT);
    int last = (int)MIN(ceill(log10l(high)) - 1, (long double)MAX_EXPONENT);
    /* Both as written and as rounded to a double. */
    while (first <= last && MIN(powl(10, first), (long double)(double)powl(10, first)) < low) first++;
    while (last >= first && MAX(powl(10, last + 1), (long double)(double)powl(10, last + 1)) > high) last--;
    return GRAMMAR_SEQUENCE(b, grammar_range(b, '1', '9'), grammar_optional(b, fractions(b, MAX_DIGITS)),
                            exponent_part(b, first, last));
}

/* Parsers read 0.99999999999999999999 as 1, so an exclusive bound moves to the next double. Zero can stay. */
static struct number_bound round_inwards(struct number_bound bound, double towards) {
    if (!bound.exclusive || bound.value == 0 || fabsl(bound.value) == DBL_MAX) return bound;
    return (struct number_bound){.value = nextafter((double)bound.value, towards)};
}

static struct number_bound negated(struct number_bound bound) {
    return (struct number_bound){-bound.value, bound.exclusive};
}

/* ---- multipleOf ---- */

/* Of the numbers with no sign or exponent, it matches the multiples. */
static grammar_expr multiples(struct schema_compiler *compiler, const struct schema_node *node) {
    struct grammar_builder *b = compiler->builder;
    struct decimal step = decimal_of(schema_number(node->multiple_of));
    uint32_t length = step.whole + step.fraction, zeros = 0, divisor = 0;
    while (step.digits[length - 1] == '0') length--, zeros++;
    for (uint32_t i = 0; i < length && divisor <= MAX_DIVISOR; i++)
        divisor = divisor * 10 + (uint32_t)(step.digits[i] - '0');
    if (divisor > MAX_DIVISOR || step.fraction > EXACT_DIGITS) {
        schema_keyword_reject(&compiler->document, UD_ERR_UNSUPPORTED, node, "multipleOf",
                              "is enforced only for a whole number up to 4096 times a power of ten, with at "
                              "most 15 decimal places");
        return GRAMMAR_NOTHING;
    }
    grammar_expr multiple = grammar_multiple(b, divisor, step.fraction);
    if (zeros == 0) return multiple;

    /* Zeros are matched as text, since each remainder is a state to search. */
    grammar_expr zero = grammar_string(b, "0");
    grammar_expr scaled = GRAMMAR_SEQUENCE(b, grammar_both(b, multiple, digits(b, 1, GRAMMAR_UNBOUNDED)),
                                           grammar_repeat(b, zero, zeros, zeros));
    grammar_expr fraction =
        GRAMMAR_SEQUENCE(b, grammar_string(b, "."), grammar_repeat(b, zero, 1, GRAMMAR_UNBOUNDED));
    return GRAMMAR_SEQUENCE(b, GRAMMAR_CHOICE(b, zero, scaled), grammar_optional(b, fraction));
}

bool schema_is_multiple(struct schema_compiler *compiler, const struct conjunction *all, ud_text text) {
    if (*text.data == '-') text.data++, text.length--;
    for (size_t i = 0; i < all->count; i++)
        if (all->nodes[i]->multiple_of &&
            !grammar_matches(compiler->builder, multiples(compiler, all->nodes[i]), text))
            return false;
    return true;
}

/* ---- Numbers ---- */

/* Those on one side of zero, without the sign. */
static grammar_expr one_side(struct schema_compiler *compiler, const struct conjunction *all,
                             struct number_bound low, struct number_bound high, bool integers) {
    struct grammar_builder *b = compiler->builder;
    grammar_expr numbers = magnitudes(b, low, high, integers);
    bool stepped = false;
    for (size_t i = 0; i < all->count; i++) {
        if (!all->nodes[i]->multiple_of) continue;
        numbers = grammar_both(b, numbers, multiples(compiler, all->nodes[i]));
        stepped = true;
    }
    return integers || stepped ? numbers : GRAMMAR_CHOICE(b, numbers, scientific(b, low.value, high.value));
}

grammar_expr schema_numbers(struct schema_compiler *compiler, const struct conjunction *all,
                            const struct schema_limits *limits) {
    struct grammar_builder *b = compiler->builder;
    bool integers = !(limits->types & TYPE_FRACTION), stepped = false;
    struct number_bound low = limits->low, high = limits->high;
    for (size_t i = 0; i < all->count; i++) stepped |= all->nodes[i]->multiple_of != NULL;
    grammar_expr minus = grammar_string(b, "-");
    if (!integers && !stepped && isinf(low.value) && isinf(high.value))
        return GRAMMAR_SEQUENCE(b, grammar_optional(b, minus), wholes(b, MAX_DIGITS),
                                grammar_optional(b, fractions(b, MAX_DIGITS)),
                                grammar_optional(b, exponent_part(b, -MAX_EXPONENT, MAX_EXPONENT)));

    if (!integers) low = round_inwards(low, INFINITY), high = round_inwards(high, -INFINITY);
    const struct number_bound from_zero = {0}, past_zero = {0, true};
    grammar_expr positive = one_side(compiler, all, low.value >= 0 ? low : from_zero, high, integers);
    grammar_expr negative =
        one_side(compiler, all, high.value < 0 ? negated(high) : past_zero, negated(low), integers);
    return GRAMMAR_CHOICE(b, positive, GRAMMAR_SEQUENCE(b, minus, negative));
}
