/* Builds a tree from its end, so that an assertion can be a condition on all that follows it. */
#include "sample/grammar/compile.h"
#include "sample/grammar/regex.h"

static struct regex_rest prepend(struct grammar_builder *builder, grammar_expr head, struct regex_rest rest) {
    grammar_expr later = GRAMMAR_SEQUENCE(builder, head, rest.later);
    if (rest.at_start == rest.later || !term_is_nullable(&builder->terms, head))
        return (struct regex_rest){later, later};
    grammar_expr moved = GRAMMAR_SEQUENCE(builder, grammar_except(builder, head, GRAMMAR_EMPTY), rest.later);
    return (struct regex_rest){GRAMMAR_CHOICE(builder, rest.at_start, moved), later};
}

static grammar_expr only_if_empty(const struct grammar_builder *builder, grammar_expr rest) {
    return term_is_nullable(&builder->terms, rest) ? GRAMMAR_EMPTY : GRAMMAR_NOTHING;
}

static struct regex_rest look_ahead(struct grammar_builder *builder, struct regex_node *nodes, uint32_t node,
                                    struct regex_rest rest) {
    struct regex_rest ahead = regex_resolve(builder, nodes, nodes[node].last_child,
                                            (struct regex_rest){TERM_EVERYTHING, TERM_EVERYTHING});
    enum term_kind kind = nodes[node].kind == REGEX_AHEAD ? KIND_BOTH : KIND_EXCEPT;
    return (struct regex_rest){term_combine(&builder->terms, kind, rest.at_start, ahead.at_start),
                               term_combine(&builder->terms, kind, rest.later, ahead.later)};
}

static struct regex_rest unroll(struct grammar_builder *builder, struct regex_node *nodes, uint32_t node,
                                struct regex_rest rest) {
    struct regex_rest result = rest;
    for (uint32_t left = nodes[node].max; left > 0 && !grammar_failed(builder); left--) {
        result = regex_resolve(builder, nodes, nodes[node].last_child, result);
        if (left > nodes[node].min)
            result = (struct regex_rest){GRAMMAR_CHOICE(builder, result.at_start, rest.at_start),
                                         GRAMMAR_CHOICE(builder, result.later, rest.later)};
    }
    return result;
}

static grammar_expr join_results(struct terms *terms, const struct regex_node *nodes, uint32_t last,
                                 bool at_start) {
    size_t height = terms->height;
    for (uint32_t option = last; option; option = nodes[option].previous_sibling)
        terms_push(terms, at_start ? &nodes[option].result.at_start : &nodes[option].result.later, 1);
    return term_choice(terms, height);
}

struct regex_rest regex_resolve(struct grammar_builder *builder, struct regex_node *nodes, uint32_t node,
                                struct regex_rest rest) {
    if (!grammar_spend(builder, 1)) return (struct regex_rest){GRAMMAR_NOTHING, GRAMMAR_NOTHING};
    uint32_t last = nodes[node].last_child;
    switch (nodes[node].kind) {
    case REGEX_PLAIN: return prepend(builder, nodes[node].plain, rest);
    case REGEX_START: return (struct regex_rest){rest.at_start, GRAMMAR_NOTHING};
    case REGEX_END:
        return (struct regex_rest){only_if_empty(builder, rest.at_start), only_if_empty(builder, rest.later)};
    case REGEX_AHEAD:
    case REGEX_NOT_AHEAD: return look_ahead(builder, nodes, node, rest);
    case REGEX_REPEAT: return unroll(builder, nodes, node, rest);
    case REGEX_SEQUENCE:
        for (uint32_t part = last; part; part = nodes[part].previous_sibling)
            rest = regex_resolve(builder, nodes, part, rest);
        return rest;
    default:
        for (uint32_t option = last; option; option = nodes[option].previous_sibling)
            nodes[option].result = regex_resolve(builder, nodes, option, rest);
        return (struct regex_rest){join_results(&builder->terms, nodes, last, true),
                                   join_results(&builder->terms, nodes, last, false)};
    }
}
