#include "sample/grammar/schema/compiler.h"

/* A grammar has no memory, so distinct items take an expression for each set of those already written. */
enum { MAX_UNIQUE_VALUES = 10 };

/* One or more distinct values, in any order, as many as `count` allows. */
static grammar_expr distinct_items(struct schema_compiler *compiler, const struct expr_list *values,
                                   struct count_range count) {
    struct grammar_builder *b = compiler->builder;
    grammar_expr after[1 << MAX_UNIQUE_VALUES] = {0}; /* by the set of values written */
    for (unsigned written = 1u << values->count; written-- > 0;) {
        uint32_t length = (uint32_t)__builtin_popcount(written);
        struct expr_list next = {0};
        for (size_t i = 0; i < values->count && length < count.max; i++)
            if (!(written >> i & 1))
                expr_list_push(compiler, &next,
                               GRAMMAR_SEQUENCE(b, values->exprs[i], after[written | 1u << i]));
        grammar_expr more = expr_list_choice(compiler, &next);
        if (written == 0) return more;
        more = GRAMMAR_SEQUENCE(b, compiler->comma, more);
        after[written] = length >= count.min ? grammar_optional(b, more) : more;
    }
    return GRAMMAR_NOTHING;
}

static grammar_expr unique_items(struct schema_compiler *compiler, const struct conjunction *all,
                                 const struct schema_node *asker, size_t prefix, struct count_range count) {
    struct conjunction item = conjunction_item(compiler, all, 0);
    struct expr_list values = {0};
    bool listed = prefix == 0 && !conjunction_choice(&item) && conjunction_values(&item);
    if (listed) schema_listed_values(compiler, &item, AS_JSON, &values);
    grammar_expr items = GRAMMAR_NOTHING;
    if (listed && values.count <= MAX_UNIQUE_VALUES)
        items = distinct_items(compiler, &values, count);
    else
        schema_keyword_reject(
            &compiler->document, UD_ERR_UNSUPPORTED, asker, "uniqueItems",
            "is enforced only when the items are an enum of at most 10 scalars; use a list, "
            "and remove repeats afterwards");
    free(values.exprs);
    conjunction_free(&item);
    return items;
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
