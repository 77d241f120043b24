/* An object is its named properties, in the schema's order, and then any number of other keys. */
#include "sample/grammar/schema/compiler.h"

enum { MAX_KEY_PATTERNS = 64 };

struct object {
    struct schema_compiler *compiler;
    const struct conjunction *all;
    bool as_tags;
    json_t *names;     /* true if the property is required */
    grammar_expr keys; /* what propertyNames allows */
    bool keys_limited; /* by propertyNames */
    bool keys_listed;  /* propertyNames is an enum, so every key is among `names` */
};

static grammar_expr member(const struct object *object, grammar_expr key, struct conjunction value_schema) {
    struct schema_compiler *compiler = object->compiler;
    struct grammar_builder *b = compiler->builder;
    const struct parameter_style *style = compiler->style;
    grammar_expr value = schema_value(compiler, value_schema, object->as_tags ? AS_PARAMETER : AS_JSON);
    if (!object->as_tags) return GRAMMAR_SEQUENCE(b, key, compiler->colon, value);
    return GRAMMAR_SEQUENCE(b, grammar_marker(b, schema_c_text(style->before_key)), key,
                            grammar_marker(b, schema_c_text(style->after_key)),
                            *style->before_value ? compiler->whitespace : GRAMMAR_EMPTY,
                            grammar_marker(b, schema_c_text(style->before_value)), value,
                            grammar_marker(b, schema_c_text(style->after_value)));
}

/* ---- Named properties ---- */

static void add_name(struct object *object, ud_text name, bool required) {
    if (!grammar_spend(object->compiler->builder, 4 + name.length / 16)) return;
    if (!required && json_object_getn(object->names, name.data, name.length)) return;
    if (json_object_setn_new_nocheck(object->names, name.data, name.length, json_boolean(required)) != 0)
        schema_out_of_memory(object->compiler);
}

static void add_names(struct object *object, const json_t *list, bool required) {
    for (size_t i = 0; i < json_array_size(list); i++)
        add_name(object, schema_text(json_array_get(list, i)), required);
}

static void collect_names(struct object *object) {
    const struct conjunction *all = object->all;
    struct conjunction keys = {0};
    const char *key;
    json_t *value;
    for (size_t i = 0; i < all->count; i++) {
        json_object_foreach(all->nodes[i]->properties, key, value)
            add_name(object, schema_c_text(key), false);
        conjunction_add(object->compiler, &keys, all->nodes[i]->names);
    }
    /* Listed keys become named properties, which cannot repeat. */
    json_t *listed = conjunction_values(&keys);
    json_object_foreach(listed, key, value) {
        if (json_is_string(value)) add_name(object, schema_text(value), false);
    }
    for (size_t i = 0; i < all->count; i++) {
        add_names(object, all->nodes[i]->required, true);
        add_names(object, all->nodes[i]->absent, false);
    }
    object->keys_listed = listed;
    object->keys_limited = keys.count;
    object->keys = schema_value(object->compiler, keys, object->as_tags ? AS_PARAMETER_KEY : AS_KEY);
}

static bool allows_key(const struct object *object, ud_text name) {
    if (!object->keys_limited) return true;
    struct grammar_builder *b = object->compiler->builder;
    grammar_expr key = schema_string_literal(object->compiler, name, object->as_tags);
    return grammar_both(b, key, object->keys) != GRAMMAR_NOTHING;
}

struct property {
    grammar_expr member;
    bool required;
};

/* Leaves out the optional ones that no value fits. The caller frees the array. */
static struct property *named_properties(const struct object *object, size_t *count) {
    struct schema_compiler *compiler = object->compiler;
    struct property *properties = calloc(json_object_size(object->names) + 1, sizeof *properties);
    *count = 0;
    if (!properties) schema_out_of_memory(compiler);
    const char *key;
    size_t length;
    json_t *required;
    json_object_keylen_foreach(object->names, key, length, required) {
        if (!properties || grammar_failed(compiler->builder)) break;
        const ud_text name = {key, length};
        struct property property = {GRAMMAR_NOTHING, json_is_true(required)};
        if (allows_key(object, name))
            property.member = member(object, schema_string_literal(compiler, name, object->as_tags),
                                     conjunction_property(compiler, object->all, name));
        if (property.required || property.member != GRAMMAR_NOTHING) properties[(*count)++] = property;
    }
    return properties;
}

/* ---- Other keys ---- */

/* The patterns of patternProperties cut the other keys into parts, each with one schema for its values. */
struct key_parts {
    const struct object *object;
    struct key_pattern {
        const struct schema_node *owner;
        struct schema_node *value;
        grammar_expr keys;
        bool matched; /* in the part at hand */
    } patterns[MAX_KEY_PATTERNS];
    size_t count;
    bool unmatched_allowed;
    struct expr_list members;
};

