/* Which waiting sequence runs next, if any. */
#pragma once

#include "engine/scheduler.h"

/* Once the oldest waiting sequence has been overtaken this often, it goes next whatever the policy. Only the
 * oldest counts, or a long backlog would come due all at once and put the policy out of action. */
enum { MAX_OVERTAKES = 32 };

/* The policy's choice, or NULL if that one does not fit yet: nothing smaller slips past it. */
struct sequence *admission_next(struct scheduler *scheduler);

/* What the cache may supply. It stops before the first row whose logits are wanted. */
static inline struct prefix reusable_prefix(const struct sequence *sequence) {
    return sequence_prefix(sequence, sequence->next_output);
}
