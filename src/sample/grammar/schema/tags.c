/* Structural tags: xgrammar's formats, and the older form with `structures` and `triggers`. */
#include "sample/grammar/grammar.h"
#include "sample/grammar/schema/input.h"
#include "sample/grammar/schema/schema.h"

enum { MAX_FORMAT_DEPTH = 64 };

static const struct parameter_style STYLES[] = {
    {"qwen_xml", "<parameter=", ">\n", "", "\n</parameter>", "</parameter>"},
    {"minimax_xml", "<parameter name=\"", "\">", "", "</parameter>", "</parameter>"},
    {"glm_xml", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</arg_value>"},
};

/* One format, and what surrounds it. */
struct format {
    struct grammar_builder *builder;
    grammar_expr whitespace;
    const json_t *ends; /* of the innermost tag, which free text must not hold */
    int depth;
    json_t *json;
    const struct json_place *place;
};

static grammar_expr read_format(const struct format *format, const char *default_type);

/* ---- Fields ---- */

static grammar_expr reject(const struct format *format, ud_status status, const char *field,
                           const char *reason) {
    schema_reject(format->builder, status, format->place, "field", field, reason);
    return GRAMMAR_NOTHING;
}

/* Clients write null for a field that is not set. */
static json_t *field(const struct format *format, const char *name) {
    json_t *value = json_object_get(format->json, name);
    return json_is_null(value) ? NULL : value;
}

/* `known` has a space before and after each name. */
static bool check_fields(const struct format *format, const char *known) {
    const char *name;
    json_t *value;
    json_object_foreach(format->json, name, value) {
        const char *at = known;
        size_t length = strlen(name);
        while (*at && !(strncmp(at + 1, name, length) == 0 && at[1 + length] == ' '))
            at += 1 + strcspn(at + 1, " ");
        if (!*at && !json_is_null(value) && strcmp(name, "type") != 0)
            return reject(format, UD_ERR_UNSUPPORTED, name, "is not one that is applied here; remove it");
    }
    return true;
}

static ud_text string_field(const struct format *format, const char *name) {
    if (json_is_string(field(format, name))) return schema_text(field(format, name));
    reject(format, UD_ERR_INVALID, name, "must be a string");
    return (ud_text){"", 0};
}

static bool flag_field(const struct format *format, const char *name, bool absent) {
    const json_t *value = field(format, name);
    if (value && !json_is_boolean(value)) reject(format, UD_ERR_INVALID, name, "must be true or false");
    return value ? json_is_true(value) : absent;
}

static uint32_t count_field(const struct format *format, const char *name) {
    uint32_t count = 0;
    if (!schema_count(field(format, name), &count))
        reject(format, UD_ERR_INVALID, name, "must be a whole number that is not negative");
    return count;
}

static json_t *list_field(const struct format *format, const char *name) {
    if (json_array_size(field(format, name)) == 0)
        reject(format, UD_ERR_INVALID, name, "must be an array that is not empty");
    return field(format, name);
}

/* NULL if it is absent or malformed. */
static const json_t *strings_field(const struct format *format, const char *name) {
    const json_t *list = field(format, name);
    bool valid = !list || json_is_array(list);
    for (size_t i = 0; i < json_array_size(list); i++)
        valid &= json_string_length(json_array_get(list, i)) > 0;
    if (!valid) reject(format, UD_ERR_INVALID, name, "must be an array of strings that are not empty");
    return valid ? list : NULL;
}

static struct format inner(const struct format *format, json_t *json, const struct json_place *place) {
    return (struct format){format->builder, format->whitespace, format->ends, format->depth + 1, json, place};
}

static grammar_expr read_field(const struct format *format, const char *name) {
    const struct json_place place = {format->place, .key = name};
    const struct format content = inner(format, field(format, name), &place);
    return json_is_object(content.json)
               ? read_format(&content, NULL)
               : reject(format, UD_ERR_INVALID, name, "must be a format: an object with a type");
}

typedef grammar_expr format_reader(const struct format *format);
typedef grammar_expr joiner(struct grammar_builder *builder, const grammar_expr *parts, size_t count);

static grammar_expr read_list(const struct format *format, const char *name, format_reader *read,
                              joiner *join) {
    json_t *list = list_field(format, name);
    if (grammar_failed(format->builder)) return GRAMMAR_NOTHING;
    size_t count = json_array_size(list);
    grammar_expr *parts =
        allocate_zeroed(count, sizeof *parts, "a structural tag", grammar_error(format->builder));
    const struct json_place list_place = {format->place, .key = name};
    for (size_t i = 0; parts && i < count && !grammar_failed(format->builder); i++) {
        const struct json_place place = {&list_place, NULL, i};
        const struct format element = inner(format, json_array_get(list, i), &place);
        parts[i] = read(&element);
    }
    grammar_expr joined = parts ? join(format->builder, parts, count) : GRAMMAR_NOTHING;
    free(parts);
    return joined;
}

/* ---- Text ---- */

static grammar_expr read_const_string(const struct format *format) {
    return grammar_marker(format->builder, string_field(format, "value"));
}

static grammar_expr read_token(const struct format *format) {
    if (json_is_integer(field(format, "token")))
        return reject(format, UD_ERR_UNSUPPORTED, "token", "cannot be an id; give the token's text");
    return grammar_marker(format->builder, string_field(format, "token"));
}

/* Text that holds none of `triggers`, the format's `excludes` and the ends of the tag around it. */
static grammar_expr free_text(const struct format *format, const json_t *triggers) {
    const json_t *lists[] = {triggers, strings_field(format, "excludes"), format->ends};
    size_t count = 0, most = 1;
    for (size_t i = 0; i < COUNT_OF(lists); i++) most += json_array_size(lists[i]);
    if (!grammar_spend(format->builder, most)) return GRAMMAR_NOTHING;
    ud_text *stops = allocate_zeroed(most, sizeof *stops, "a structural tag", grammar_error(format->builder));
    if (!stops) return GRAMMAR_NOTHING;
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        for (size_t j = 0; j < json_array_size(lists[i]); j++) {
            stops[count] = schema_text(json_array_get(lists[i], j));
            count += stops[count].length > 0;
        }
    }
    grammar_expr text = grammar_free_text(format->builder, stops, count);
    free(stops);
    return text;
}

