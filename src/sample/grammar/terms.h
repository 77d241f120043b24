/* Regular expressions over bytes and calls of rules, and their derivatives. The derivative of a term by a
 * byte matches what may follow that byte, so a term is also a state of an automaton that nobody had to build.
 *
 * A term is a number, and its children have lower ones. Among terms without calls only TERM_NOTHING matches
 * nothing, and compiling makes that true of the rest. This is why masks have no dead ends.
 *
 * The first failure sticks, and from then on every function gives TERM_NOTHING. */
#pragma once

#include "base/error.h"
#include "sample/grammar/byte_set.h"
#include "sample/grammar/pool.h"

enum { TERM_NOTHING, TERM_EMPTY, TERM_ANY_BYTE, TERM_EVERYTHING };

#define TERM_UNBOUNDED UINT32_MAX

enum term_kind {                /* its arguments, the children first */
                 KIND_CONSTANT, /* whether it matches "" */
                 KIND_BYTES,    /* a set in byte_sets */
                 KIND_CALL,     /* a rule; once compiled, it stands for the rule's texts other than "" */
                 KIND_WHOLE,    /* modulus, remainder, places: a multiple of a number, before the point */
                 KIND_FRACTION, /* the same after the point, with the places that are left */
                 KIND_DISTINCT, /* struct distinct */
                 KIND_REPEAT,   /* body, min, max */
                 KIND_SEQUENCE, /* head, tail */
                 KIND_BOTH,     /* a, b */
                 KIND_EXCEPT,   /* kept, removed */
                 KIND_CHOICE,   /* two or more options, in order, none of them a choice */
};

enum term_flag { TERM_NULLABLE = 1, TERM_HAS_CALL = 2, TERM_MAY_BE_INFINITE = 4 };

/* A term's front is the part of it that can match its first symbol. */
struct term {
    uint32_t firsts;   /* in byte_sets: no other byte can come first */
    uint32_t cuts;     /* in byte_sets: the bytes from one cut up to the next have the same derivative */
    uint32_t calls;    /* in rule_sets: the rules that its front calls */
    uint32_t shortest; /* no match has fewer bytes */
    uint32_t depth;    /* of its front, which bounds all recursion */
    uint32_t flags;
    uint32_t kind;
    uint32_t arguments[];
};

struct term_limits {
    const char *task; /* for messages */
    size_t work, bytes;
    uint32_t depth;
};

struct terms {
    struct pool pool, byte_sets, rule_sets; /* number 0 is the empty set in both */
    struct pool derivatives;                /* a term and a page, with one more than each derivative */
    struct pool empty_pairs;                /* intersections and differences that match nothing */
    uint32_t newest_operand;                /* of those, and of the ones that became terms */

    uint32_t *stack; /* lists under construction */
    size_t height, stack_capacity;

    const struct term_limits *limits;
    size_t work, bytes; /* spent so far */
    ud_error error;
};

/* `base` may be NULL. Free the terms whether or not this fails. */
void terms_init(struct terms *terms, const struct terms *base, const struct term_limits *limits);
void terms_free(struct terms *terms);

static inline bool terms_failed(const struct terms *terms) {
    return terms->error.status != UD_OK;
}

/* Both return false. */
bool terms_fail_memory(struct terms *terms);
bool terms_fail_work(struct terms *terms);

static inline bool terms_spend(struct terms *terms, size_t work) {
    terms->work += work;
    return terms->work <= terms->limits->work ? !terms_failed(terms) : terms_fail_work(terms);
}

/* pool_add for any pool that counts towards the limit on size. A failure gives 0, which is not new. */
uint32_t terms_intern(struct terms *terms, struct pool *pool, const uint32_t *list, size_t length,
                      bool *is_new);

uint32_t terms_intern_bytes(struct terms *terms, const struct byte_set *set);

/* A failure pushes nothing. */
void terms_push(struct terms *terms, const uint32_t *words, size_t count);

/* ---- Reading. Making a term moves what these point to. ---- */

