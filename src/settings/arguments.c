#include "settings/arguments.h"

#include <ctype.h>
#include <string.h>

struct parser {
    const struct flag_set *sets;
    size_t set_count;
    char *const *next;
    json_t *values;
    const char *positional_text;
    const struct flag *previous; /* the flag just read, if the last argument was part of one */
};

static bool is_long_flag(const char *argument) {
    return argument[0] == '-' && argument[1] == '-' && (isalpha((unsigned char)argument[2]) || !argument[2]);
}

/* A prompt may well begin with a dash, so only what looks like another flag is not a value. */
static const char *take_value(struct parser *parser) {
    return *parser->next && !is_long_flag(*parser->next) ? *parser->next++ : NULL;
}

static bool add_value(struct parser *parser, const struct flag *flag, const char *text, bool extend,
                      ud_error *error) {
    json_t *value = flag_parse(flag, text, error);
    if (!value) return false;
    json_t *earlier = extend ? json_object_get(parser->values, flag->name) : NULL;
    int failed =
        earlier ? json_array_extend(earlier, value) : json_object_set(parser->values, flag->name, value);
    json_decref(value);
    return !failed || FAIL_MEMORY(error, "the command line");
}

static bool read_flag(struct parser *parser, const char *name, ud_error *error) {
    size_t length = strcspn(name, "=");
    struct flag_match match;
    if (!flag_find(parser->sets, parser->set_count, name, length, &match, error)) return false;
    const struct flag *flag = parser->previous = match.flag;

    bool attached = name[length] == '=';
    const char *text = attached ? name + length + 1 : flag->type == FLAG_SWITCH ? "true" : take_value(parser);
    if (!text)
        return FAIL(error, UD_ERR_INVALID, "--%s needs a value%s", flag->name,
                    *parser->next ? "; one that begins with two dashes goes after '='" : "");
    if (!add_value(parser, flag, text, flag->type == FLAG_REPEATED, error)) return false;
    while (flag->type == FLAG_LIST && !attached && (text = take_value(parser)))
        if (!add_value(parser, flag, text, true, error)) return false;
    return true;
}

static bool fail_stray(const struct flag *previous, const char *text, ud_error *error) {
    /* What follows an equals sign may be a key that missed its flag. */
    const int shown = (int)MIN(strcspn(text, "=") + 1, (size_t)200);
    if (!previous)
        return FAIL(error, UD_ERR_INVALID, "unexpected argument '%.*s': the model is named already", shown,
                    text);
    if (previous->secret)
        return FAIL(error, UD_ERR_INVALID, "--%s takes one value; quote one that holds spaces",
                    previous->name);
    if (previous->type == FLAG_SWITCH)
        return FAIL(error, UD_ERR_INVALID, "unexpected argument '%.*s': --%s is a switch and takes no value",
                    shown, text, previous->name);
    return FAIL(error, UD_ERR_INVALID,
                "unexpected argument '%.*s': --%s takes one value; quote one that holds spaces", shown, text,
                previous->name);
}

static bool read_positional(struct parser *parser, const char *positional, const char *text,
                            ud_error *error) {
    struct flag_match match;
    if (!flag_find(parser->sets, parser->set_count, positional, strlen(positional), &match, error))
        return false;
    if (match.flag->type == FLAG_REPEATED) return add_value(parser, match.flag, text, true, error);
    if (parser->positional_text || json_object_get(parser->values, positional))
        return fail_stray(parser->previous, text, error);
    parser->positional_text = text;
    parser->previous = NULL;
    return true;
}

static bool add_positional(struct parser *parser, const char *positional, ud_error *error) {
    if (!parser->positional_text) return true;
    if (json_object_get(parser->values, positional))
        return FAIL(
            error, UD_ERR_INVALID,
            "--%s is given, and so is an argument that belongs to no flag; quote values that hold spaces",
            positional);
    struct flag_match match;
    return flag_find(parser->sets, parser->set_count, positional, strlen(positional), &match, error) &&
           add_value(parser, match.flag, parser->positional_text, false, error);
}

static bool read_arguments(struct parser *parser, const char *positional, ud_error *error) {
    bool read = true, flags_ended = false;
    while (read && *parser->next) {
        const char *argument = *parser->next++;
        if (flags_ended || argument[0] != '-')
            read = read_positional(parser, positional, argument, error);
        else if (strcmp(argument, "--") == 0)
            flags_ended = true;
        else if (argument[1] == '-')
            read = read_flag(parser, argument + 2, error);
        else if (strcmp(argument, "-h") == 0)
            read = read_flag(parser, "help", error);
        else
            read = FAIL(error, UD_ERR_INVALID, "%.*s is not a flag: flags begin with two dashes",
                        (int)MIN(strcspn(argument, "= "), FLAG_MAX_NAME_LENGTH), argument);
    }
    return read && add_positional(parser, positional, error);
}

json_t *arguments_parse(const struct flag_set *sets, size_t set_count, const char *positional,
                        char *const *arguments, ud_error *error) {
    struct parser parser = {.sets = sets, .set_count = set_count, .next = arguments, .values = json_object()};
    if (parser.values ? read_arguments(&parser, positional, error) : FAIL_MEMORY(error, "the command line"))
        return parser.values;
    json_decref(parser.values);
    return NULL;
}

bool arguments_assign(const struct flag_set *sets, size_t set_count, json_t *values, ud_error *error) {
    const char *name;
    json_t *value;
    json_object_foreach(values, name, value) {
        struct flag_match match;
        if (!flag_find(sets, set_count, name, strlen(name), &match, error) ||
            !flag_assign(match, value, error))
            return false;
    }
    return true;
}
