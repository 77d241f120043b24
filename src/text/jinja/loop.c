/* `for`, and its `loop` variable. */
#include "text/jinja/evaluate.h"

struct loop {
    const struct node *node;
    const struct scope *scope; /* around the loop */
    struct value sequence;
    /* A condition is tested only as far ahead as the body looks, since the body may change its outcome. */
    uint32_t *passed; /* the places of the items that passed; NULL without a condition */
    size_t passed_count, tested_count;
    size_t index;
    int depth;
    struct value last_changed;
};

static struct scope *bind_item(struct run *run, const struct loop *loop, struct value item) {
    struct scope *scope = jinja_new_scope(run, loop->scope);
    jinja_assign(run, scope, loop->node->child[FOR_TARGET], item);
    return scope;
}

/* Frees what a turn allocated, unless something older has come to point to it. Templates that search the
 * whole conversation for each message would otherwise need quadratic memory. */
struct turn {
    struct arena mark;
    size_t escapes;
};

static struct turn begin_turn(const struct run *run) {
    return (struct turn){run->arena, run->escapes};
}

static void end_turn(struct run *run, struct turn turn) {
    if (run->escapes == turn.escapes) jinja_arena_rewind(&run->arena, turn.mark);
}

static bool has_item(struct run *run, struct loop *loop, size_t index) {
    while (index >= loop->passed_count && loop->tested_count < loop->sequence.count) {
        size_t place = loop->tested_count++;
        struct turn turn = begin_turn(run);
        const struct scope *scope = bind_item(run, loop, jinja_at(loop->sequence, place));
        if (jinja_truth(jinja_evaluate(run, scope, loop->node->child[FOR_CONDITION])))
            loop->passed[loop->passed_count++] = place;
        end_turn(run, turn);
    }
    return index < loop->passed_count;
}

static struct value item_at(const struct loop *loop, size_t index) {
    return jinja_at(loop->sequence, loop->passed ? loop->passed[index] : index);
}

static int64_t length_of(struct run *run, struct loop *loop) {
    has_item(run, loop, SIZE_MAX);
    return (int64_t)loop->passed_count;
}

static enum flow run_loop(struct run *run, const struct scope *scope, const struct node *node,
                          struct value iterable, int depth) {
    struct loop *loop = JINJA_NEW(run, struct loop, .node = node, .scope = scope,
                                  .sequence = jinja_iterate(run, iterable), .depth = depth);
    if (node->child[FOR_CONDITION])
        loop->passed = jinja_allocate(run, loop->sequence.count, sizeof *loop->passed);
    else
        loop->passed_count = loop->tested_count = loop->sequence.count;

    bool completed_a_turn = false; /* jinja2 runs `else` unless the body once reached its end */
    enum flow flow = FLOW_NEXT;
    for (size_t index = 0; flow != FLOW_BREAK && has_item(run, loop, index); index++) {
        struct turn turn = begin_turn(run);
        loop->index = index;
        struct scope *inner = bind_item(run, loop, item_at(loop, index));
        jinja_dict_set(run, &inner->names, jinja_ascii("loop"),
                       (struct value){.kind = VALUE_LOOP, .loop = loop});
        flow = jinja_execute(run, inner, node->child[FOR_BODY]);
        completed_a_turn = completed_a_turn || flow == FLOW_NEXT;
        end_turn(run, turn);
    }
    return completed_a_turn ? FLOW_NEXT
                            : jinja_execute(run, jinja_new_scope(run, scope), node->child[FOR_ELSE]);
}

enum flow jinja_execute_for(struct run *run, const struct scope *scope, const struct node *node) {
    return run_loop(run, scope, node, jinja_evaluate(run, scope, node->child[FOR_SEQUENCE]), 0);
}

struct value jinja_loop_attribute(struct run *run, struct loop *loop, struct value name) {
    int64_t index = (int64_t)loop->index;
    if (jinja_spells(name, "index0")) return jinja_int(index);
    if (jinja_spells(name, "index")) return jinja_int(index + 1);
    if (jinja_spells(name, "first")) return jinja_bool(index == 0);
    if (jinja_spells(name, "last")) return jinja_bool(!has_item(run, loop, index + 1));
    if (jinja_spells(name, "length")) return jinja_int(length_of(run, loop));
    if (jinja_spells(name, "revindex")) return jinja_int(length_of(run, loop) - index);
    if (jinja_spells(name, "revindex0")) return jinja_int(length_of(run, loop) - index - 1);
    if (jinja_spells(name, "depth")) return jinja_int(loop->depth + 1);
    if (jinja_spells(name, "depth0")) return jinja_int(loop->depth);
    if (jinja_spells(name, "previtem") && index > 0) return item_at(loop, index - 1);
    if (jinja_spells(name, "nextitem") && has_item(run, loop, index + 1)) return item_at(loop, index + 1);
    return JINJA_ABSENT;
}

struct value jinja_loop_recurse(struct run *run, const struct loop *loop, const struct arguments *arguments) {
    if (!(loop->node->flags & FLAG_RECURSIVE))
        jinja_fail(run, "only a loop marked 'recursive' can be called");
    if (arguments->positional.count != 1 || arguments->keywords.count)
        jinja_fail(run, "'loop' takes one argument");
    size_t begin = jinja_begin_text(run);
    run_loop(run, loop->scope, loop->node, arguments->positional.items[0], loop->depth + 1);
    return jinja_end_text(run, begin);
}

struct value jinja_loop_cycle(struct run *run, const struct loop *loop, struct list choices) {
    if (choices.count == 0) jinja_fail(run, "'cycle' needs values to choose from");
    return choices.items[loop->index % choices.count];
}

bool jinja_loop_changed(struct run *run, struct loop *loop, struct list values) {
    if (jinja_equal(run, loop->last_changed, jinja_list(VALUE_TUPLE, values))) return false;
    loop->last_changed = jinja_list(VALUE_TUPLE, values);
    run->escapes++;
    return true;
}
