#include "sample/grammar/schema/compiler.h"

#include <math.h>

static void append(struct schema_compiler *compiler, struct conjunction *all, struct schema_node *node) {
    if (array_reserve(&all->nodes, &all->capacity, all->count + 1, sizeof(struct schema_node *)))
        all->nodes[all->count++] = node;
    else
        schema_out_of_memory(compiler);
}

/* What a node refers to comes before it, so that inherited properties are written first. */
static void flatten(struct schema_compiler *compiler, struct conjunction *all, struct schema_node *node,
                    int depth) {
    if (node->stamp == compiler->stamp || !grammar_spend(compiler->builder, 1)) return;
    if (depth > SCHEMA_MAX_DEPTH) {
        schema_keyword_reject(&compiler->document, UD_ERR_INVALID, node, "$ref",
                              "references and allOf nest more than 128 deep here");
        return;
    }
    node->stamp = compiler->stamp;
    for (size_t i = 0; i < node->all.count; i++) flatten(compiler, all, node->all.nodes[i], depth + 1);
    if (node->asserts) append(compiler, all, node);
}

void conjunction_add(struct schema_compiler *compiler, struct conjunction *all, struct schema_node *node) {
    if (!node || !grammar_spend(compiler->builder, 1 + all->count / 16)) return;
    compiler->stamp++;
    for (size_t i = 0; i < all->count; i++) all->nodes[i]->stamp = compiler->stamp;
    flatten(compiler, all, node, 0);
}

struct conjunction conjunction_copy(struct schema_compiler *compiler, const struct conjunction *all,
                                    const struct schema_node *left_out) {
    struct conjunction copy = {0};
    grammar_spend(compiler->builder, 2 + all->count / 2);
    for (size_t i = 0; i < all->count; i++)
        if (all->nodes[i] != left_out) append(compiler, &copy, all->nodes[i]);
    return copy;
}

void conjunction_free(struct conjunction *all) {
    free(all->nodes);
    *all = (struct conjunction){0};
}

struct schema_node *conjunction_choice(const struct conjunction *all) {
    for (size_t i = 0; i < all->count; i++)
        if (all->nodes[i]->options.count) return all->nodes[i];
    return NULL;
}

struct schema_limits conjunction_limits(const struct conjunction *all) {
    struct schema_limits limits = SCHEMA_NO_LIMITS;
    for (size_t i = 0; i < all->count; i++) schema_limits_merge(&limits, &all->nodes[i]->limits);
    return limits;
}

json_t *conjunction_values(const struct conjunction *all) {
    json_t *shortest = NULL;
    for (size_t i = 0; i < all->count; i++) {
        json_t *values = all->nodes[i]->values;
        if (values && (!shortest || json_object_size(values) < json_object_size(shortest))) shortest = values;
    }
    return shortest;
}

static bool number_is_within(const struct schema_limits *limits, long double number) {
    return limits->types & (number == floorl(number) ? TYPE_INTEGER : TYPE_FRACTION) &&
           (limits->low.exclusive ? number > limits->low.value : number >= limits->low.value) &&
           (limits->high.exclusive ? number < limits->high.value : number <= limits->high.value);
}

bool conjunction_lists(const struct conjunction *all, const struct schema_limits *limits, ud_text text,
                       const json_t *scalar) {
    for (size_t i = 0; i < all->count; i++) {
        const struct schema_node *node = all->nodes[i];
        if (node->values && !json_object_getn(node->values, text.data, text.length)) return false;
        if (json_object_getn(node->excluded, text.data, text.length)) return false;
    }
    if (json_is_number(scalar)) return number_is_within(limits, schema_number(scalar));
    return limits->types & (json_is_string(scalar) ? TYPE_STRING
                            : json_is_null(scalar) ? TYPE_NULL
                                                   : TYPE_BOOLEAN);
}

bool schema_names_hold(const json_t *names, ud_text name) {
    for (size_t i = 0; i < json_array_size(names); i++) {
        ud_text other = schema_text(json_array_get(names, i));
        if (other.length == name.length && memcmp(other.data, name.data, name.length) == 0) return true;
    }
    return false;
}

struct conjunction conjunction_property(struct schema_compiler *compiler, const struct conjunction *all,
                                        ud_text name) {
    struct schema_document *document = &compiler->document;
    struct conjunction value = {0};
    for (size_t i = 0; i < all->count && grammar_spend(compiler->builder, 1 + name.length / 64); i++) {
        const struct schema_node *node = all->nodes[i];
        json_t *schema = json_object_getn(node->properties, name.data, name.length);
        bool covered = schema;
        if (schema) conjunction_add(compiler, &value, schema_node_of(document, schema));
        const char *pattern;
        json_object_foreach(node->pattern_properties, pattern, schema) {
            grammar_expr names =
                schema_pattern(compiler, node, "patternProperties", schema_c_text(pattern), true);
            if (!grammar_matches(compiler->builder, names, name)) continue;
            conjunction_add(compiler, &value, schema_node_of(document, schema));
            covered = true;
        }
        if (!covered) conjunction_add(compiler, &value, node->additional);
        if (schema_names_hold(node->absent, name)) conjunction_add(compiler, &value, document->never);
    }
    return value;
}

struct conjunction conjunction_item(struct schema_compiler *compiler, const struct conjunction *all,
                                    size_t index) {
    struct conjunction item = {0};
    for (size_t i = 0; i < all->count && grammar_spend(compiler->builder, 1); i++) {
        const struct schema_node *node = all->nodes[i];
        conjunction_add(compiler, &item, index < node->prefix.count ? node->prefix.nodes[index] : node->rest);
    }
    return item;
}
