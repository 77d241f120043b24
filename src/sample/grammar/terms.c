/* The store of terms, and the facts that each is given when it is made. */
#include "sample/grammar/terms.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"

/* The overhead is a list's start and its share of the hash slots. */
enum { FACT_WORDS = offsetof(struct term, kind) / sizeof(uint32_t), OVERHEAD_WORDS = 6 };

/* A page of derivatives takes 64 bytes, and mostly holds several. Each counts towards the limit on size. */
enum { PAGE_WORDS = 8, BYTES_PER_DERIVATIVE = 40 };

bool terms_fail_memory(struct terms *terms) {
    return !terms_failed(terms) && FAIL_MEMORY(&terms->error, "the grammar");
}

bool terms_fail_work(struct terms *terms) {
    return !terms_failed(terms) &&
           FAIL(&terms->error, UD_ERR_INVALID,
                "the grammar is too complex: %s takes more than the limit of %zu units of work; simplify it",
                terms->limits->task, terms->limits->work);
}

static bool fail_size(struct terms *terms) {
    return !terms_failed(terms) &&
           FAIL(&terms->error, UD_ERR_INVALID,
                "the grammar is too large: %s takes more than the limit of %zu MiB; simplify it",
                terms->limits->task, terms->limits->bytes >> 20);
}

uint32_t terms_intern(struct terms *terms, struct pool *pool, const uint32_t *list, size_t length,
                      bool *is_new) {
    *is_new = false;
    if (!terms_spend(terms, 1 + length / 16)) return 0;
    uint32_t id = pool_add(pool, list, length, is_new);
    if (id == POOL_NONE) return terms_fail_memory(terms);
    if (*is_new) terms->bytes += (length + pool->note_words + OVERHEAD_WORDS) * sizeof *list;
    if (terms->bytes <= terms->limits->bytes) return id;
    *is_new = false;
    return fail_size(terms);
}

void terms_push(struct terms *terms, const uint32_t *words, size_t count) {
    if (terms->height + count > terms->stack_capacity &&
        !ARRAY_RESERVE(terms->stack, terms->stack_capacity, terms->height + count)) {
        terms_fail_memory(terms);
        return;
    }
    for (size_t i = 0; i < count; i++) terms->stack[terms->height++] = words[i];
}

uint32_t terms_recall_derivative(const struct terms *terms, uint32_t term, uint32_t number) {
    uint32_t page = pool_find(&terms->derivatives, (uint32_t[]){term, number / PAGE_WORDS}, 2);
    return page == POOL_NONE ? page : pool_notes(&terms->derivatives, page)[number % PAGE_WORDS] - 1;
}

void terms_remember_derivative(struct terms *terms, uint32_t term, uint32_t number, uint32_t derivative) {
    if (!terms_spend(terms, 1)) return;
    bool is_new;
    uint32_t page = pool_add(&terms->derivatives, (uint32_t[]){term, number / PAGE_WORDS}, 2, &is_new);
    if (page == POOL_NONE) {
        terms_fail_memory(terms);
        return;
    }
    uint32_t *place = pool_notes(&terms->derivatives, page) + number % PAGE_WORDS;
    if (*place) return;
    *place = derivative + 1;
    if ((terms->bytes += BYTES_PER_DERIVATIVE) > terms->limits->bytes) fail_size(terms);
}

static void note_operands(struct terms *terms, const uint32_t operands[2]) {
    terms->newest_operand = MAX(terms->newest_operand, MAX(operands[0], operands[1]));
}

uint32_t terms_recall_pair(const struct terms *terms, const uint32_t pair[3]) {
    if (MAX(pair[1], pair[2]) > terms->newest_operand) return POOL_NONE; /* spares two cache misses */
    uint32_t term = pool_find(&terms->pool, pair, 3);
    return term == POOL_NONE && pool_find(&terms->empty_pairs, pair, 3) != POOL_NONE ? TERM_NOTHING : term;
}

void terms_remember_empty_pair(struct terms *terms, const uint32_t pair[3]) {
    bool is_new;
    terms_intern(terms, &terms->empty_pairs, pair, 3, &is_new);
    note_operands(terms, pair + 1);
}

