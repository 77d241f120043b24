/* Loading and starting MPI, which takes its instructions from the environment alone. This is the one place
 * where the library changes it, and only for as long as MPI takes to start. */
#pragma once

#include "comm/launcher.h"
#include "comm/mpi_module.h"

const struct mpi_module *mpi_load(const struct settings *settings, ud_error *error);

/* With a launcher, in the place of its stand-in. Without, this process was started as a rank. */
struct transport *mpi_start(const struct mpi_module *module, const struct settings *settings,
                            struct launcher *launcher, ud_error *error);

/* For after the ranks have taken leave of one another. */
void mpi_finish(const struct mpi_module *module, struct transport *transport,
                const struct launcher *launcher);
