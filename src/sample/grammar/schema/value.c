/* Any value: remembering what has been compiled, multiplying choices out, and handing over to each type. */
#include "sample/grammar/schema/compiler.h"
#include "sample/grammar/schema/schema.h"

/* A value nested deeper becomes a rule that is compiled later, so that nesting takes no more stack. */
enum { MAX_INLINE_DEPTH = 24, MAX_CHOICE_DEPTH = MAX_INLINE_DEPTH + SCHEMA_MAX_DEPTH };

/* The limit on work would refuse a larger product too, but only after a second. */
enum { MAX_CHOICE_PRODUCT = 1024 };

void schema_out_of_memory(struct schema_compiler *compiler) {
    if (!grammar_failed(compiler->builder)) error_set_memory(grammar_error(compiler->builder), "a schema");
}

void expr_list_push(struct schema_compiler *compiler, struct expr_list *list, grammar_expr expr) {
    if (ARRAY_RESERVE(list->exprs, list->capacity, list->count + 1))
        list->exprs[list->count++] = expr;
    else
        schema_out_of_memory(compiler);
}

grammar_expr expr_list_choice(struct schema_compiler *compiler, struct expr_list *list) {
    grammar_expr choice =
        list->count ? grammar_choice(compiler->builder, list->exprs, list->count) : GRAMMAR_NOTHING;
    free(list->exprs);
    *list = (struct expr_list){0};
    return choice;
}

grammar_expr schema_enclose(struct schema_compiler *compiler, const char brackets[2], grammar_expr members,
                            bool may_be_empty) {
    struct grammar_builder *b = compiler->builder;
    if (members == GRAMMAR_NOTHING) return may_be_empty ? grammar_text(b, (ud_text){brackets, 2}) : members;
    grammar_expr inside = GRAMMAR_SEQUENCE(b, members, compiler->whitespace);
    return GRAMMAR_SEQUENCE(b, grammar_text(b, (ud_text){brackets, 1}), compiler->whitespace,
                            may_be_empty ? grammar_optional(b, inside) : inside,
                            grammar_text(b, (ud_text){brackets + 1, 1}));
}

/* ---- Conjunctions with no choice ---- */

static struct schema_limits limits_at(const struct conjunction *all, enum position position) {
    struct schema_limits limits = conjunction_limits(all);
    if (position == AS_KEY || position == AS_PARAMETER_KEY) limits.types &= TYPE_STRING;
    if (position == AS_ARGUMENTS) limits.types &= TYPE_OBJECT;
    return limits;
}

/* Appends the text of each listed value that meets the conjunction. */
static void add_listed_values(struct schema_compiler *compiler, const struct conjunction *all,
                              enum position position, struct expr_list *texts) {
    struct grammar_builder *b = compiler->builder;
    const struct schema_limits limits = limits_at(all, position);
    bool bare = position_is_bare(position), has_strings = false;
    grammar_expr strings = GRAMMAR_NOTHING;
    json_t *values = conjunction_values(all), *value;
    const char *key;
    json_object_foreach(values, key, value) {
        ud_text text = schema_c_text(key);
        if (!grammar_spend(b, 2 * all->count)) return;
        if (!conjunction_lists(all, &limits, text, value)) continue;
        if (json_is_string(value)) {
            if (!has_strings) strings = schema_strings(compiler, all, &limits, bare);
            has_strings = true;
            if (bare) text = schema_text(value);
            if (!grammar_matches(b, strings, text)) continue;
        }
        if (json_is_number(value) && !schema_is_multiple(compiler, all, text)) continue;
        grammar_expr expr = grammar_text(b, text);
        if (json_is_real(value) && limits.types & TYPE_FRACTION && !strchr(key, '.'))
            expr = GRAMMAR_SEQUENCE(b, expr, grammar_optional(b, grammar_string(b, ".0")));
        expr_list_push(compiler, texts, expr);
    }
}

