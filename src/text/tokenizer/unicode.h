/* Unicode as the `tokenizers` package sees it. Its patterns know Unicode 16 and its normal forms Unicode 9,
 * whatever the versions of PCRE2 and utf8proc here, so small tables make up the difference. */
#pragma once

#include "base/buffer.h"
#include "updraft/updraft.h"

/* Texts are valid UTF-8 throughout. */

struct unicode_range {
    int32_t first, last;
    char category[3];
};

/* The characters added in Unicode 15 and 16, in order. */
extern const struct unicode_range unicode_recent[];
extern const size_t unicode_recent_count;

bool unicode_has_recent(ud_text text);

/* The length in bytes of the white space at either end. */
size_t unicode_leading_space(ud_text text);
size_t unicode_trailing_space(ud_text text);

/* Whether the character at either end, if there is one, can be part of a word. */
bool unicode_starts_with_word(ud_text text);
bool unicode_ends_with_word(ud_text text);

void unicode_lowercase(ud_text text, struct buffer *out);

/* NFD is 0, and NFKC is both. */
enum { FORM_COMPOSED = 1, FORM_COMPATIBLE = 2 };
void unicode_normalize(ud_text text, int form, struct buffer *out);

/* For bsearch: compares an int32_t with a struct unicode_range. */
int unicode_compare_range(const void *code, const void *range);

void unicode_append(struct buffer *out, int32_t code);
