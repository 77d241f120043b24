/* The start of a process that Hydra has started: above all of `updraft rank`. */
#pragma once

#include "settings/settings.h"

/* Reports to the process that the user started, and takes its settings, into ones that hold the defaults. A
 * stand-in (see roll_call.h) returns only when it is needed no more, with `is_rank` false. */
bool spawned_start(struct settings *settings, bool *is_rank, ud_error *error);

/* For a rank under the user's own mpiexec, which overlooks the end of a process that has not spoken to it,
 * and would leave the others in MPI_Init for good. */
void spawned_greet_hydra(void);
