/* Every keyword that we know: how it is read, or that it is an annotation, or why it is refused. */
#include "sample/grammar/schema/document.h"

struct keyword;

/* One keyword of one schema. */
struct reading {
    struct schema_document *document;
    struct schema_node *node;
    const struct keyword *keyword;
    json_t *value;
};

struct keyword {
    const char *name;
    bool (*read)(const struct reading *reading); /* NULL if the keyword is inert or refused */
    unsigned type;                               /* the type that it constrains, if it is only one */
    size_t field;                                /* an offset into the node, for the readers that take one */
    const char *refusal;
};

#define FIELD(name) offsetof(struct schema_node, name)

static void *field_of(const struct reading *r) {
    return (char *)r->node + r->keyword->field;
}

static bool malformed(const struct reading *r, const char *rule) {
    return schema_keyword_reject(r->document, UD_ERR_INVALID, r->node, r->keyword->name, rule);
}

static bool refuse(const struct reading *r, const char *reason) {
    return schema_keyword_reject(r->document, UD_ERR_UNSUPPORTED, r->node, r->keyword->name, reason);
}

static bool no_memory(const struct reading *r) {
    return schema_own(r->document, NULL);
}

static json_t *sibling(const struct reading *r, const char *name) {
    return json_object_get(r->node->json, name);
}

static bool is_schema(const json_t *json) {
    return json_is_object(json) || json_is_boolean(json);
}

static struct json_place place_of(const struct reading *r) {
    return (struct json_place){r->node->place, .key = r->keyword->name};
}

/* A new node that must hold beside this one. */
static struct schema_node *add_condition(const struct reading *r) {
    struct schema_node *node = schema_node_new(r->document, r->node);
    if (!node_list_push(r->document, &r->node->all, node)) return NULL;
    node->asserts = true;
    return node;
}

/* ---- Plain values ---- */

static bool read_count(const struct reading *r) {
    return schema_count(r->value, field_of(r)) || malformed(r, "must be a whole number that is not negative");
}

static bool read_string(const struct reading *r) {
    *(json_t **)field_of(r) = r->value;
    return json_is_string(r->value) || malformed(r, "must be a string");
}

/* Zod 3 says base64 in this way alone. Other encodings are annotations. */
static bool read_encoding(const struct reading *r) {
    if (!sibling(r, "format") && json_is_string(r->value) &&
        strcmp(json_string_value(r->value), "base64") == 0)
        r->node->format = r->value;
    return true;
}

static bool read_unique(const struct reading *r) {
    r->node->unique = json_is_true(r->value);
    return json_is_boolean(r->value) || malformed(r, "must be true or false");
}

static bool is_list_of_names(const json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!json_is_string(json_array_get(list, i))) return false;
    return json_is_array(list);
}

static bool read_required(const struct reading *r) {
    r->node->required = r->value;
    return is_list_of_names(r->value) || malformed(r, "must be an array of property names");
}

