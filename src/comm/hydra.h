/* MPICH's process manager, as children of this process. They are killed if the thread that started them ends.
 */
#pragma once

#include "comm/roll_call.h"
#include "settings/settings.h"

struct hydra {
    const struct settings *settings;
    char *mpiexec_path, *proxy_path;
    char **environment;
    int roll_call;                /* our end */
    int inherited[FIRST_FREE_FD]; /* by the numbers that they are to have */
    pid_t mpiexec, proxy;         /* 0: not running */
    double next_attempt;
    char complaint[256]; /* why the last attempt failed */
};

/* `programs` is MPICH's folder. Whether or not it succeeds, hydra_stop is safe afterwards. */
bool hydra_start(struct hydra *hydra, const struct settings *settings, const char *programs, ud_error *error);

/* For while the ranks have not answered. It starts a proxy again that found nobody listening yet, and fails
 * if Hydra has ended for any other reason. */
bool hydra_tend(struct hydra *hydra, ud_error *error);

/* Kills what has not ended by itself within `seconds`. */
void hydra_stop(struct hydra *hydra, double seconds);