uint32_t terms_intern_bytes(struct terms *terms, const struct byte_set *set) {
    bool is_new;
    return terms_intern(terms, &terms->byte_sets, set->words, BYTE_SET_WORDS, &is_new);
}

/* Takes the rules off the stack. */
static uint32_t intern_rules(struct terms *terms, size_t height) {
    size_t count = terms->height - height;
    terms->height = height;
    if (count == 0 || !terms_spend(terms, count)) return 0;
    bool is_new;
    uint32_t *rules = terms->stack + height;
    return terms_intern(terms, &terms->rule_sets, rules, sort_records(rules, count, 1), &is_new);
}

static uint32_t child_count(uint32_t kind, size_t length) {
    if (kind == KIND_DISTINCT) return DISTINCT_CHILDREN;
    return kind > KIND_REPEAT ? (uint32_t)length - 1 : kind == KIND_REPEAT;
}

uint32_t term_child_count(const struct terms *terms, uint32_t term) {
    return child_count(term_at(terms, term)->kind, pool_length(&terms->pool, term));
}

bool term_is_counted(const struct terms *terms, uint32_t term) {
    const struct term *repeat = term_at(terms, term);
    return repeat->kind == KIND_REPEAT &&
           (repeat->arguments[1] > 1 || (repeat->arguments[2] > 1 && repeat->arguments[2] != TERM_UNBOUNDED));
}

/* ---- Facts ---- */

static void describe_front(struct terms *terms, struct term *term, uint32_t count) {
    const struct term *first = term_at(terms, term->arguments[0]);
    if (count == 1) {
        term->firsts = first->firsts, term->cuts = first->cuts, term->calls = first->calls;
        term->depth = first->depth + 1;
        return;
    }
    struct byte_set firsts = *terms_byte_set(terms, first->firsts), cuts = {0};
    size_t height = terms->height;
    for (uint32_t i = 0; i < count && terms_spend(terms, 1); i++) {
        const struct term *child = term_at(terms, term->arguments[i]);
        if (term->kind == KIND_BOTH)
            byte_set_keep(&firsts, terms_byte_set(terms, child->firsts));
        else if (term->kind != KIND_EXCEPT)
            byte_set_join(&firsts, terms_byte_set(terms, child->firsts));
        byte_set_join(&cuts, terms_byte_set(terms, child->cuts));
        uint32_t call_count = pool_length(&terms->rule_sets, child->calls);
        terms_push(terms, pool_list(&terms->rule_sets, child->calls), call_count);
        terms_spend(terms, call_count);
        bool is_tail = term->kind == KIND_SEQUENCE && i == 1; /* which a loop visits */
        term->depth = MAX(term->depth, child->depth + !is_tail);
    }
    term->firsts = terms_intern_bytes(terms, &firsts);
    term->cuts = terms_intern_bytes(terms, &cuts);
    term->calls = intern_rules(terms, height);
}

static void describe_parent(struct terms *terms, struct term *term, uint32_t count) {
    const struct term *a = term_at(terms, term->arguments[0]),
                      *b = term_at(terms, term->arguments[count - 1]);
    uint32_t all = a->flags & b->flags, any = a->flags | b->flags;
    uint64_t shortest = a->shortest;
    switch (term->kind) {
    case KIND_REPEAT:
        shortest *= term->arguments[1];
        term->flags = a->flags | (term->arguments[1] == 0 ? TERM_NULLABLE : 0) |
                      (term->arguments[2] == TERM_UNBOUNDED ? TERM_MAY_BE_INFINITE : 0);
        break;
    case KIND_SEQUENCE:
        shortest += b->shortest;
        term->flags = all | (any & ~TERM_NULLABLE);
        if (!(a->flags & TERM_NULLABLE)) count = 1;
        break;
    case KIND_BOTH:
        shortest = MAX(a->shortest, b->shortest);
        term->flags = all;
        break;
    case KIND_EXCEPT: term->flags = a->flags & ~(b->flags & TERM_NULLABLE); break;
    default:
        for (uint32_t i = 0; i < count; i++) {
            const struct term *option = term_at(terms, term->arguments[i]);
            shortest = MIN(shortest, option->shortest);
            term->flags |= option->flags;
        }
    }
    term->shortest = (uint32_t)MIN(shortest, UINT32_MAX);
    describe_front(terms, term, count);
}

