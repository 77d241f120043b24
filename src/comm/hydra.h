/* MPICH's process manager, as children of this process. They are killed if the thread that started them ends.
 */
#pragma once

#include <limits.h>

#include "comm/roll_call.h"
#include "settings/settings.h"

struct hydra {
    const struct settings *settings;
    char *mpiexec_path, *proxy_path;
    char **environment;
    int roll_call;                /* our end */
    int inherited[FIRST_FREE_FD]; /* by the numbers that they are to have */
    pid_t mpiexec, proxy;         /* 0: not running */
    char proxy_command[PATH_MAX + 1024];
    double next_attempt;
    char complaint[256]; /* why the last attempt failed */
};

/* `programs` is MPICH's folder. Whether or not it succeeds, hydra_stop is safe afterwards. */
bool hydra_start(struct hydra *hydra, const struct settings *settings, const char *programs, ud_error *error);

/* For while the ranks have not answered. It starts again a proxy that found nobody listening yet, and an
 * mpiexec that a stray connection has ended. It fails if mpiexec has ended for any other reason. */
bool hydra_tend(struct hydra *hydra, ud_error *error);

/* mpiexec listens on every interface, and ends, with all the ranks, when anything but a proxy connects. On
 * one host the proxy can do without it between MPI's start and its end, so it is kept stopped meanwhile. */
void hydra_pause(const struct hydra *hydra, bool paused);

/* Kills what has not ended by itself within `seconds`. */
void hydra_stop(struct hydra *hydra, double seconds);
