#include "sample/grammar/schema/document.h"

#include <ctype.h>
#include <math.h>

enum { MAX_NODES = 100000, NODE_WORK = 20 };

const struct schema_limits SCHEMA_NO_LIMITS = {
    .types = TYPE_ANY,
    .low = {.value = -INFINITY},
    .high = {.value = INFINITY},
    .length = {0, GRAMMAR_UNBOUNDED},
    .items = {0, GRAMMAR_UNBOUNDED},
    .properties = {0, GRAMMAR_UNBOUNDED},
};

static void narrow(struct count_range *range, struct count_range other) {
    *range = (struct count_range){MAX(range->min, other.min), MIN(range->max, other.max)};
}

void schema_limits_merge(struct schema_limits *limits, const struct schema_limits *other) {
    limits->types &= other->types;
    limits->typed |= other->typed;
    limits->hinted |= other->hinted;
    if (other->low.value > limits->low.value ||
        (other->low.value == limits->low.value && other->low.exclusive))
        limits->low = other->low;
    if (other->high.value < limits->high.value ||
        (other->high.value == limits->high.value && other->high.exclusive))
        limits->high = other->high;
    narrow(&limits->length, other->length);
    narrow(&limits->items, other->items);
    narrow(&limits->properties, other->properties);
}

/* ---- Storage ---- */

static void *allocate(struct schema_document *document, size_t count, size_t size) {
    if (grammar_failed(document->builder)) return NULL;
    return arena_alloc(&document->arena, count, size, "a schema", grammar_error(document->builder));
}

static void *out_of_memory(struct schema_document *document) {
    if (!grammar_failed(document->builder)) error_set_memory(grammar_error(document->builder), "a schema");
    return NULL;
}

json_t *schema_own(struct schema_document *document, json_t *json) {
    return json_array_append_new(document->owned, json) == 0 ? json : out_of_memory(document);
}

const struct json_place *schema_place_keep(struct schema_document *document, struct json_place place) {
    struct json_place *kept = allocate(document, 1, sizeof *kept);
    if (kept) *kept = place;
    return kept;
}

bool node_list_push(struct schema_document *document, struct node_list *list, struct schema_node *node) {
    if (!node) return false;
    if (list->count == list->capacity) {
        size_t capacity = MAX(2 * list->capacity, (size_t)8);
        struct schema_node **nodes = allocate(document, capacity, sizeof(struct schema_node *));
        if (!nodes) return false;
        for (size_t i = 0; i < list->count; i++) nodes[i] = list->nodes[i];
        list->nodes = nodes;
        list->capacity = capacity;
    }
    list->nodes[list->count++] = node;
    return true;
}

bool schema_keyword_reject(struct schema_document *document, ud_status status, const struct schema_node *node,
                           const char *keyword, const char *reason) {
    return schema_reject(document->builder, status, node->place, "keyword", keyword, reason);
}

/* ---- Nodes ---- */

struct schema_node *schema_node_new(struct schema_document *document, const struct schema_node *owner) {
    if (document->nodes.count == MAX_NODES && !grammar_failed(document->builder))
        grammar_fail(document->builder, UD_ERR_INVALID, "the schema has more than %d parts", MAX_NODES);
    grammar_spend(document->builder, NODE_WORK);
    struct schema_node *node = allocate(document, 1, sizeof *node);
    if (!node_list_push(document, &document->nodes, node)) return NULL;
    *node =
        (struct schema_node){.place = owner->place, .resource = owner->resource, .limits = SCHEMA_NO_LIMITS};
    return node;
}

struct schema_node *schema_node_of(const struct schema_document *document, const json_t *schema) {
    uintptr_t address = (uintptr_t)schema;
    const json_t *index = json_object_getn(document->by_address, (const char *)&address, sizeof address);
    return index ? document->nodes.nodes[json_integer_value(index)] : NULL;
}

/* Before draft 2019, an $id such as "#name" was an anchor. */
static bool starts_resource(const json_t *schema) {
    const char *id = json_string_value(json_object_get(schema, "$id"));
    return id && *id && *id != '#';
}

struct schema_node *schema_node_get(struct schema_document *document, const struct schema_node *owner,
                                    json_t *schema, const struct json_place *place) {
    struct schema_node *node = schema_node_of(document, schema);
    if (node || !(node = schema_node_new(document, owner))) return node;
    node->json = schema;
    node->place = place ? schema_place_keep(document, *place) : NULL;
    if (!node->resource || starts_resource(schema)) node->resource = node;
    uintptr_t address = (uintptr_t)schema;
    json_t *index = json_integer((json_int_t)document->nodes.count - 1);
    if (json_object_setn_new_nocheck(document->by_address, (const char *)&address, sizeof address, index) !=
        0)
        return out_of_memory(document);
    return grammar_failed(document->builder) ? NULL : node;
}

/* ---- References ---- */

static void decode_percents(ud_text text, struct buffer *decoded) {
    for (size_t at = 0; at < text.length; at++) {
        const char *next = text.data + at;
        bool escaped = *next == '%' && at + 2 < text.length && isxdigit((unsigned char)next[1]) &&
                       isxdigit((unsigned char)next[2]);
        buffer_append_byte(decoded, escaped ? (char)strtol((char[]){next[1], next[2], 0}, NULL, 16) : *next);
        at += escaped ? 2 : 0;
    }
}