static void add_part(struct key_parts *parts, grammar_expr keys) {
    const struct object *object = parts->object;
    struct conjunction value = {0};
    bool any_matched = false;
    for (size_t i = 0, next = 0; i < object->all->count; i++) {
        const struct schema_node *node = object->all->nodes[i];
        bool matched = false;
        for (; next < parts->count && parts->patterns[next].owner == node; next++) {
            if (parts->patterns[next].matched)
                conjunction_add(object->compiler, &value, parts->patterns[next].value);
            matched |= parts->patterns[next].matched;
        }
        if (!matched) conjunction_add(object->compiler, &value, node->additional);
        any_matched |= matched;
    }
    if (any_matched || parts->unmatched_allowed)
        expr_list_push(object->compiler, &parts->members, member(object, keys, value));
    else
        conjunction_free(&value);
}

static void split_keys(struct key_parts *parts, grammar_expr keys, size_t next) {
    struct grammar_builder *b = parts->object->compiler->builder;
    if (keys == GRAMMAR_NOTHING || !grammar_spend(b, parts->object->all->count)) return;
    if (next == parts->count) {
        add_part(parts, keys);
        return;
    }
    struct key_pattern *pattern = &parts->patterns[next];
    pattern->matched = true;
    split_keys(parts, grammar_both(b, keys, pattern->keys), next + 1);
    pattern->matched = false;
    split_keys(parts, grammar_except(b, keys, pattern->keys), next + 1);
}

static void collect_patterns(struct key_parts *parts, const struct schema_node *node) {
    struct schema_compiler *compiler = parts->object->compiler;
    const char *pattern;
    json_t *schema;
    json_object_foreach(node->pattern_properties, pattern, schema) {
        if (parts->count == MAX_KEY_PATTERNS) {
            schema_keyword_reject(&compiler->document, UD_ERR_INVALID, node, "patternProperties",
                                  "an object may have at most 64 patterns");
            return;
        }
        parts->patterns[parts->count++] =
            (struct key_pattern){.owner = node,
                                 .value = schema_node_of(&compiler->document, schema),
                                 .keys = schema_pattern(compiler, node, "patternProperties",
                                                        schema_c_text(pattern), parts->object->as_tags)};
    }
}

static grammar_expr unnamed_keys(const struct object *object) {
    struct schema_compiler *compiler = object->compiler;
    struct grammar_builder *b = compiler->builder;
    struct expr_list named = {0};
    const char *key;
    size_t length;
    json_t *required;
    json_object_keylen_foreach(object->names, key, length, required) {
        expr_list_push(compiler, &named,
                       schema_string_spellings(compiler, (ud_text){key, length}, object->as_tags));
    }
    grammar_expr keys = object->keys;
    if (object->as_tags) /* nothing that could be taken for the tag's end */
        keys =
            grammar_both(b, keys, grammar_regex(b, schema_c_text("[^<>\"\\s]+"), (struct regex_options){0}));
    return grammar_except(b, keys, expr_list_choice(compiler, &named));
}

/* A schema that describes its keys and is silent on others gets no others, unless it needs them. */
static grammar_expr other_member(const struct object *object, bool needed) {
    struct key_parts parts = {.object = object};
    bool described = false, invited = false, forbidden = false;
    for (size_t i = 0; i < object->all->count; i++) {
        const struct schema_node *node = object->all->nodes[i];
        collect_patterns(&parts, node);
        described |= node->properties || node->pattern_properties;
        invited |= node->additional != NULL;
        forbidden |= node->additional && !node->additional->limits.types;
    }
    parts.unmatched_allowed = !forbidden && (invited || !described || (needed && parts.count == 0));
    if (object->keys_listed || (!parts.unmatched_allowed && parts.count == 0)) return GRAMMAR_NOTHING;
    split_keys(&parts, unnamed_keys(object), 0);
    return expr_list_choice(object->compiler, &parts.members);
}

/* ---- Joining ---- */

struct members {
    const struct property *properties;
    size_t count;
    grammar_expr other, separator;
    struct count_range range;
};

/* The other keys that may follow `written` named ones; at least one if there were none. Other keys can repeat
 * each other, so they count as one towards the minimum. */