/* It remembers which byte came, so no two have the same derivative. */
static void describe_distinct(struct terms *terms, struct term *term) {
    describe_front(terms, term, 1);
    struct byte_set cuts = *terms_byte_set(terms, term->cuts);
    byte_set_join(&cuts, terms_byte_set(terms, term->firsts));
    term->cuts = terms_intern_bytes(terms, &cuts);
    term->shortest = term_at(terms, term->arguments[0])->shortest;
    term->flags = TERM_MAY_BE_INFINITE;
}

/* How far short of a multiple the number is if only zeros follow, in units of its last place. */
static uint64_t shortfall(uint32_t modulus, uint64_t remainder, uint32_t places) {
    while (places--) remainder = remainder * 10 % modulus;
    return (modulus - remainder) % modulus;
}

static void describe_multiple(struct terms *terms, struct term *term) {
    struct byte_set firsts = {0};
    byte_set_add(&firsts, '0', '9');
    if (term->kind == KIND_WHOLE) byte_set_add(&firsts, '.', '.');
    struct byte_set cuts = byte_set_edges(&firsts);
    byte_set_join(&cuts, &firsts);
    term->firsts = terms_intern_bytes(terms, &firsts);
    term->cuts = terms_intern_bytes(terms, &cuts);
    term->shortest = shortfall(term->arguments[0], term->arguments[1], term->arguments[2]) != 0;
    term->flags = TERM_MAY_BE_INFINITE | (term->shortest ? 0 : TERM_NULLABLE);
}

static void describe_leaf(struct terms *terms, struct term *term) {
    if (term->kind == KIND_CONSTANT) {
        term->flags = term->arguments[0] ? TERM_NULLABLE : 0;
    } else if (term->kind == KIND_BYTES) {
        struct byte_set cuts = byte_set_edges(terms_byte_set(terms, term->arguments[0]));
        term->firsts = term->arguments[0];
        term->cuts = terms_intern_bytes(terms, &cuts);
        term->shortest = 1;
    } else if (term->kind == KIND_CALL) {
        bool is_new;
        term->calls = terms_intern(terms, &terms->rule_sets, term->arguments, 1, &is_new);
        term->flags = TERM_HAS_CALL | TERM_MAY_BE_INFINITE;
    } else {
        describe_multiple(terms, term);
    }
}

uint32_t term_make(struct terms *terms, const uint32_t *list, size_t length) {
    bool is_new;
    uint32_t id = terms_intern(terms, &terms->pool, list, length, &is_new);
    if (!is_new) return id;
    struct term *term = (struct term *)pool_notes(&terms->pool, id);
    uint32_t count = child_count(term->kind, length);
    if (term->kind == KIND_BOTH || term->kind == KIND_EXCEPT) note_operands(terms, term->arguments);
    if (term->kind == KIND_DISTINCT)
        describe_distinct(terms, term);
    else if (count > 0)
        describe_parent(terms, term, count);
    else
        describe_leaf(terms, term);
    if (term->depth > terms->limits->depth && !terms_failed(terms))
        error_set(&terms->error, UD_ERR_INVALID,
                  "the grammar is too deep: %s nests expressions more than the limit of %u deep; simplify it",
                  terms->limits->task, terms->limits->depth);
    return terms_failed(terms) ? TERM_NOTHING : id;
}

/* ---- Constructors ---- */

uint32_t term_bytes(struct terms *terms, const struct byte_set *set) {
    uint32_t list[] = {KIND_BYTES, terms_intern_bytes(terms, set)};
    return list[1] ? term_make(terms, list, COUNT_OF(list)) : TERM_NOTHING;
}

uint32_t term_call(struct terms *terms, uint32_t rule) {
    return term_make(terms, (uint32_t[]){KIND_CALL, rule}, 2);
}

uint32_t term_multiple(struct terms *terms, enum term_kind kind, uint32_t modulus, uint32_t remainder,
                       uint32_t places) {
    if (kind == KIND_FRACTION) {
        uint64_t missing = shortfall(modulus, remainder, places);
        for (uint32_t i = 0; i < places; i++) missing /= 10;
        if (missing > 0) return TERM_NOTHING;
    }
    return term_make(terms, (uint32_t[]){kind, modulus, remainder, places}, 4);
}

