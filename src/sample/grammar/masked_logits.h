/* A grammar's mask, applied to a row of `size` logits. */
#pragma once

#include <stdint.h>

/* Gives -infinity to the tokens that are not allowed. */
void logits_mask(const uint32_t *mask, float *logits, int size);

/* The same, but blocks in which nothing is allowed are dropped, and the others move up. Returns how many
 * logits are left. */
int logits_mask_and_pack(const uint32_t *mask, float *logits, int size);

/* The token whose logit was moved to this index. */
int32_t token_of_packed(const uint32_t *mask, int size, int index);