static grammar_expr other_members(struct grammar_builder *b, const struct members *members,
                                  uint32_t written) {
    struct count_range range = members->range;
    uint32_t missing = range.min > written ? range.min - written : 0;
    uint32_t room = range.max == GRAMMAR_UNBOUNDED ? range.max : range.max - written;
    grammar_expr next = GRAMMAR_SEQUENCE(b, members->separator, members->other);
    if (missing > 1 || (written == 0 && room == 0)) return GRAMMAR_NOTHING;
    if (written > 0) return grammar_repeat(b, next, missing, room);
    return GRAMMAR_SEQUENCE(b, members->other,
                            grammar_repeat(b, next, 0, room - (room != GRAMMAR_UNBOUNDED)));
}

/* One or more members. It works from the last property to the first, and `after[n]` is what may follow once n
 * members are written. Counts above `top` need not be told apart, so without bounds it is 1 and this is
 * linear. */
static grammar_expr join_members(struct schema_compiler *compiler, const struct members *members) {
    struct grammar_builder *b = compiler->builder;
    struct count_range range = members->range;
    bool capped = range.max != GRAMMAR_UNBOUNDED;
    uint32_t top = (uint32_t)MIN((size_t)(capped ? range.max : MAX(range.min, 1u)), members->count);
    struct expr_list firsts = {0}, list = {0};
    for (uint32_t n = 0; n <= top; n++) expr_list_push(compiler, &list, other_members(b, members, n));
    grammar_expr *after = list.exprs;
    if (!grammar_failed(b)) expr_list_push(compiler, &firsts, after[0]);

    for (size_t i = members->count; i-- > 0 && !grammar_failed(b);) {
        const struct property *property = &members->properties[i];
        grammar_expr later = GRAMMAR_SEQUENCE(b, members->separator, property->member);
        if (property->required) firsts.count = 0;
        if (top > 0) expr_list_push(compiler, &firsts, GRAMMAR_SEQUENCE(b, property->member, after[1]));
        for (uint32_t n = 1; n <= MIN((size_t)top, i); n++) {
            grammar_expr next = n < top ? after[n + 1] : capped ? GRAMMAR_NOTHING : after[n];
            if (property->required)
                after[n] = GRAMMAR_SEQUENCE(b, later, next);
            else if (next == after[n])
                after[n] = GRAMMAR_SEQUENCE(b, grammar_optional(b, later), next);
            else
                after[n] = GRAMMAR_CHOICE(b, GRAMMAR_SEQUENCE(b, later, next), after[n]);
        }
    }
    free(list.exprs);
    return expr_list_choice(compiler, &firsts);
}

static void refuse_minimum(const struct object *object, uint32_t min) {
    for (size_t i = 0; i < object->all->count; i++)
        if (object->all->nodes[i]->limits.properties.min == min)
            schema_keyword_reject(&object->compiler->document, UD_ERR_UNSUPPORTED, object->all->nodes[i],
                                  "minProperties",
                                  "cannot be enforced when it takes two keys that the schema does not name, "
                                  "since they could be the same");
}

static grammar_expr compile_object(struct object *object, struct count_range range) {
    struct schema_compiler *compiler = object->compiler;
    struct grammar_builder *b = compiler->builder;
    struct members members = {.separator = object->as_tags ? compiler->whitespace : compiler->comma};
    collect_names(object);
    struct property *properties = named_properties(object, &members.count);
    members.properties = properties;
    members.other = other_member(object, range.min > members.count);
    if (members.other != GRAMMAR_NOTHING && range.min > members.count + 1) refuse_minimum(object, range.min);

    size_t required = 0;
    for (size_t i = 0; i < members.count; i++) required += properties[i].required;
    if (range.min <= required) range.min = 0;
    if (range.max >= members.count && members.other == GRAMMAR_NOTHING) range.max = GRAMMAR_UNBOUNDED;
    members.range = range;
    grammar_expr joined = join_members(compiler, &members);
    free(properties);

    bool may_be_empty = required == 0 && range.min == 0;
    if (!object->as_tags) return schema_enclose(compiler, "{}", joined, may_be_empty);
    joined = GRAMMAR_SEQUENCE(b, joined, compiler->whitespace);
    return GRAMMAR_SEQUENCE(b, compiler->whitespace, may_be_empty ? grammar_optional(b, joined) : joined);
}

grammar_expr schema_object(struct schema_compiler *compiler, const struct conjunction *all,
                           const struct schema_limits *limits, enum position position) {
    if (limits->properties.min > limits->properties.max) return GRAMMAR_NOTHING;
    struct object object = {compiler, all, position == AS_ARGUMENTS, .names = json_object()};
    if (!object.names) {
        schema_out_of_memory(compiler);
        return GRAMMAR_NOTHING;
    }
    grammar_expr expr = compile_object(&object, limits->properties);
    json_decref(object.names);
    return expr;
}
