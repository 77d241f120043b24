/* How another thread ends a download or a load. */
#pragma once

#include <time.h>

#include "base/error.h"

/* `flag` may be NULL. */
static inline bool is_cancelled(const _Atomic bool *flag) {
    return flag && *flag;
}

static inline bool check_not_cancelled(const _Atomic bool *flag, ud_error *error) {
    return !is_cancelled(flag) || FAIL(error, UD_ERR_BUSY, "loading was cancelled");
}

/* For a wait that has to notice the flag. */
static inline void nap_before_next_check(void) {
    nanosleep(&(struct timespec){.tv_nsec = 25000000}, NULL);
}
