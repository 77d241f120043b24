/* Starts this host's other ranks, and watches them from a thread. roll_call.h has the picture. */
#pragma once

#include "comm/comm.h"
#include "comm/roll_call.h"

struct launcher;

/* Returns once the ranks of every host have started. `programs` is MPICH's folder. */
struct launcher *launcher_start(const struct settings *settings, const char *programs, ud_error *error);

/* The place that this process takes over. */
const struct roll_call_answer *launcher_stand_in(const struct launcher *launcher);

/* False, with the reason, once a rank has ended. */
bool launcher_has_all(struct launcher *launcher, ud_error *error);

/* From now on the end of any rank fails the world, until this is called with NULL. */
void launcher_guard(struct launcher *launcher, struct comm_world *world);

/* Leaves no process. Unless the end is `orderly`, the ranks are killed. NULL is allowed. */
void launcher_stop(struct launcher *launcher, bool orderly);
