/* Turns a finished step into outputs, and ends sequences. It runs on the engine's thread, beside the next
 * step. */
#pragma once

#include "engine/scheduler.h"

/* There is a scheduler for each attention group. */
void deliver_step(struct scheduler *schedulers, const struct step *step);

/* Ends what is left of a generation, to which the caller has a reference. */
void deliver_abort(struct scheduler *scheduler, ud_generation *generation);

/* The same with an error, for one that is waiting. */
void deliver_error(struct scheduler *scheduler, ud_generation *generation, const ud_error *error);

/* Ends every sequence with this error. */
void deliver_failure(struct scheduler *scheduler, const ud_error *error);

/* Readers see nothing of the above until this is called. It comes after the engine's load is published, so
 * whoever has had a request's last output finds the request gone. */
void deliver_to_readers(struct scheduler *scheduler);
