/* A grammar can enforce oneOf only as a choice between options that share no value. This proves that they
 * share none, where need be after a condition that makes it so: an object must carry its discriminator, or
 * must not carry a key that only another option knows. */
#include "sample/grammar/schema/compiler.h"

enum { MAX_PROOF_DEPTH = 4 }; /* in properties and items */

/* ---- Proving that no value meets a conjunction. False means that no proof was found. ---- */

static bool is_empty(struct schema_compiler *compiler, struct conjunction all, int depth, int choices);

static bool lists_nothing(struct schema_compiler *compiler, const struct conjunction *all,
                          const struct schema_limits *limits) {
    json_t *values = conjunction_values(all), *value;
    const char *text;
    json_object_foreach(values, text, value) {
        if (!grammar_spend(compiler->builder, 2 * all->count) ||
            conjunction_lists(all, limits, schema_c_text(text), value))
            return false;
    }
    return true;
}

/* Our formats leave out some valid strings, so they prove nothing. */
static bool has_no_string(struct schema_compiler *compiler, const struct conjunction *all,
                          const struct schema_limits *limits) {
    struct grammar_builder *b = compiler->builder;
    grammar_expr strings =
        grammar_repeat(b, grammar_range(b, 0, 0x10FFFF), limits->length.min, limits->length.max);
    for (size_t i = 0; i < all->count; i++) {
        const struct schema_node *node = all->nodes[i];
        if (node->pattern)
            strings = grammar_both(
                b, strings, schema_pattern(compiler, node, "pattern", schema_text(node->pattern), true));
    }
    return strings == GRAMMAR_NOTHING;
}

static bool has_no_number(const struct schema_limits *limits) {
    return limits->low.value > limits->high.value ||
           (limits->low.value == limits->high.value && (limits->low.exclusive || limits->high.exclusive));
}

static bool has_no_array(struct schema_compiler *compiler, const struct conjunction *all,
                         const struct schema_limits *limits, int depth, int choices) {
    size_t distinct = 1;
    for (size_t i = 0; i < all->count; i++) distinct = MAX(distinct, all->nodes[i]->prefix.count + 1);
    for (size_t i = 0; i < MIN(distinct, (size_t)limits->items.min) && depth < MAX_PROOF_DEPTH; i++)
        if (is_empty(compiler, conjunction_item(compiler, all, i), depth + 1, choices)) return true;
    return limits->items.min > limits->items.max;
}

static bool has_no_object(struct schema_compiler *compiler, const struct conjunction *all,
                          const struct schema_limits *limits, int depth, int choices) {
    for (size_t i = 0; i < all->count && depth < MAX_PROOF_DEPTH; i++) {
        const json_t *required = all->nodes[i]->required;
        for (size_t j = 0; j < json_array_size(required); j++) {
            ud_text name = schema_text(json_array_get(required, j));
            if (is_empty(compiler, conjunction_property(compiler, all, name), depth + 1, choices))
                return true;
        }
    }
    return limits->properties.min > limits->properties.max;
}

static bool options_are_empty(struct schema_compiler *compiler, const struct conjunction *all,
                              const struct schema_node *choice, int depth, int choices) {
    for (size_t i = 0; i < choice->options.count; i++) {
        struct conjunction option = conjunction_copy(compiler, all, choice);
        conjunction_add(compiler, &option, choice->options.nodes[i]);
        if (!is_empty(compiler, option, depth, choices + 1)) return false;
    }
    return true;
}

/* Frees the conjunction. After a failure it is true, which ends the searches above soonest. */
static bool is_empty(struct schema_compiler *compiler, struct conjunction all, int depth, int choices) {
    const struct schema_limits limits = conjunction_limits(&all);
    const struct schema_node *choice = conjunction_choice(&all);
    unsigned types = limits.types;
    bool empty;
    if (!grammar_spend(compiler->builder, 4 + all.count) || !types)
        empty = true;
    else if (choice)
        empty = choices < SCHEMA_MAX_DEPTH && options_are_empty(compiler, &all, choice, depth, choices);
    else if (conjunction_values(&all))
        empty = lists_nothing(compiler, &all, &limits);
    else
        empty = !(types & (TYPE_NULL | TYPE_BOOLEAN)) && (!(types & TYPE_NUMBER) || has_no_number(&limits)) &&
                (!(types & TYPE_STRING) || has_no_string(compiler, &all, &limits)) &&
                (!(types & TYPE_ARRAY) || has_no_array(compiler, &all, &limits, depth, choices)) &&
                (!(types & TYPE_OBJECT) || has_no_object(compiler, &all, &limits, depth, choices));
    conjunction_free(&all);
    return empty;
}

/* ---- Separating ---- */

struct separation {
    struct schema_compiler *compiler;
    const struct conjunction *rest;
    const struct schema_node *choice;
    struct schema_node **conditions;
};

static struct conjunction option_alone(const struct separation *s, size_t index) {
    struct conjunction option = {0};
    conjunction_add(s->compiler, &option, s->choice->options.nodes[index]);
    return option;
}

/* Whether each option lists values that no other does: for itself, or for the property `name` if it is not
 * NULL. This takes linear time, where comparing each pair would not. */
