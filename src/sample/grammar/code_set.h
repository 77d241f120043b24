/* Sets of characters, as front ends gather them. Failures go to the builder. */
#pragma once

#include "sample/grammar/builder.h"

enum { LAST_CODE = 0x10FFFF, FIRST_SURROGATE = 0xD800, LAST_SURROGATE = 0xDFFF };

/* {0} is an empty one. Free `ranges`. */
struct code_set {
    struct code_range *ranges;
    size_t count, capacity;
};

void code_set_add(struct grammar_builder *builder, struct code_set *set, int32_t first, int32_t last);

/* Adds the characters of these ranges, or all the others. */
void code_set_join(struct grammar_builder *builder, struct code_set *set, const struct code_range *ranges,
                   size_t count, bool negated);

/* Leaves the ranges sorted, apart and free of surrogates, and with `negated` turns them into the others. */
void code_set_settle(struct grammar_builder *builder, struct code_set *set, bool negated);

/* Adds the upper and lower case of each member. */
void code_set_add_cases(struct grammar_builder *builder, struct code_set *set);

/* Adds what \p{name} matches, such as L or Greek. False if there is no such property. */
bool code_set_add_property(struct grammar_builder *builder, struct code_set *set, ud_text name, bool negated);

/* What \w matches, or \W. */
void code_set_add_word_characters(struct grammar_builder *builder, struct code_set *set, bool negated);