static grammar_expr read_any_text(const struct format *format) {
    struct grammar_builder *b = format->builder;
    grammar_expr text = free_text(format, NULL);
    if (!field(format, "max_chars")) return text;
    return grammar_both(
        b, text, grammar_repeat(b, grammar_range(b, 0, 0x10FFFF), 0, count_field(format, "max_chars")));
}

static grammar_expr read_source(const struct format *format, const char *name, grammar_front_end *front_end) {
    ud_text source = string_field(format, name);
    if (grammar_failed(format->builder)) return GRAMMAR_NOTHING;
    grammar_expr expr = front_end(format->builder, source);
    if (grammar_failed(format->builder)) schema_blame(format->builder, format->place, "field", name);
    return expr;
}

static grammar_expr read_regex(const struct format *format) {
    return read_source(format, "pattern", grammar_from_regex);
}

static grammar_expr read_grammar(const struct format *format) {
    return read_source(format, "grammar", grammar_from_ebnf);
}

/* ---- Schemas ---- */

/* A schema that is left out admits any value, and the older form may give one as a string. */
static grammar_expr read_schema(const struct format *format, const char *name,
                                const struct parameter_style *style) {
    struct grammar_builder *b = format->builder;
    grammar_expr whitespace = format->whitespace;
    if (field(format, "max_whitespace_cnt"))
        whitespace = schema_blanks(b, count_field(format, "max_whitespace_cnt"));
    if (flag_field(format, "any_order", false))
        return reject(format, UD_ERR_UNSUPPORTED, "any_order",
                      "must be false, since keys come in the schema's order");
    if (grammar_failed(b)) return GRAMMAR_NOTHING;

    json_t *given = field(format, name);
    json_t *schema = json_is_string(given) ? schema_parse(b, schema_text(given))
                                           : json_incref(given ? given : json_true());
    if (!schema) schema_blame(b, format->place, "field", name);
    const struct json_place place = {format->place, .key = name};
    grammar_expr expr = schema ? schema_compile(b, schema, &place, whitespace, style) : GRAMMAR_NOTHING;
    json_decref(schema);
    return expr;
}