static grammar_expr compile_types(struct schema_compiler *compiler, const struct conjunction *all,
                                  enum position position) {
    struct expr_list options = {0};
    if (conjunction_values(all)) {
        add_listed_values(compiler, all, position, &options);
        return expr_list_choice(compiler, &options);
    }
    struct schema_limits limits = limits_at(all, position);
    /* Whoever gives `properties` and no `type` wants an object, though a number would be valid. */
    if (!limits.typed && limits.types & limits.hinted) limits.types &= limits.hinted;

    const struct {
        const char *text;
        json_t *value;
    } words[] = {{"null", json_null()}, {"true", json_true()}, {"false", json_false()}};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (conjunction_lists(all, &limits, schema_c_text(words[i].text), words[i].value))
            expr_list_push(compiler, &options, grammar_string(compiler->builder, words[i].text));
    if (limits.types & TYPE_NUMBER)
        expr_list_push(compiler, &options, schema_numbers(compiler, all, &limits));
    if (limits.types & TYPE_STRING)
        expr_list_push(compiler, &options,
                       schema_strings(compiler, all, &limits, position_is_bare(position)));
    if (limits.types & TYPE_ARRAY) expr_list_push(compiler, &options, schema_array(compiler, all, &limits));
    if (limits.types & TYPE_OBJECT)
        expr_list_push(compiler, &options, schema_object(compiler, all, &limits, position));
    return expr_list_choice(compiler, &options);
}

/* ---- Choices ---- */

/* How many times over the largest choice is compiled. An option of null alone rules out most others. */
static size_t choice_product(const struct conjunction *all) {
    size_t product = 1, largest = 1;
    for (size_t i = 0; i < all->count && product <= MAX_CHOICE_PRODUCT; i++) {
        const struct node_list *options = &all->nodes[i]->options;
        size_t count = 0;
        for (size_t j = 0; j < options->count; j++) count += options->nodes[j]->limits.types != TYPE_NULL;
        product *= MAX(MIN(count, largest), (size_t)1);
        largest = MAX(largest, count);
    }
    return product;
}

static const char *choice_excess(const struct schema_compiler *compiler, const struct conjunction *all) {
    if (compiler->depth > MAX_CHOICE_DEPTH) return "more than 128 choices apply to one value";
    if (choice_product(all) <= MAX_CHOICE_PRODUCT) return NULL;
    return "the choices that apply to this value multiply out to more than the limit of 1024 cases; list the "
           "cases that you mean in one anyOf";
}

static grammar_expr compile_choice(struct schema_compiler *compiler, const struct conjunction *all,
                                   const struct schema_node *choice, enum position position) {
    const char *excess = choice_excess(compiler, all);
    if (excess) {
        schema_keyword_reject(&compiler->document, UD_ERR_INVALID, choice,
                              choice->exclusive ? "oneOf" : "anyOf", excess);
        return GRAMMAR_NOTHING;
    }
    struct conjunction rest = conjunction_copy(compiler, all, choice);
    struct schema_node **separated =
        choice->exclusive ? schema_separate_options(compiler, &rest, choice) : NULL;
    struct expr_list options = {0};
    for (size_t i = 0; i < choice->options.count && !grammar_failed(compiler->builder); i++) {
        struct conjunction option = conjunction_copy(compiler, &rest, NULL);
        conjunction_add(compiler, &option, choice->options.nodes[i]);
        if (separated) conjunction_add(compiler, &option, separated[i]);
        expr_list_push(compiler, &options, schema_value(compiler, option, position));
    }
    free(separated);
    conjunction_free(&rest);
    return expr_list_choice(compiler, &options);
}

/* ---- Remembering ---- */

/* Where the conjunction is among the known values. A new one is added at the end. */
static bool find_value(struct schema_compiler *compiler, const struct conjunction *all,
                       enum position position, size_t *index) {
    if (!grammar_spend(compiler->builder, 16 + all->count)) return false;
    struct buffer key = {0};
    buffer_append_byte(&key, (char)position);
    if (all->count) buffer_append(&key, all->nodes, all->count * sizeof(struct schema_node *));
    const json_t *known = key.failed ? NULL : json_object_getn(compiler->value_indexes, key.data, key.length);
    *index = known ? (size_t)json_integer_value(known) : compiler->value_count;
    bool found =
        known || (!key.failed && ARRAY_RESERVE(compiler->values, compiler->value_capacity, *index + 1) &&
                  json_object_setn_new_nocheck(compiler->value_indexes, key.data, key.length,
                                               json_integer((json_int_t)*index)) == 0);
    buffer_free(&key);
    if (!found) schema_out_of_memory(compiler);
    if (found && !known)
        compiler->values[compiler->value_count++] = (struct known_value){.position = position};
    return found;
}

