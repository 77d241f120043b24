/* The two ends of compiling. */
#pragma once

#include <stdatomic.h>

#include "sample/grammar/terms.h"
#include "sample/grammar/vocabulary.h"

struct grammar_builder {
    const struct grammar_vocabulary *vocabulary;
    const void *context;
    struct pool properties, property_ranges; /* Unicode's, by name, once looked up */
    struct terms terms;
    uint32_t *bodies; /* by rule */
    size_t rule_count, body_capacity;
};

/* Every term in it matches something, and a call never matches "". */
struct grammar {
    const struct grammar_vocabulary *vocabulary;
    atomic_size_t references;
    struct terms terms;
    uint32_t root, *bodies;
    size_t rule_count;
};

/* The number of a name in a pool. A failure gives 0, which is not new. */
uint32_t builder_intern_name(struct grammar_builder *builder, struct pool *pool, ud_text name, bool *is_new);

/* A byte of the set, if some token has it. */
grammar_expr builder_bytes(struct grammar_builder *builder, struct byte_set set);