static grammar_expr read_json_schema(const struct format *format) {
    const char *style = field(format, "style") ? string_field(format, "style").data : "json";
    if (strcmp(style, "json") == 0) return read_schema(format, "json_schema", NULL);
    for (size_t i = 0; i < COUNT_OF(STYLES); i++)
        if (strcmp(style, STYLES[i].name) == 0) return read_schema(format, "json_schema", &STYLES[i]);
    schema_reject(format->builder, UD_ERR_UNSUPPORTED, format->place, "style", style,
                  "is not supported; the styles are json, qwen_xml, minimax_xml and glm_xml");
    return GRAMMAR_NOTHING;
}

static grammar_expr read_qwen_parameters(const struct format *format) {
    return read_schema(format, "json_schema", &STYLES[0]);
}

/* ---- Combining ---- */

static grammar_expr read_element(const struct format *format) {
    return read_format(format, NULL);
}

static grammar_expr read_sequence(const struct format *format) {
    return read_list(format, "elements", read_element, grammar_sequence);
}

static grammar_expr read_or(const struct format *format) {
    return read_list(format, "elements", read_element, grammar_choice);
}

static grammar_expr read_optional(const struct format *format) {
    return grammar_optional(format->builder, read_field(format, "content"));
}

static grammar_expr read_star(const struct format *format) {
    return grammar_repeat(format->builder, read_field(format, "content"), 0, GRAMMAR_UNBOUNDED);
}

static grammar_expr read_plus(const struct format *format) {
    return grammar_repeat(format->builder, read_field(format, "content"), 1, GRAMMAR_UNBOUNDED);
}

static grammar_expr read_repeat(const struct format *format) {
    uint32_t min = count_field(format, "min");
    uint32_t max =
        json_number_value(field(format, "max")) == -1 ? GRAMMAR_UNBOUNDED : count_field(format, "max");
    if (max < min) return reject(format, UD_ERR_INVALID, "max", "must be at least min, or -1 for no limit");
    return grammar_repeat(format->builder, read_field(format, "content"), min, max);
}

/* ---- Tags ---- */

/* A tag's begin or end is a string, or a `token` format that gives one. */
static json_t *delimiter_of(json_t *value) {
    return json_is_object(value) ? json_object_get(value, "token") : value;
}

static grammar_expr read_delimiter(const struct format *format, const char *name, const json_t *delimiter) {
    if (json_is_integer(delimiter))
        return reject(format, UD_ERR_UNSUPPORTED, name, "cannot be a token's id; give its text");
    if (!json_is_string(delimiter)) return reject(format, UD_ERR_INVALID, name, "must be a string");
    return grammar_marker(format->builder, schema_text(delimiter));
}

static grammar_expr read_end(const struct format *format) {
    struct format tag = *format;
    tag.place = format->place->parent->parent;
    return read_delimiter(&tag, "end", format->json);
}

static grammar_expr read_delimited(const struct format *format, format_reader *read_content) {
    struct grammar_builder *b = format->builder;
    json_t *end = delimiter_of(field(format, "end"));
    grammar_expr first = read_delimiter(format, "begin", delimiter_of(field(format, "begin")));
    grammar_expr last = json_is_array(end) ? read_list(format, "end", read_end, grammar_choice)
                                           : read_delimiter(format, "end", end);
    if (grammar_failed(b)) return GRAMMAR_NOTHING;
    json_t *ends = json_is_array(end) ? json_incref(end) : json_pack("[O]", end);
    if (!ends) error_set_memory(grammar_error(b), "a structural tag");
    struct format within = *format;
    within.ends = ends;
    grammar_expr content = read_content(&within);
    json_decref(ends);
    return GRAMMAR_SEQUENCE(b, first, content, last);
}

static grammar_expr read_tag_content(const struct format *format) {
    return read_field(format, "content");
}

static grammar_expr read_tag(const struct format *format) {
    return read_delimited(format, read_tag_content);
}