static void compile_value(struct schema_compiler *compiler, size_t index, const struct conjunction *all) {
    enum position position = compiler->values[index].position;
    const struct schema_node *choice = conjunction_choice(all);
    compiler->depth++;
    grammar_expr expr = !limits_at(all, position).types ? GRAMMAR_NOTHING
                        : choice                        ? compile_choice(compiler, all, choice, position)
                                                        : compile_types(compiler, all, position);
    compiler->depth--;

    struct known_value *value = &compiler->values[index];
    if (value->expr != GRAMMAR_NOTHING)
        grammar_define(compiler->builder, value->expr, expr);
    else
        value->expr = expr;
    value->finished = true;
}

/* Only arrays and objects nest, and the others are needed at once, to be intersected. */
static bool should_defer(const struct schema_compiler *compiler, const struct conjunction *all,
                         enum position position) {
    return compiler->depth > MAX_INLINE_DEPTH && !conjunction_choice(all) && !conjunction_values(all) &&
           limits_at(all, position).types & (TYPE_ARRAY | TYPE_OBJECT);
}

grammar_expr schema_value(struct schema_compiler *compiler, struct conjunction all, enum position position) {
    size_t index, known_count = compiler->value_count;
    if (!find_value(compiler, &all, position, &index)) {
        conjunction_free(&all);
        return GRAMMAR_NOTHING;
    }
    if (index == known_count && should_defer(compiler, &all, position)) {
        compiler->values[index].deferred = true;
        compiler->values[index].conjunction = all;
    } else {
        if (index == known_count) compile_value(compiler, index, &all);
        conjunction_free(&all);
    }
    struct known_value *value = &compiler->values[index];
    if (!value->finished && value->expr == GRAMMAR_NOTHING) value->expr = grammar_rule(compiler->builder);
    return value->expr;
}

grammar_expr schema_compile(struct grammar_builder *builder, json_t *schema, const struct json_place *place,
                            grammar_expr whitespace, const struct parameter_style *style) {
    struct schema_compiler compiler = {
        .builder = builder,
        .whitespace = whitespace,
        .comma = GRAMMAR_SEQUENCE(builder, grammar_string(builder, ","), whitespace),
        .colon = GRAMMAR_SEQUENCE(builder, grammar_string(builder, ":"), whitespace),
        .style = style,
        .value_indexes = json_object(),
        .regexes = json_object(),
    };
    if (!compiler.value_indexes || !compiler.regexes) schema_out_of_memory(&compiler);
    struct conjunction root = {0};
    conjunction_add(&compiler, &root, schema_document_read(&compiler.document, builder, schema, place));
    grammar_expr expr = schema_value(&compiler, root, style ? AS_ARGUMENTS : AS_JSON);

    for (size_t i = 0; i < compiler.value_count; i++) {
        struct conjunction all = compiler.values[i].conjunction;
        if (compiler.values[i].deferred && !grammar_failed(builder)) compile_value(&compiler, i, &all);
        conjunction_free(&all);
    }
    free(compiler.values);
    json_decref(compiler.value_indexes);
    json_decref(compiler.regexes);
    schema_document_free(&compiler.document);
    return expr;
}

grammar_expr grammar_from_json_schema(struct grammar_builder *builder, ud_text source) {
    grammar_expr whitespace = schema_whitespace(builder);
    json_t *json = schema_parse(builder, source);
    if (!json) return GRAMMAR_NOTHING;
    grammar_expr expr = schema_compile(builder, json, NULL, whitespace, NULL);
    json_decref(json);
    return expr;
}
