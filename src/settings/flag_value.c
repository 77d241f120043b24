#include "settings/flag.h"

#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json_text.h"

static const char digits[] = "0123456789";

static bool same_word(const char *text, ud_text word) {
    return strlen(text) == word.length && strncasecmp(text, word.data, word.length) == 0;
}

bool flag_parse_truth(const char *text, bool *truth) {
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on"};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcasecmp(text, words[i]) != 0) continue;
        *truth = i % 2;
        return true;
    }
    return false;
}

bool flag_parse_real(const char *text, double *real) {
    if (text[strspn(text, "+-.0123456789eE")]) return false;
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    if (!plain) return false;
    char *end;
    *real = strtod_l(text, &end, plain);
    freelocale(plain);
    return end != text && !*end && isfinite(*real);
}

/* 0 if it is no suffix. As in SGLang, only the powers of ten may follow a fraction. */
static int64_t suffix_scale(const char *suffix, bool after_fraction) {
    static const struct {
        const char *suffix;
        int64_t scale;
    } units[] = {{"k", 1000},     {"M", 1000000},  {"G", 1000000000}, {"T", 1000000000000},
                 {"Ki", 1 << 10}, {"Mi", 1 << 20}, {"Gi", 1 << 30},   {"Ti", INT64_C(1) << 40}};
    for (size_t i = 0; i < COUNT_OF(units); i++)
        if (strcmp(suffix, units[i].suffix) == 0) return after_fraction && suffix[1] ? 0 : units[i].scale;
    return 0;
}

static bool parse_integer(const char *text, int64_t *integer) {
    char *end;
    errno = 0;
    *integer = strtoll(text, &end, 10);
    if (end == text || errno) return false;
    if (!*end) return true;

    const char *fraction = end + (*end == '.');
    size_t places = strspn(fraction, digits);
    int64_t scale = suffix_scale(fraction + places, *end == '.');
    if (!scale || !strchr(digits, *text) || __builtin_mul_overflow(*integer, scale, integer)) return false;
    for (size_t i = 0; i < places; i++) {
        scale /= 10;
        if (__builtin_add_overflow(*integer, (fraction[i] - '0') * scale, integer)) return false;
    }
    return true;
}

static json_t *made(json_t *value, const struct flag *flag, ud_error *error) {
    if (!value) error_set(error, UD_ERR_MEMORY, "out of memory for --%s", flag->name);
    return value;
}

/* Frees the rule. */
static json_t *reject(const struct flag *flag, const char *text, struct buffer *rule, ud_error *error) {
    error_set(error, UD_ERR_INVALID, "--%s takes %s, not '%.200s'", flag->name, buffer_string(rule), text);
    buffer_free(rule);
    return NULL;
}

static json_t *parse_switch(const struct flag *flag, const char *text, ud_error *error) {
    bool truth = strcmp(text, "1") == 0;
    if (truth || strcmp(text, "0") == 0 || flag_parse_truth(text, &truth)) return json_boolean(truth);
    struct buffer rule = {0};
    buffer_append_string(&rule, "true or false");
    return reject(flag, text, &rule, error);
}

static json_t *parse_number(const struct flag *flag, const char *text, ud_error *error) {
    bool bounded = flag->min || flag->max;
    int64_t integer;
    double real;
    if (flag->type == FLAG_INTEGER && parse_integer(text, &integer) &&
        (!bounded || (integer >= flag->min + flag->above_min && integer <= flag->max)))
        return made(json_integer(integer), flag, error);
    if (flag->type == FLAG_REAL && flag_parse_real(text, &real) &&
        (!bounded || ((flag->above_min ? real > flag->min : real >= flag->min) && real <= flag->max)))
        return made(json_real(real), flag, error);

    struct buffer rule = {0};
    buffer_append_string(&rule, flag->type == FLAG_INTEGER ? "a whole number" : "a number");
    if (bounded)
        buffer_printf(&rule,
                      flag->above_min ? " above %" PRId64 " and up to %" PRId64
                                      : " from %" PRId64 " to %" PRId64,
                      flag->min, flag->max);
    return reject(flag, text, &rule, error);
}

void flag_describe_choices(const struct flag *flag, struct buffer *text) {
    const char *rest = flag->choices;
    for (ud_text choice; (choice = flag_next_word(&rest, " ")).length;) {
        if (choice.data != flag->choices) buffer_append_string(text, *rest ? ", " : " or ");
        buffer_append(text, choice.data, strcspn(choice.data, "= "));
    }
}

static json_t *parse_choice(const struct flag *flag, const char *text, ud_error *error) {
    const char *rest = flag->choices;
    ud_text canonical = {0};
    for (ud_text spelling; (spelling = flag_next_word(&rest, "= ")).length;) {
        if (spelling.data == flag->choices || spelling.data[-1] == ' ') canonical = spelling;
        if (same_word(text, spelling))
            return made(json_stringn(canonical.data, canonical.length), flag, error);
    }
    struct buffer rule = {0};
    flag_describe_choices(flag, &rule);
    return reject(flag, text, &rule, error);
}

static json_t *parse_object(const struct flag *flag, const char *text, ud_error *error) {
    json_error_t problem;
    json_t *value = json_parse_string(text, JSON_DECODE_ANY, &problem);
    if (json_is_object(value)) return value;
    if (!value && json_lacked_memory(&problem)) {
        error_set_memory(error, "the flags");
        return NULL;
    }
    struct buffer rule = {0};
    buffer_append_string(&rule, "a JSON object");
    if (!value) buffer_printf(&rule, " (%s)", problem.text);
    json_decref(value);
    return reject(flag, text, &rule, error);
}

static json_t *parse_text(const struct flag *flag, const char *text, ud_error *error) {
    /* Mostly an unset shell variable, which must not quietly turn off a key. */
    if (!*text && !flag->may_be_empty) {
        error_set(error, UD_ERR_INVALID, "--%s is empty; give it a value or leave it out", flag->name);
        return NULL;
    }
    json_t *value = json_string_nocheck(text); /* a path need not be UTF-8 */
    return made(value && flag_is_list(flag) ? json_pack("[o]", value) : value, flag, error);
}

json_t *flag_parse(const struct flag *flag, const char *text, ud_error *error) {
    switch (flag->type) {
    case FLAG_SWITCH: return parse_switch(flag, text, error);
    case FLAG_INTEGER:
    case FLAG_REAL: return parse_number(flag, text, error);
    case FLAG_CHOICE: return parse_choice(flag, text, error);
    case FLAG_JSON: return parse_object(flag, text, error);
    default: return parse_text(flag, text, error);
    }
}
