/* Loading and starting MPI, which takes its instructions from the environment alone. This is the one place
 * where the library changes it, and only for as long as MPI takes to start. */
#pragma once

#include "comm/mpi_module.h"
#include "comm/roll_call.h"

const struct mpi_module *mpi_load(const struct settings *settings, ud_error *error);

/* In the place of the stand-in, unless that is NULL: a launcher has then started this process. */
struct transport *mpi_start(const struct mpi_module *module, const struct settings *settings,
                            const struct roll_call_answer *stand_in, ud_error *error);