static grammar_expr read_listed_tag(const struct format *format) {
    const char *type = json_string_value(field(format, "type"));
    if (type && strcmp(type, "tag") != 0) return reject(format, UD_ERR_INVALID, "type", "must be \"tag\"");
    return read_format(format, "tag");
}

static grammar_expr read_separated_tags(const struct format *format) {
    struct grammar_builder *b = format->builder;
    grammar_expr tag = read_list(format, "tags", read_listed_tag, grammar_choice);
    grammar_expr next = GRAMMAR_SEQUENCE(b, grammar_marker(b, string_field(format, "separator")), tag);
    uint32_t more = flag_field(format, "stop_after_first", false) ? 0 : GRAMMAR_UNBOUNDED;
    grammar_expr tags = GRAMMAR_SEQUENCE(b, tag, grammar_repeat(b, next, 0, more));
    return flag_field(format, "at_least_one", false) ? tags : grammar_optional(b, tags);
}

/* ---- Free text with tags in it ---- */

static grammar_expr interleave(struct grammar_builder *b, grammar_expr text, grammar_expr tag, bool loop) {
    return GRAMMAR_SEQUENCE(b, text,
                            loop ? grammar_repeat(b, GRAMMAR_SEQUENCE(b, tag, text), 0, GRAMMAR_UNBOUNDED)
                                 : grammar_optional(b, tag));
}

/* Otherwise free text could hold the start of a tag, and what follows would not be constrained. */
static void check_triggered(const struct format *format, const char *name, const json_t *triggers) {
    const json_t *tags = field(format, name);
    const struct json_place list_place = {format->place, .key = name};
    for (size_t i = 0; i < json_array_size(tags) && grammar_spend(format->builder, json_array_size(triggers));
         i++) {
        ud_text begin = schema_text(delimiter_of(json_object_get(json_array_get(tags, i), "begin")));
        bool triggered = false;
        for (size_t j = 0; j < json_array_size(triggers) && !triggered; j++) {
            ud_text trigger = schema_text(json_array_get(triggers, j));
            triggered =
                trigger.length <= begin.length && memcmp(trigger.data, begin.data, trigger.length) == 0;
        }
        if (!triggered)
            schema_reject(format->builder, UD_ERR_INVALID, &(struct json_place){&list_place, NULL, i},
                          "field", "begin", "must start with one of the triggers");
    }
}

static grammar_expr read_triggered(const struct format *format, const char *name, format_reader *read) {
    struct grammar_builder *b = format->builder;
    const json_t *triggers = strings_field(format, "triggers");
    grammar_expr tag = read_list(format, name, read, grammar_choice);
    check_triggered(format, name, triggers);
    bool loop = !flag_field(format, "stop_after_first", false);
    grammar_expr mixed = interleave(b, free_text(format, triggers), tag, loop);
    if (!flag_field(format, "at_least_one", false)) return mixed;
    return loop ? GRAMMAR_SEQUENCE(b, tag, mixed) : tag;
}

static grammar_expr read_triggered_tags(const struct format *format) {
    return read_triggered(format, "tags", read_listed_tag);
}

static grammar_expr read_dispatch_rule(const struct format *format) {
    const json_t *trigger = json_array_get(format->json, 0);
    const struct json_place place = {format->place, NULL, 1};
    const struct format content = inner(format, json_array_get(format->json, 1), &place);
    if (json_array_size(format->json) != 2 || json_string_length(trigger) == 0) {
        schema_reject(format->builder, UD_ERR_INVALID, format->place->parent->parent, "field", "rules",
                      "must hold pairs of a string that is not empty and a format");
        return GRAMMAR_NOTHING;
    }
    grammar_expr first = grammar_marker(format->builder, schema_text(trigger));
    return GRAMMAR_SEQUENCE(format->builder, first, read_format(&content, NULL));
}

static grammar_expr read_dispatch(const struct format *format) {
    struct grammar_builder *b = format->builder;
    grammar_expr rule = read_list(format, "rules", read_dispatch_rule, grammar_choice);
    const json_t *rules = field(format, "rules");
    json_t *triggers = json_array();
    for (size_t i = 0; i < json_array_size(rules) && !grammar_failed(b); i++)
        if (json_array_append(triggers, json_array_get(json_array_get(rules, i), 0)) != 0)
            error_set_memory(grammar_error(b), "a structural tag");
    grammar_expr text = free_text(format, triggers);
    json_decref(triggers);
    return interleave(b, text, rule, flag_field(format, "loop", true));
}