uint32_t term_repeat(struct terms *terms, uint32_t body, uint32_t min, uint32_t max) {
    if (min > max || terms_failed(terms)) return TERM_NOTHING;
    if (body == TERM_NOTHING) return min == 0 ? TERM_EMPTY : TERM_NOTHING;
    if (body == TERM_EMPTY || max == 0) return TERM_EMPTY;
    const struct term *inner = term_at(terms, body);
    bool is_nullable = inner->flags & TERM_NULLABLE;
    bool is_loop = inner->kind == KIND_REPEAT && is_nullable && inner->arguments[2] == TERM_UNBOUNDED;
    if (is_loop || (max == 1 && (min == 1 || is_nullable))) return body;
    return term_make(terms, (uint32_t[]){KIND_REPEAT, body, is_nullable ? 0 : min, max}, 4);
}

uint32_t term_sequence(struct terms *terms, uint32_t head, uint32_t tail) {
    if (head == TERM_NOTHING || tail == TERM_NOTHING) return TERM_NOTHING;
    if (head == TERM_EMPTY || tail == TERM_EMPTY) return head == TERM_EMPTY ? tail : head;
    return term_make(terms, (uint32_t[]){KIND_SEQUENCE, head, tail}, 3);
}

uint32_t term_join(struct terms *terms, size_t height) {
    uint32_t rest = TERM_EMPTY;
    while (terms->height > height) rest = term_sequence(terms, terms->stack[--terms->height], rest);
    return terms_failed(terms) ? TERM_NOTHING : rest;
}

uint32_t term_copy(struct terms *terms, const struct terms *from, uint32_t term, const uint32_t *copies) {
    const struct term *old = term_at(from, term);
    const uint32_t *arguments = old->arguments;
    switch (old->kind) {
    case KIND_BYTES: return term_bytes(terms, terms_byte_set(from, arguments[0]));
    case KIND_REPEAT: return term_repeat(terms, copies[arguments[0]], arguments[1], arguments[2]);
    case KIND_SEQUENCE: return term_sequence(terms, copies[arguments[0]], copies[arguments[1]]);
    case KIND_DISTINCT:
        return term_make_distinct(terms, (struct distinct){copies[arguments[0]], copies[arguments[1]],
                                                           copies[arguments[2]], copies[arguments[3]],
                                                           arguments[4], arguments[5]});
    case KIND_BOTH:
    case KIND_EXCEPT:
        return term_make(terms, (uint32_t[]){old->kind, copies[arguments[0]], copies[arguments[1]]}, 3);
    case KIND_CHOICE: {
        size_t height = terms->height;
        for (uint32_t i = 0, count = term_child_count(from, term); i < count; i++)
            terms_push(terms, &copies[arguments[i]], 1);
        return term_choice(terms, height);
    }
    default: return term_make(terms, pool_list(&from->pool, term), pool_length(&from->pool, term));
    }
}

/* ---- The store ---- */

static void add_constants(struct terms *terms) {
    bool is_new;
    struct byte_set all = {0};
    terms_intern_bytes(terms, &all);
    terms_intern(terms, &terms->rule_sets, all.words, 0, &is_new);
    term_make(terms, (uint32_t[]){KIND_CONSTANT, false}, 2);
    term_make(terms, (uint32_t[]){KIND_CONSTANT, true}, 2);
    byte_set_add(&all, 0, 255);
    term_repeat(terms, term_bytes(terms, &all), 0, TERM_UNBOUNDED);
}

void terms_init(struct terms *terms, const struct terms *base, const struct term_limits *limits) {
    *terms =
        (struct terms){.pool.note_words = FACT_WORDS, .derivatives.note_words = PAGE_WORDS, .limits = limits};
    if (!base) {
        add_constants(terms);
        return;
    }
    terms->newest_operand = base->newest_operand;
    terms->pool = pool_continue(&base->pool);
    terms->byte_sets = pool_continue(&base->byte_sets);
    terms->rule_sets = pool_continue(&base->rule_sets);
}

void terms_free(struct terms *terms) {
    pool_free(&terms->pool);
    pool_free(&terms->byte_sets);
    pool_free(&terms->rule_sets);
    pool_free(&terms->derivatives);
    pool_free(&terms->empty_pairs);
    free(terms->stack);
}