/* 0 unless it is the name of a type or a list of such names. */
static unsigned type_bits(const json_t *type) {
    static const struct {
        const char *name;
        unsigned bits;
    } types[] = {{"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER},
                 {"number", TYPE_NUMBER}, {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
                 {"object", TYPE_OBJECT}};
    for (size_t i = 0; i < COUNT_OF(types) && json_is_string(type); i++)
        if (strcmp(json_string_value(type), types[i].name) == 0) return types[i].bits;
    unsigned all = 0;
    for (size_t i = 0; i < json_array_size(type); i++) {
        const json_t *name = json_array_get(type, i);
        if (!json_is_string(name) || !type_bits(name)) return 0;
        all |= type_bits(name);
    }
    return all;
}

static bool read_type(const struct reading *r) {
    unsigned bits = type_bits(r->value);
    r->node->limits.types &= bits;
    r->node->limits.typed = true;
    return bits ||
           malformed(r, "must be null, boolean, integer, number, string, array or object, as a string "
                        "or an array of strings");
}

/* ---- Numbers ---- */

static bool add_bound(const struct reading *r, bool exclusive) {
    if (!json_is_number(r->value)) return malformed(r, "must be a number");
    struct schema_limits limits = SCHEMA_NO_LIMITS;
    *(r->keyword->field == FIELD(limits.low) ? &limits.low : &limits.high) =
        (struct number_bound){schema_number(r->value), exclusive};
    schema_limits_merge(&r->node->limits, &limits);
    return true;
}

/* In draft 4 and OpenAPI 3.0, exclusiveMinimum is a boolean that changes the meaning of minimum. */
static bool read_bound(const struct reading *r) {
    bool low = r->keyword->field == FIELD(limits.low);
    return add_bound(r, json_is_true(sibling(r, low ? "exclusiveMinimum" : "exclusiveMaximum")));
}

static bool read_exclusive_bound(const struct reading *r) {
    return json_is_boolean(r->value) || add_bound(r, true);
}

static bool read_multiple(const struct reading *r) {
    r->node->multiple_of = r->value;
    return json_number_value(r->value) > 0 || malformed(r, "must be a number above 0");
}

/* ---- Subschemas ---- */

static bool read_schema_into(const struct reading *r, struct schema_node **node) {
    if (!is_schema(r->value)) return malformed(r, "must be a schema: an object, true or false");
    struct json_place place = place_of(r);
    return (*node = schema_node_get(r->document, r->node, r->value, &place));
}

static bool read_schema(const struct reading *r) {
    return read_schema_into(r, field_of(r));
}

static bool read_list_into(const struct reading *r, struct node_list *list) {
    if (!json_is_array(r->value)) return malformed(r, "must be an array of schemas");
    struct json_place place = {.parent = schema_place_keep(r->document, place_of(r))};
    json_t *schema;
    json_array_foreach(r->value, place.index, schema) {
        if (!is_schema(schema)) return malformed(r, "must be an array of schemas");
        if (!node_list_push(r->document, list, schema_node_get(r->document, r->node, schema, &place)))
            return false;
    }
    return true;
}

static bool read_list(const struct reading *r) {
    return read_list_into(r, field_of(r));
}

static bool read_map(const struct reading *r) {
    if (!json_is_object(r->value)) return malformed(r, "must be an object of schemas");
    *(json_t **)field_of(r) = r->value;
    struct json_place place = {.parent = schema_place_keep(r->document, place_of(r))};
    json_t *schema;
    json_object_foreach(r->value, place.key, schema) {
        if (!is_schema(schema))
            return schema_reject(r->document->builder, UD_ERR_INVALID, place.parent, "property", place.key,
                                 "must be a schema: an object, true or false");
        if (!schema_node_get(r->document, r->node, schema, &place)) return false;
    }
    return true;
}

/* Up to draft 2019, a tuple is an array under `items`, and the rest is `additionalItems`. */
static bool read_items(const struct reading *r) {
    if (!json_is_array(r->value)) return read_schema_into(r, &r->node->rest);
    if (sibling(r, "prefixItems")) return malformed(r, "must be a schema when prefixItems is given");
    return read_list_into(r, &r->node->prefix);
}

static bool read_additional_items(const struct reading *r) {
    return !json_is_array(sibling(r, "items")) || read_schema(r);
}

/* With nothing else applied to the value, unevaluated means additional. */
static bool read_unevaluated(const struct reading *r) {
    bool items = r->keyword->type == TYPE_ARRAY;
    const json_t *first = sibling(r, items ? "items" : "additionalProperties");
    if (items && json_is_array(first)) first = sibling(r, "additionalItems");
    if (first) return true; /* it leaves nothing unevaluated */
    if (!json_is_true(r->value) &&
        (sibling(r, "$ref") || sibling(r, "allOf") || sibling(r, "anyOf") || sibling(r, "oneOf")))
        return refuse(r, "cannot be enforced beside $ref, allOf, anyOf or oneOf");
    return read_schema(r);
}

/* ---- Combining schemas ---- */

static bool read_reference(const struct reading *r) {
    if (!json_is_string(r->value)) return malformed(r, "must be a string");
    return node_list_push(r->document, &r->node->all,
                          schema_node_resolve(r->document, r->node, schema_text(r->value)));
}

static struct schema_node *read_choice(const struct reading *r) {
    struct schema_node *choice = add_condition(r);
    if (!choice || !read_list_into(r, &choice->options)) return NULL;
    return choice->options.count || malformed(r, "must list at least one schema") ? choice : NULL;
}

static bool read_any_of(const struct reading *r) {
    return read_choice(r);
}

static bool read_one_of(const struct reading *r) {
    struct schema_node *choice = read_choice(r);
    if (!choice) return false;
    json_t *name = json_object_get(sibling(r, "discriminator"), "propertyName");
    choice->exclusive = true;
    choice->discriminator = json_is_string(name) ? name : NULL;
    return true;
}

static bool read_nullable(const struct reading *r) {
    return json_is_boolean(r->value) || malformed(r, "must be true or false");
}

/* OpenAPI's nullable: a choice between null and the rest of the schema, which is read as another node. */
static bool split_nullable(struct schema_document *document, struct schema_node *node) {
    struct schema_node *rest = schema_node_new(document, node), *null = schema_node_new(document, node);
    if (!node_list_push(document, &node->options, rest) || !node_list_push(document, &node->options, null))
        return false;
    node->asserts = null->asserts = rest->inside_nullable = true;
    null->limits.types = TYPE_NULL;
    rest->json = node->json;
    return true;
}

/* ---- Listed values ---- */

static bool add_scalar(const struct reading *r, json_t *set, json_t *scalar) {
    struct buffer text = {0};
    if (json_is_string(scalar))
        schema_string_text(schema_text(scalar), &text);
    else if (json_is_number(scalar))
        schema_number_text(schema_number(scalar), &text);
    else
        buffer_append_string(&text, json_is_null(scalar) ? "null" : json_is_true(scalar) ? "true" : "false");
    bool added = !text.failed && json_object_setn_nocheck(set, text.data, text.length, scalar) == 0;
    size_t work = 8 + text.length / 8;
    buffer_free(&text);
    return added ? grammar_spend(r->document->builder, work) : no_memory(r);
}

/* The schema that only this array or object meets. As a schema, it merges with others like any. */
static json_t *schema_of_value(json_t *value) {
    json_t *parts = json_is_array(value) ? json_array() : json_object(), *names = json_array(), *part;
    bool made = parts && names;
    const char *key;
    size_t index;
    json_array_foreach(value, index, part) {
        made = made && json_array_append_new(parts, json_pack("{sO}", "const", part)) == 0;
    }
    json_object_foreach(value, key, part) {
        made = made && json_object_set_new(parts, key, json_pack("{sO}", "const", part)) == 0 &&
               json_array_append_new(names, json_string(key)) == 0;
    }
    json_t *schema = NULL;
    if (made && json_is_array(value))
        schema = json_pack("{sssOsbsI}", "type", "array", "prefixItems", parts, "items", false, "minItems",
                           (json_int_t)json_array_size(value));
    else if (made)
        schema = json_pack("{sssOsOsb}", "type", "object", "properties", parts, "required", names,
                           "additionalProperties", false);
    json_decref(parts);
    json_decref(names);
    return schema;
}

static bool read_values(const struct reading *r, json_t *values) {
    struct schema_document *document = r->document;
    struct schema_node *node = add_condition(r);
    json_t *scalars = schema_own(document, json_object()), *value;
    if (!node || !scalars) return false;
    size_t index;
    json_array_foreach(values, index, value) {
        if (!json_is_array(value) && !json_is_object(value)) {
            if (!add_scalar(r, scalars, value)) return false;
            continue;
        }
        grammar_spend(document->builder, 20 * (json_array_size(value) + json_object_size(value)));
        json_t *schema =
            grammar_failed(document->builder) ? NULL : schema_own(document, schema_of_value(value));
        if (!schema ||
            !node_list_push(document, &node->options, schema_node_get(document, node, schema, node->place)))
            return false;
    }
    if (node->options.count) {
        struct schema_node *choice = node;
        node = schema_node_new(document, choice);
        if (!node_list_push(document, &choice->options, node)) return false;
    }
    node->asserts = true;
    node->values = scalars;
    return true;
}

static bool read_enum(const struct reading *r) {
    return json_is_array(r->value) ? read_values(r, r->value) : malformed(r, "must be an array");
}

static bool read_const(const struct reading *r) {
    json_t *values = schema_own(r->document, json_pack("[O]", r->value));
    return values && read_values(r, values);
}

/* ---- not ---- */

static const char NOT_RULE[] = "is enforced only around {}, one type other than integer, an enum or const "
                               "of strings, booleans and null, or one required name";

static bool exclude_values(const struct reading *r, json_t *values) {
    json_t *set = r->node->excluded = schema_own(r->document, json_object()), *value;
    if (!set || !values) return false;
    size_t index;
    json_array_foreach(values, index, value) {
        if (!json_is_string(value) && !json_is_boolean(value) && !json_is_null(value))
            return refuse(r, NOT_RULE);
        if (!add_scalar(r, set, value)) return false;
    }
    return true;
}

static bool read_not(const struct reading *r) {
    struct schema_node *node = r->node;
    if (!is_schema(r->value)) return malformed(r, "must be a schema: an object, true or false");
    if (json_object_size(r->value) > 1) return refuse(r, NOT_RULE);
    if (json_object_size(r->value) == 0) {
        if (!json_is_false(r->value)) node->limits.types = 0;
        return true;
    }
    json_t *values = json_object_get(r->value, "enum"), *value = json_object_get(r->value, "const");
    json_t *names = json_object_get(r->value, "required");
    unsigned types = type_bits(json_object_get(r->value, "type"));
    if (json_is_array(values)) return exclude_values(r, values);
    if (value) return exclude_values(r, schema_own(r->document, json_pack("[O]", value)));
    if (json_array_size(names) == 1 && is_list_of_names(names)) {
        node->absent = names;
        node->limits.types &= TYPE_OBJECT; /* any other value meets `required` */
        return true;
    }
    node->limits.types &= ~types;
    return (types && (types & TYPE_NUMBER) != TYPE_INTEGER) || refuse(r, NOT_RULE);
}

/* ---- The table ---- */

static const char CONDITIONAL[] = "cannot be enforced; write the cases out under anyOf";
static const char COUNTING[] = "cannot be enforced; use items or prefixItems";
static const char DYNAMIC[] = "cannot be enforced; use $ref";

static const struct keyword KEYWORDS[] = {
    {"type", .read = read_type},
    {"enum", .read = read_enum},
    {"const", .read = read_const},
    {"nullable", .read = read_nullable},
    {"$ref", .read = read_reference},
    {"allOf", .read = read_list, 0, FIELD(all)},
    {"anyOf", .read = read_any_of},
    {"oneOf", .read = read_one_of},
    {"not", .read = read_not},

    {"minimum", .read = read_bound, TYPE_NUMBER, FIELD(limits.low)},
    {"maximum", .read = read_bound, TYPE_NUMBER, FIELD(limits.high)},
    {"exclusiveMinimum", .read = read_exclusive_bound, TYPE_NUMBER, FIELD(limits.low)},
    {"exclusiveMaximum", .read = read_exclusive_bound, TYPE_NUMBER, FIELD(limits.high)},
    {"multipleOf", .read = read_multiple, TYPE_NUMBER},

    {"minLength", .read = read_count, TYPE_STRING, FIELD(limits.length.min)},
    {"maxLength", .read = read_count, TYPE_STRING, FIELD(limits.length.max)},
    {"pattern", .read = read_string, TYPE_STRING, FIELD(pattern)},
    {"format", .read = read_string, TYPE_STRING, FIELD(format)},
    {"contentEncoding", .read = read_encoding, TYPE_STRING},

    {"items", .read = read_items, TYPE_ARRAY},
    {"prefixItems", .read = read_list, TYPE_ARRAY, FIELD(prefix)},
    {"additionalItems", .read = read_additional_items, TYPE_ARRAY, FIELD(rest)},
    {"unevaluatedItems", .read = read_unevaluated, TYPE_ARRAY, FIELD(rest)},
    {"minItems", .read = read_count, TYPE_ARRAY, FIELD(limits.items.min)},
    {"maxItems", .read = read_count, TYPE_ARRAY, FIELD(limits.items.max)},
    {"uniqueItems", .read = read_unique, TYPE_ARRAY},

    {"properties", .read = read_map, TYPE_OBJECT, FIELD(properties)},
    {"patternProperties", .read = read_map, TYPE_OBJECT, FIELD(pattern_properties)},
    {"additionalProperties", .read = read_schema, TYPE_OBJECT, FIELD(additional)},
    {"unevaluatedProperties", .read = read_unevaluated, TYPE_OBJECT, FIELD(additional)},
    {"propertyNames", .read = read_schema, TYPE_OBJECT, FIELD(names)},
    {"required", .read = read_required, TYPE_OBJECT},
    {"minProperties", .read = read_count, TYPE_OBJECT, FIELD(limits.properties.min)},
    {"maxProperties", .read = read_count, TYPE_OBJECT, FIELD(limits.properties.max)},

    {"if", .refusal = CONDITIONAL},
    {"then", .refusal = CONDITIONAL},
    {"else", .refusal = CONDITIONAL},
    {"dependencies", .refusal = CONDITIONAL},
    {"dependentRequired", .refusal = CONDITIONAL},
    {"dependentSchemas", .refusal = CONDITIONAL},
    {"contains", .refusal = COUNTING},
    {"minContains", .refusal = COUNTING},
    {"maxContains", .refusal = COUNTING},
    {"$dynamicRef", .refusal = DYNAMIC},
    {"$recursiveRef", .refusal = DYNAMIC},

    /* Inert: they name things, or speak to people and to other tools. */
    {.name = "$schema"},
    {.name = "$id"},
    {.name = "id"},
    {.name = "$anchor"},
    {.name = "$dynamicAnchor"},
    {.name = "$recursiveAnchor"},
    {.name = "$vocabulary"},
    {.name = "$defs"},
    {.name = "definitions"},
    {.name = "$comment"},
    {.name = "title"},
    {.name = "description"},
    {.name = "markdownDescription"},
    {.name = "default"},
    {.name = "examples"},
    {.name = "example"},
    {.name = "deprecated"},
    {.name = "readOnly"},
    {.name = "writeOnly"},
    {.name = "contentMediaType"},
    {.name = "contentSchema"},
    {.name = "discriminator"},
    {.name = "externalDocs"},
    {.name = "xml"},
    {.name = "errorMessage"},
    {.name = "enumNames"},
    {.name = "enumDescriptions"},
    {.name = "propertyOrdering"},
    {.name = "strict"},
};

static const struct keyword *find_keyword(const char *name) {
    for (size_t i = 0; i < COUNT_OF(KEYWORDS); i++)
        if (strcmp(name, KEYWORDS[i].name) == 0) return &KEYWORDS[i];
    return NULL;
}

/* Whether the keyword only adds to `all`. A node of such keywords alone then shares the grammar of those. */
static bool only_combines(const struct keyword *keyword) {
    return !keyword->type && keyword->read != read_type && keyword->read != read_not;
}

bool schema_keywords_read(struct schema_document *document, struct schema_node *node) {
    if (!is_schema(node->json))
        return schema_reject(document->builder, UD_ERR_INVALID, node->place, "value",
                             json_is_array(node->json) ? "[...]" : "...",
                             "a schema must be an object, true or false");
    if (json_is_false(node->json)) {
        node->asserts = true;
        node->limits.types = 0;
    }
    if (!node->inside_nullable && json_is_true(json_object_get(node->json, "nullable")))
        return split_nullable(document, node);

    const char *name;
    json_t *value;
    json_object_foreach(node->json, name, value) {
        const struct reading reading = {document, node, find_keyword(name), value};
        const struct keyword *keyword = reading.keyword;
        if (!grammar_spend(document->builder, 4)) return false;
        if (!keyword && strncmp(name, "x-", 2) == 0) continue;
        if (!keyword)
            return schema_keyword_reject(
                document, UD_ERR_UNSUPPORTED, node, name,
                "is not known, so it cannot be enforced; remove it, or start its name "
                "with x- if it is only a note");
        if (keyword->refusal) return refuse(&reading, keyword->refusal);
        if (!keyword->read) continue;
        if (!keyword->read(&reading)) return false;
        node->asserts |= !only_combines(keyword);
        node->limits.hinted |= keyword->type;
    }
    return true;
}