static bool tags_differ(const struct separation *s, const ud_text *name) {
    struct schema_compiler *compiler = s->compiler;
    json_t *seen = json_object();
    bool differ = true;
    for (size_t i = 0; i < s->choice->options.count && differ; i++) {
        struct conjunction option = option_alone(s, i), tag = {0};
        const struct schema_limits limits = conjunction_limits(&option);
        if (name) tag = conjunction_property(compiler, &option, *name);
        json_t *values = conjunction_values(name ? &tag : &option);
        size_t expected = json_object_size(seen) + json_object_size(values);
        differ = values && grammar_spend(compiler->builder, 4 * json_object_size(values)) &&
                 (!name || !limits.typed || limits.types == TYPE_OBJECT);
        if (differ && json_object_update(seen, values) != 0) schema_out_of_memory(compiler);
        differ = differ && json_object_size(seen) == expected;
        conjunction_free(&option);
        conjunction_free(&tag);
    }
    json_decref(seen);
    return differ;
}

/* A node that asks for an object, with a list of names under `required` or `absent`. */
static struct schema_node *new_condition(const struct separation *s) {
    struct schema_document *document = &s->compiler->document;
    struct schema_node *node = schema_node_new(document, s->choice);
    if (!node || !(node->required = schema_own(document, json_array())) ||
        !(node->absent = schema_own(document, json_array())))
        return NULL;
    node->asserts = true;
    node->limits.hinted = TYPE_OBJECT;
    return node;
}

static void add_name(const struct separation *s, json_t *names, ud_text name) {
    if (json_array_append_new(names, json_stringn(name.data, name.length)) != 0)
        schema_out_of_memory(s->compiler);
}

/* Pydantic leaves a discriminator with a default out of `required`, and still cannot parse without it. */
static bool separate_by_tag(const struct separation *s, ud_text name) {
    struct schema_node *tagged = tags_differ(s, &name) ? new_condition(s) : NULL;
    if (!tagged) return false;
    add_name(s, tagged->required, name);
    tagged->limits.types = TYPE_OBJECT;
    for (size_t i = 0; i < s->choice->options.count; i++) s->conditions[i] = tagged;
    return true;
}

static bool separate_by_any_tag(const struct separation *s) {
    if (s->choice->discriminator && separate_by_tag(s, schema_text(s->choice->discriminator))) return true;
    struct conjunction first = option_alone(s, 0);
    bool separated = false;
    for (size_t i = 0; i < first.count && !separated; i++) {
        const char *name;
        json_t *schema;
        json_object_foreach(first.nodes[i]->properties, name, schema) {
            if ((separated = separate_by_tag(s, schema_c_text(name)))) break;
        }
    }
    conjunction_free(&first);
    return separated;
}

static bool are_apart(const struct separation *s, size_t index, size_t other) {
    struct conjunction both = conjunction_copy(s->compiler, s->rest, NULL);
    conjunction_add(s->compiler, &both, s->conditions[index]);
    conjunction_add(s->compiler, &both, s->choice->options.nodes[index]);
    conjunction_add(s->compiler, &both, s->choice->options.nodes[other]);
    return is_empty(s->compiler, both, 0, 0);
}

static bool speaks_of(const struct separation *s, const struct conjunction *all, ud_text name,
                      bool as_property) {
    for (size_t i = 0; i < all->count; i++) {
        const struct schema_node *node = all->nodes[i];
        grammar_spend(s->compiler->builder, 1 + json_array_size(node->required) / 8);
        if (schema_names_hold(node->required, name) ||
            (as_property && json_object_getn(node->properties, name.data, name.length)))
            return true;
    }
    return false;
}

/* Rules out a key that `other` requires and that this option does not mention. */
static bool forbid_foreign_key(const struct separation *s, size_t index, size_t other) {
    struct conjunction own = option_alone(s, index), foreign = option_alone(s, other);
    bool found = false;
    for (size_t i = 0; i < foreign.count && !found; i++) {
        const json_t *required = foreign.nodes[i]->required;
        for (size_t j = 0; j < json_array_size(required) && !found && !grammar_failed(s->compiler->builder);
             j++) {
            ud_text name = schema_text(json_array_get(required, j));
            found = !speaks_of(s, &own, name, true) && !speaks_of(s, s->rest, name, false);
            if (found) add_name(s, s->conditions[index]->absent, name);
        }
    }
    conjunction_free(&own);
    conjunction_free(&foreign);
    return found;
}

static void separate_pairs(const struct separation *s) {
    struct grammar_builder *b = s->compiler->builder;
    size_t count = s->choice->options.count;
    for (size_t i = 0; i < count && (s->conditions[i] = new_condition(s)); i++) {
        struct schema_node *condition = s->conditions[i];
        if (s->choice->discriminator) add_name(s, condition->required, schema_text(s->choice->discriminator));
        for (size_t j = 0; j < count && !grammar_failed(b); j++) {
            if (i == j || are_apart(s, i, j) || (forbid_foreign_key(s, i, j) && are_apart(s, i, j)) ||
                grammar_failed(b))
                continue;
            grammar_fail(b, UD_ERR_UNSUPPORTED,
                         "cannot be enforced, since a value might meet both option %zu and option %zu; use "
                         "anyOf, or give the options a property whose const differs",
                         MIN(i, j), MAX(i, j));
            schema_blame(b, s->choice->place, "keyword", "oneOf");
        }
        if (!json_array_size(condition->required) && !json_array_size(condition->absent))
            s->conditions[i] = NULL;
    }
}

struct schema_node **schema_separate_options(struct schema_compiler *compiler, const struct conjunction *rest,
                                             const struct schema_node *choice) {
    const struct separation s = {compiler, rest, choice,
                                 calloc(choice->options.count, sizeof(struct schema_node *))};
    if (!s.conditions)
        schema_out_of_memory(compiler);
    else if (choice->options.count > 1 && !tags_differ(&s, NULL) && !separate_by_any_tag(&s))
        separate_pairs(&s);
    return s.conditions;
}
