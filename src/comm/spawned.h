/* The start of `updraft rank`, the process that is started for each of a host's ranks. */
#pragma once

#include "settings/settings.h"

/* Reports to the process that the user started, and takes its settings, into ones that hold the defaults. A
 * stand-in (see roll_call.h) returns only when it is needed no more, with `is_rank` false. */
bool spawned_start(struct settings *settings, bool *is_rank, ud_error *error);