static inline const struct term *term_at(const struct terms *terms, uint32_t term) {
    return (const struct term *)pool_notes(&terms->pool, term);
}

static inline const struct byte_set *terms_byte_set(const struct terms *terms, uint32_t set) {
    return (const struct byte_set *)pool_list(&terms->byte_sets, set);
}

static inline bool term_is_nullable(const struct terms *terms, uint32_t term) {
    return term_at(terms, term)->flags & TERM_NULLABLE;
}

uint32_t term_child_count(const struct terms *terms, uint32_t term);

/* Whether it is a repetition whose derivatives count down. */
bool term_is_counted(const struct terms *terms, uint32_t term);

/* ---- Making ---- */

uint32_t term_bytes(struct terms *terms, const struct byte_set *set);
uint32_t term_call(struct terms *terms, uint32_t rule);
uint32_t term_multiple(struct terms *terms, enum term_kind kind, uint32_t modulus, uint32_t remainder,
                       uint32_t places);
uint32_t term_repeat(struct terms *terms, uint32_t body, uint32_t min, uint32_t max);
uint32_t term_sequence(struct terms *terms, uint32_t head, uint32_t tail);

/* A sequence and a choice of what was pushed since the stack had this height, to which it returns. */
uint32_t term_join(struct terms *terms, size_t height);
uint32_t term_choice(struct terms *terms, size_t height);

/* A choice too, in which options that start alike share their start. It costs more to make, and spares each
 * derivative a pass over a long list of words. */
uint32_t term_factored_choice(struct terms *terms, size_t height);

uint32_t term_either(struct terms *terms, uint32_t a, uint32_t b);

/* KIND_BOTH or KIND_EXCEPT, of terms without calls. It searches for a text that the result matches. */
uint32_t term_combine(struct terms *terms, enum term_kind kind, uint32_t a, uint32_t b);

/* A kind and its arguments as they stand, which must match something. */
uint32_t term_make(struct terms *terms, const uint32_t *list, size_t length);

/* Makes a term of `from` again in `terms`, with copies[child] in place of each child. */
uint32_t term_copy(struct terms *terms, const struct terms *from, uint32_t term, const uint32_t *copies);

/* ---- Lists whose items all differ ---- */

/* Such a list, from within or just before an item. The first four are terms without calls. */
struct distinct {
    uint32_t rest;   /* of this item; never "" */
    uint32_t unused; /* the items that have not come before it */
    uint32_t separator;
    uint32_t reversed_text; /* of this item so far */
    uint32_t min, max;      /* of the items after it */
};

enum { DISTINCT_CHILDREN = 4 };

/* See grammar_distinct_scalars. */
uint32_t term_distinct(struct terms *terms, uint32_t item, uint32_t separator, uint32_t min, uint32_t max);

struct distinct term_read_distinct(const struct terms *terms, uint32_t term);
uint32_t term_make_distinct(struct terms *terms, struct distinct list);
uint32_t term_derive_distinct(struct terms *terms, uint32_t term, uint32_t byte);

/* ---- Derivatives ---- */

/* A symbol is a byte, or SYMBOL_FIRST_RULE plus a rule. */
enum { SYMBOL_FIRST_RULE = 256 };

uint32_t term_derive(struct terms *terms, uint32_t term, uint32_t symbol);

/* ---- What has been worked out. Recalling gives POOL_NONE for what has not. ---- */

/* A term's derivatives are numbered without gaps, so that those that a search asks for lie together. */
uint32_t terms_recall_derivative(const struct terms *terms, uint32_t term, uint32_t number);
void terms_remember_derivative(struct terms *terms, uint32_t term, uint32_t number, uint32_t derivative);

/* A pair is the list of a KIND_BOTH or a KIND_EXCEPT. */
uint32_t terms_recall_pair(const struct terms *terms, const uint32_t pair[3]);
void terms_remember_empty_pair(struct terms *terms, const uint32_t pair[3]);
