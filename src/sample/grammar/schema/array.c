#include "sample/grammar/schema/compiler.h"

/* Items are told apart by their texts, so each value gets one: the fewest escapes, and no spare zero. Up to
 * 15 digits, different decimals are different doubles too. Listed ones are that already. */
#define ONE_STRING "\"([^\"\\\\\\x00-\\x1f]|\\\\[\"\\\\bfnrt]|\\\\u000[0-7bef]|\\\\u001[0-9a-f])*\""
#define ONE_SPELLING(integer, decimal)                                                                       \
    ONE_STRING "|true|false|null|0|-?" integer "|-?" decimal "(0|[1-9]\\d*)\\.\\d*[1-9]"
static const char ANY_SCALAR[] = ONE_SPELLING("[1-9]\\d{0,39}", "(?=.{3,16}$)");
static const char LISTED_SCALAR[] = ONE_SPELLING("[1-9]\\d*", "");

static bool admits_containers(struct grammar_builder *b, grammar_expr value) {
    const grammar_expr containers = grammar_from_regex(b, schema_c_text("(?s)[\\[{].*"));
    return !grammar_is_regular(b, value) || grammar_both(b, value, containers) != GRAMMAR_NOTHING;
}

static grammar_expr unique_items(struct schema_compiler *compiler, const struct conjunction *all,
                                 const struct schema_node *asker, size_t prefix, struct count_range count) {
    struct grammar_builder *b = compiler->builder;
    struct conjunction schema = conjunction_item(compiler, all, 0);
    const grammar_expr scalars =
        grammar_from_regex(b, schema_c_text(conjunction_values(&schema) ? LISTED_SCALAR : ANY_SCALAR));
    const bool is_free = schema.count == 0;
    const grammar_expr value = schema_value(compiler, schema, AS_JSON), item = is_free ? scalars : value;
    if (prefix == 0 && !admits_containers(b, item))
        return grammar_distinct_scalars(b, grammar_both(b, item, scalars), compiler->comma, count.min,
                                        count.max);
    schema_keyword_reject(&compiler->document, UD_ERR_UNSUPPORTED, asker, "uniqueItems",
                          "is enforced only for a list of strings, numbers, booleans and null; leave it out, "
                          "and remove repeats afterwards");
    return GRAMMAR_NOTHING;
}

static grammar_expr item_at(struct schema_compiler *compiler, const struct conjunction *all, size_t index) {
    return schema_value(compiler, conjunction_item(compiler, all, index), AS_JSON);
}

/* One or more items, of which the first `prefix` have schemas of their own. */
static grammar_expr ordered_items(struct schema_compiler *compiler, const struct conjunction *all,
                                  size_t prefix, struct count_range count) {
    struct grammar_builder *b = compiler->builder;
    uint32_t head = (uint32_t)MIN(MAX(prefix, (size_t)1), (size_t)count.max);
    grammar_expr tail = GRAMMAR_EMPTY;
    if (count.max > head)
        tail = grammar_repeat(b, GRAMMAR_SEQUENCE(b, compiler->comma, item_at(compiler, all, head)),
                              count.min > head ? count.min - head : 0,
                              count.max == GRAMMAR_UNBOUNDED ? count.max : count.max - head);
    for (uint32_t i = head - 1; i > 0 && !grammar_failed(b); i--) {
        tail = GRAMMAR_SEQUENCE(b, compiler->comma, item_at(compiler, all, i), tail);
        if (i >= count.min) tail = grammar_optional(b, tail);
    }
    return GRAMMAR_SEQUENCE(b, item_at(compiler, all, 0), tail);
}

grammar_expr schema_array(struct schema_compiler *compiler, const struct conjunction *all,
                          const struct schema_limits *limits) {
    struct count_range count = limits->items;
    const struct schema_node *unique = NULL;
    size_t prefix = 0;
    bool has_rest = false;
    for (size_t i = 0; i < all->count; i++) {
        prefix = MAX(prefix, all->nodes[i]->prefix.count);
        has_rest |= all->nodes[i]->rest != NULL;
        if (all->nodes[i]->unique) unique = all->nodes[i];
    }
    /* A tuple that says nothing of further items gets only those that it needs. */
    if (prefix && !has_rest) count.max = MIN(count.max, MAX((uint32_t)prefix, count.min));
    if (count.min > count.max) return GRAMMAR_NOTHING;

    grammar_expr items = count.max == 0            ? GRAMMAR_NOTHING
                         : unique && count.max > 1 ? unique_items(compiler, all, unique, prefix, count)
                                                   : ordered_items(compiler, all, prefix, count);
    return schema_enclose(compiler, "[]", items, count.min == 0);
}
