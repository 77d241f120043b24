/* Builds a tree from its end, so that an assertion can be a condition on all that follows it. */
#include "sample/grammar/compile.h"
#include "sample/grammar/regex.h"

static struct regex_rest resolve(const struct regex_tree *tree, uint32_t node, struct regex_rest rest);

static struct regex_rest everywhere(grammar_expr rest) {
    return (struct regex_rest){{rest, rest, rest}};
}

static grammar_expr any_text(const struct regex_tree *tree) {
    return grammar_repeat(tree->builder, tree->character, 0, GRAMMAR_UNBOUNDED);
}

/* The texts of a whole that meet a condition, and the others. */
struct parts {
    grammar_expr meeting, others;
};

/* Most wholes lie on one side, and then stay as they are, which is quicker to match. */
static struct parts divide(struct grammar_builder *builder, grammar_expr whole, grammar_expr condition) {
    const struct parts parts = {grammar_both(builder, whole, condition),
                                grammar_except(builder, whole, condition)};
    if (parts.others == GRAMMAR_NOTHING) return (struct parts){.meeting = whole};
    return parts.meeting == GRAMMAR_NOTHING ? (struct parts){.others = whole} : parts;
}

/* `head` does not match "", or it makes no difference. */
static grammar_expr follow_text(const struct regex_tree *tree, grammar_expr head, struct regex_rest rest) {
    struct grammar_builder *b = tree->builder;
    if (rest.after[AFTER_WORD] == rest.after[AFTER_OTHER])
        return GRAMMAR_SEQUENCE(b, head, rest.after[AFTER_WORD]);
    const struct parts heads = divide(b, head, GRAMMAR_SEQUENCE(b, any_text(tree), tree->word_character));
    return GRAMMAR_CHOICE(b, GRAMMAR_SEQUENCE(b, heads.meeting, rest.after[AFTER_WORD]),
                          GRAMMAR_SEQUENCE(b, heads.others, rest.after[AFTER_OTHER]));
}

static struct regex_rest prepend(const struct regex_tree *tree, grammar_expr head, struct regex_rest rest) {
    struct grammar_builder *b = tree->builder;
    const bool sees_words = rest.after[AFTER_WORD] != rest.after[AFTER_OTHER];
    if (!term_is_nullable(&b->terms, head) || (!sees_words && rest.after[AT_START] == rest.after[AFTER_WORD]))
        return everywhere(follow_text(tree, head, rest));
    const grammar_expr moved = follow_text(tree, grammar_except(b, head, GRAMMAR_EMPTY), rest);
    struct regex_rest result = everywhere(sees_words ? GRAMMAR_NOTHING : follow_text(tree, head, rest));
    for (int context = 0; context < CONTEXT_COUNT; context++)
        if (sees_words || context == AT_START)
            result.after[context] = GRAMMAR_CHOICE(b, rest.after[context], moved);
    return result;
}

static struct regex_rest at_end(const struct regex_tree *tree, struct regex_rest rest) {
    for (grammar_expr *after = rest.after; after < rest.after + CONTEXT_COUNT; after++)
        *after = term_is_nullable(&tree->builder->terms, *after) ? GRAMMAR_EMPTY : GRAMMAR_NOTHING;
    return rest;
}

static struct regex_rest at_boundary(const struct regex_tree *tree, bool is_wanted, struct regex_rest rest) {
    const grammar_expr word_ahead = GRAMMAR_SEQUENCE(tree->builder, tree->word_character, TERM_EVERYTHING);
    for (int context = 0; context < CONTEXT_COUNT; context++) {
        const struct parts parts = divide(tree->builder, rest.after[context], word_ahead);
        rest.after[context] = (context == AFTER_WORD) == is_wanted ? parts.others : parts.meeting;
    }
    return rest;
}

static struct regex_rest look_ahead(const struct regex_tree *tree, uint32_t node, struct regex_rest rest) {
    const struct regex_rest ahead = resolve(tree, tree->nodes[node].last_child, everywhere(TERM_EVERYTHING));
    const enum term_kind kind = tree->nodes[node].kind == REGEX_AHEAD ? KIND_BOTH : KIND_EXCEPT;
    for (int context = 0; context < CONTEXT_COUNT; context++)
        rest.after[context] =
            term_combine(&tree->builder->terms, kind, rest.after[context], ahead.after[context]);
    return rest;
}

static struct regex_rest unroll(const struct regex_tree *tree, const struct regex_node *repeat,
                                struct regex_rest rest) {
    struct regex_rest result = rest;
    for (uint32_t left = repeat->max; left > 0 && !grammar_failed(tree->builder); left--) {
        result = resolve(tree, repeat->last_child, result);
        for (int context = 0; context < CONTEXT_COUNT && left > repeat->min; context++)
            result.after[context] = GRAMMAR_CHOICE(tree->builder, result.after[context], rest.after[context]);
    }
    return result;
}

static struct regex_rest choose(const struct regex_tree *tree, uint32_t last, struct regex_rest rest) {
    struct terms *terms = &tree->builder->terms;
    struct regex_node *nodes = tree->nodes;
    for (uint32_t option = last; option; option = nodes[option].previous_sibling)
        nodes[option].result = resolve(tree, option, rest);
    for (int context = 0; context < CONTEXT_COUNT; context++) {
        const size_t height = terms->height;
        for (uint32_t option = last; option; option = nodes[option].previous_sibling)
            terms_push(terms, &nodes[option].result.after[context], 1);
        rest.after[context] = term_choice(terms, height);
    }
    return rest;
}

/* The texts that start with a match of the node and go on with one of `rest`. */
static struct regex_rest resolve(const struct regex_tree *tree, uint32_t node, struct regex_rest rest) {
    if (!grammar_spend(tree->builder, 1)) return everywhere(GRAMMAR_NOTHING);
    const struct regex_node *whole = &tree->nodes[node];
    switch (whole->kind) {
    case REGEX_PLAIN: return prepend(tree, whole->plain, rest);
    case REGEX_START: return (struct regex_rest){.after[AT_START] = rest.after[AT_START]};
    case REGEX_END: return at_end(tree, rest);
    case REGEX_BOUNDARY:
    case REGEX_NOT_BOUNDARY: return at_boundary(tree, whole->kind == REGEX_BOUNDARY, rest);
    case REGEX_AHEAD:
    case REGEX_NOT_AHEAD: return look_ahead(tree, node, rest);
    case REGEX_REPEAT: return unroll(tree, whole, rest);
    case REGEX_SEQUENCE:
        for (uint32_t part = whole->last_child; part; part = tree->nodes[part].previous_sibling)
            rest = resolve(tree, part, rest);
        return rest;
    default: return choose(tree, whole->last_child, rest);
    }
}

grammar_expr regex_resolve(const struct regex_tree *tree, uint32_t root, bool search) {
    const grammar_expr around = search ? any_text(tree) : GRAMMAR_EMPTY;
    const struct regex_rest match = resolve(tree, root, everywhere(around));
    return (search ? prepend(tree, around, match) : match).after[AT_START];
}
