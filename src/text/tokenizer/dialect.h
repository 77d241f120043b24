/* The patterns of a tokenizer.json are written for Oniguruma. This rewrites one for PCRE2. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

/* A NUL must follow the pattern. Syntax whose meaning might differ is refused. With `add_recent`, categories
 * also list the characters of unicode_recent, which makes matching slower. */
bool dialect_translate(ud_text pattern, bool add_recent, struct buffer *out, ud_error *error);