/* ---- The table ---- */

static const struct format_type {
    const char *name;
    format_reader *read; /* NULL if it is refused */
    const char *fields;
} TYPES[] = {
    {"const_string", read_const_string, " value "},
    {"token", read_token, " token "},
    {"any_text", read_any_text, " excludes max_chars "},
    {"regex", read_regex, " pattern "},
    {"grammar", read_grammar, " grammar "},
    {"json_schema", read_json_schema, " json_schema style any_order max_whitespace_cnt "},
    {"qwen_xml_parameter", read_qwen_parameters, " json_schema "},
    {"sequence", read_sequence, " elements "},
    {"or", read_or, " elements "},
    {"optional", read_optional, " content "},
    {"star", read_star, " content "},
    {"plus", read_plus, " content "},
    {"repeat", read_repeat, " content min max "},
    {"tag", read_tag, " begin content end "},
    {"triggered_tags", read_triggered_tags, " triggers tags excludes at_least_one stop_after_first "},
    {"tags_with_separator", read_separated_tags, " tags separator at_least_one stop_after_first "},
    {"dispatch", read_dispatch, " rules loop excludes "},
    {.name = "exclude_token"},
    {.name = "any_tokens"},
    {.name = "token_triggered_tags"},
    {.name = "token_dispatch"},
};

static grammar_expr read_format(const struct format *format, const char *default_type) {
    const char *name =
        field(format, "type") || !default_type ? string_field(format, "type").data : default_type;
    if (format->depth > MAX_FORMAT_DEPTH)
        return reject(format, UD_ERR_INVALID, "type", "formats nest more than 64 deep");
    if (!grammar_spend(format->builder, 20)) return GRAMMAR_NOTHING;
    const struct format_type *type = TYPES;
    while (type < TYPES + COUNT_OF(TYPES) && strcmp(name, type->name) != 0) type++;
    bool known = type < TYPES + COUNT_OF(TYPES);
    if (known && type->read) return check_fields(format, type->fields) ? type->read(format) : GRAMMAR_NOTHING;
    schema_reject(format->builder, known ? UD_ERR_UNSUPPORTED : UD_ERR_INVALID, format->place, "type", name,
                  known
                      ? "works on token ids, which is not supported; use any_text, triggered_tags or dispatch"
                      : "is not a format of structural tags");
    return GRAMMAR_NOTHING;
}

/* ---- The whole tag ---- */

static grammar_expr read_structure_content(const struct format *format) {
    return read_schema(format, "schema", NULL);
}

static grammar_expr read_structure(const struct format *format) {
    return check_fields(format, " begin schema end ") ? read_delimited(format, read_structure_content)
                                                      : GRAMMAR_NOTHING;
}

static grammar_expr read_root(const struct format *root) {
    if (!json_is_object(root->json))
        return grammar_fail(root->builder, UD_ERR_INVALID, "it must be a JSON object");
    if (field(root, "type") && strcmp(string_field(root, "type").data, "structural_tag") != 0)
        return reject(root, UD_ERR_INVALID, "type",
                      "must be \"structural_tag\", with the format under \"format\"");
    if (!field(root, "structures"))
        return check_fields(root, " format ") ? read_field(root, "format") : GRAMMAR_NOTHING;
    if (!check_fields(root, " structures triggers at_least_one stop_after_first ")) return GRAMMAR_NOTHING;
    return read_triggered(root, "structures", read_structure);
}

grammar_expr grammar_from_structural_tag(struct grammar_builder *builder, ud_text source) {
    grammar_expr whitespace = schema_whitespace(builder);
    json_t *json = schema_parse(builder, source);
    if (!json) return GRAMMAR_NOTHING;
    grammar_expr expr = read_root(&(struct format){builder, whitespace, .json = json});
    json_decref(json);
    return expr;
}