/* Takes "/STEP" off the front of a pointer, undoing its escapes in place. */
static ud_text take_step(char **pointer, const char *end) {
    char *start = *pointer + 1, *in = start, *out = start;
    for (; in < end && *in != '/'; in++) {
        bool escaped = *in == '~' && (in[1] == '0' || in[1] == '1');
        *out++ = !escaped ? *in : *++in == '0' ? '~' : '/';
    }
    *pointer = in;
    return (ud_text){start, (size_t)(out - start)};
}

/* The member or item that a step names, or NULL. Sets the place's key or index. */
static json_t *follow_step(json_t *parent, ud_text step, struct json_place *place) {
    if (json_is_array(parent)) {
        for (size_t i = 0; i < step.length; i++) {
            if (!isdigit((unsigned char)step.data[i]) || i == 9) return NULL;
            place->index = place->index * 10 + (size_t)(step.data[i] - '0');
        }
        return step.length ? json_array_get(parent, place->index) : NULL;
    }
    json_t *member = json_object_getn(parent, step.data, step.length);
    if (!member) return NULL;
    /* The place needs a key that lasts, and the object's own does. */
    char *after = (char *)step.data + step.length, saved = *after;
    *after = '\0';
    place->key = json_object_iter_key(json_object_iter_at(parent, step.data));
    *after = saved;
    return member;
}

static struct schema_node *follow_pointer(struct schema_document *document, struct schema_node *resource,
                                          struct buffer *pointer) {
    json_t *json = resource->json;
    const struct json_place *place = resource->place;
    for (char *at = pointer->data, *end = at + pointer->length; at < end;) {
        struct json_place step = {.parent = place};
        json = follow_step(json, take_step(&at, end), &step);
        if (!json || !grammar_spend(document->builder, 4) || !(place = schema_place_keep(document, step)))
            return NULL;
        if (starts_resource(json) && !(resource = schema_node_get(document, resource, json, place)))
            return NULL;
    }
    return schema_node_get(document, resource, json, place);
}

struct schema_node *schema_node_resolve(struct schema_document *document, struct schema_node *owner,
                                        ud_text reference) {
    const char *id = json_string_value(json_object_get(owner->resource->json, "$id"));
    size_t base = strcspn(reference.data, "#");
    bool local = base == 0 || (id && strcspn(id, "#") == base && memcmp(id, reference.data, base) == 0);
    size_t start = MIN(base + 1, reference.length);
    if (!local || (start < reference.length && reference.data[start] != '/')) {
        schema_keyword_reject(document, UD_ERR_UNSUPPORTED, owner, "$ref",
                              "only a JSON pointer into this schema is followed, such as \"#/$defs/Name\"");
        return NULL;
    }
    if (start == reference.length) return owner->resource;

    struct buffer pointer = {0};
    decode_percents((ud_text){reference.data + start, reference.length - start}, &pointer);
    struct schema_node *target =
        pointer.failed ? out_of_memory(document) : follow_pointer(document, owner->resource, &pointer);
    buffer_free(&pointer);
    if (!target && !grammar_failed(document->builder)) {
        grammar_fail(document->builder, UD_ERR_INVALID, "the schema has nothing at \"%.200s\"",
                     reference.data);
        schema_blame(document->builder, owner->place, "keyword", "$ref");
    }
    return target;
}

/* ---- Reading ---- */

/* A validator would never return from a schema that applies itself to the same value. */
static bool check_progress(struct schema_document *document, struct schema_node *node, int depth) {
    if (node->visited) return true;
    if (node->visiting)
        return schema_keyword_reject(document, UD_ERR_INVALID, node, "$ref",
                                     "it leads back here without passing a property or an item");
    if (depth > SCHEMA_MAX_DEPTH) return true; /* compiling fails at such a depth */
    node->visiting = true;
    for (size_t i = 0; i < node->all.count; i++)
        if (!check_progress(document, node->all.nodes[i], depth + 1)) return false;
    for (size_t i = 0; i < node->options.count; i++)
        if (!check_progress(document, node->options.nodes[i], depth + 1)) return false;
    node->visited = true;
    return true;
}

struct schema_node *schema_document_read(struct schema_document *document, struct grammar_builder *builder,
                                         json_t *schema, const struct json_place *place) {
    *document =
        (struct schema_document){.builder = builder, .by_address = json_object(), .owned = json_array()};
    if (!document->by_address || !document->owned) return out_of_memory(document);
    struct schema_node *root = schema_node_get(document, &(struct schema_node){0}, schema, place);
    document->never = schema_node_get(document, &(struct schema_node){0}, json_false(), place);

    /* Reading a node appends its subschemas, so no chain of references can overflow the stack. */
    for (size_t i = 0; i < document->nodes.count && !grammar_failed(builder); i++)
        if (document->nodes.nodes[i]->json) schema_keywords_read(document, document->nodes.nodes[i]);
    for (size_t i = 0; i < document->nodes.count && !grammar_failed(builder); i++)
        check_progress(document, document->nodes.nodes[i], 0);
    return grammar_failed(builder) ? NULL : root;
}

void schema_document_free(struct schema_document *document) {
    json_decref(document->by_address);
    json_decref(document->owned);
    arena_free(&document->arena);
}
