/* How the ranks that Hydra starts on a host report to the process that the user started there.
 *
 * That process is to be the host's first rank itself, with its terminal, its signals and, for the library,
 * its caller. Hydra can only start ranks, so the first one that it starts is a stand-in, which hands over its
 * line to Hydra and then just waits:
 *
 *     updraft serve ── mpiexec ── proxy ─┬─ updraft rank     the stand-in
 *     (rank 0)                           ├─ updraft rank     rank 1
 *                                        └─ updraft rank     rank 2
 *
 * When any rank ends, Hydra kills all that it has started, on every host. The user's processes are spared,
 * see their stand-ins go, and can still say what happened. */
#pragma once

#include <sys/types.h>

#include "base/error.h"

#define MPICH_REMEDY "install MPICH with 'apt-get install mpich libmpich-dev' or 'dnf install mpich-devel'"

/* What `updraft rank` inherits. */
#define RANK_PROGRAM_VARIABLE "UPDRAFT_RANK_PROGRAM"
enum { ROLL_CALL_FD = 3, SETTINGS_FD, LOG_FD, FIRST_FREE_FD };

struct roll_call_answer {
    int rank, world_size, host_ranks;
    pid_t process;
    int lifeline; /* a socket that reads as ended once the process at its other end has */
    int hydra;    /* the stand-in's line to Hydra; -1 from the others */
};

bool roll_call_send(int socket, const struct roll_call_answer *answer, ud_error *error);
bool roll_call_receive(int socket, struct roll_call_answer *answer, ud_error *error);
