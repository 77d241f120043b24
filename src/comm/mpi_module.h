/* What libupdraft_mpi.so exports. Only that module links to MPI. */
#pragma once

#include "comm/transport.h"

#define MPI_MODULE_FILE "libupdraft_mpi.so"
#define MPI_MODULE_SYMBOL "updraft_mpi_module"

struct mpi_module {
    const char *version;  /* Updraft's */
    const char *programs; /* the folder with the mpiexec of the MPICH that it was built on */

    /* MPI can start only once in a process. */
    bool (*has_started)(void);

    /* Starts MPI, which finds its launcher in the environment. */
    struct transport *(*open)(ud_error *error);

    /* A collective. After a failure the transport is left as it is. */
    void (*close)(struct transport *transport);
};

extern const struct mpi_module updraft_mpi_module;
