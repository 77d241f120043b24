#include "comm/mpi_start.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/module.h"
#include "base/thread.h"
#include "comm/pmi.h"

enum { MOST_CHANGES = 12 };

/* Variables that were set, and what to put back. */
struct changes {
    const char *names[MOST_CHANGES];
    char *values[MOST_CHANGES];
    int count;
    bool failed;
};

/* A NULL value unsets it. */
static void change(struct changes *changes, const char *name, const char *value) {
    const char *before = getenv(name);
    char *copy = before ? strdup(before) : NULL;
    if ((before && !copy) || (value ? setenv(name, value, true) : unsetenv(name)) != 0) {
        free(copy);
        changes->failed = true;
        return;
    }
    changes->names[changes->count] = name;
    changes->values[changes->count++] = copy;
}

static void change_to_number(struct changes *changes, const char *name, int number) {
    char text[16];
    snprintf(text, sizeof text, "%d", number);
    change(changes, name, text);
}

static void suggest(struct changes *changes, const char *name, const char *value) {
    if (!getenv(name)) change(changes, name, value);
}

static void undo(struct changes *changes) {
    for (int i = 0; i < changes->count; i++) {
        if (changes->values[i])
            setenv(changes->names[i], changes->values[i], true);
        else
            unsetenv(changes->names[i]);
        free(changes->values[i]);
    }
}

/* UCX, which MPICH may be built on, would take over SIGHUP and the signals of a crash, and print to stdout.
 */
static const struct mpi_module *load(ud_error *error) {
    struct changes changes = {0};
    suggest(&changes, "UCX_ERROR_SIGNALS", "");
    suggest(&changes, "UCX_DEBUG_SIGNO", "0");
    suggest(&changes, "UCX_LOG_FILE", "stderr");
    const struct mpi_module *module = NULL;
    if (changes.failed)
        error_set_memory(error, "the environment");
    else
        module = module_load(MPI_MODULE_FILE, MPI_MODULE_SYMBOL, error);
    undo(&changes);
    return module;
}

const struct mpi_module *mpi_load(const struct settings *settings, ud_error *error) {
    ud_error problem;
    const struct mpi_module *module = load(&problem);
    if (!module)
        error_set(error, problem.status, "%d ranks need MPI, but %s; " MPICH_REMEDY "%s",
                  parallel_world_size(settings), problem.message,
                  problem.status == UD_ERR_NOT_FOUND ? ", and build again (or install the updraft-mpi .deb)"
                                                     : "");
    else if (strcmp(module->version, UPDRAFT_VERSION) != 0)
        error_set(error, UD_ERR_UNSUPPORTED,
                  MPI_MODULE_FILE " is from Updraft %s, but this is " UPDRAFT_VERSION "; build again",
                  module->version);
    else if (module->has_started())
        error_set(
            error, UD_ERR_UNSUPPORTED,
            "MPI starts only once in a process, so only one engine can have more than one rank; open the "
            "next in a new process");
    else
        return module;
    return NULL;
}

struct opening {
    const struct mpi_module *module;
    struct transport *transport;
    ud_error error;
};

static void *opening_main(void *argument) {
    struct opening *opening = argument;
    opening->transport = opening->module->open(&opening->error);
    return NULL;
}

/* MPI_Init may spin for good on a rank that has died, so it runs on a thread that can be left behind. */
static struct transport *open_unless_lost(const struct mpi_module *module, struct launcher *launcher,
                                          ud_error *error) {
    struct opening *opening = allocate_zeroed(1, sizeof *opening, "MPI", error);
    if (!opening) return NULL;
    opening->module = module;
    pthread_t thread;
    if (thread_start(&thread, "mpi", opening_main, opening, &opening->error))
        for (; pthread_tryjoin_np(thread, NULL) != 0; usleep(2000))
            if (!launcher_has_all(launcher, error)) {
                pthread_detach(thread);
                return NULL;
            }
    struct transport *transport = opening->transport;
    if (!transport) *error = opening->error;
    free(opening);
    return transport;
}

struct transport *mpi_start(const struct mpi_module *module, const struct settings *settings,
                            struct launcher *launcher, ud_error *error) {
    struct changes changes = {0};
    if (launcher) {
        const struct roll_call_answer *stand_in = launcher_stand_in(launcher);
        change(&changes, "PMI_PORT", NULL);
        change_to_number(&changes, "PMI_FD", stand_in->hydra);
        change_to_number(&changes, "PMI_RANK", stand_in->rank);
        change_to_number(&changes, "PMI_SIZE", stand_in->world_size);
        change_to_number(&changes, "MPI_LOCALNRANKS", stand_in->host_ranks);
        change_to_number(&changes, "MPI_LOCALRANKID", 0);
    }

    /* With cma, UCX aborts a rank whose peer has died. On one host, a network would only slow each poll, and
     * /dev/shm is small in a container. */
    const bool one_host = pmi_variable("MPI_LOCALNRANKS") == parallel_world_size(settings);
    suggest(&changes, "UCX_TLS", one_host ? "self,sysv" : "^cma");

    struct transport *transport = NULL;
    if (changes.failed)
        error_set_memory(error, "the environment");
    else
        transport = launcher ? open_unless_lost(module, launcher, error) : module->open(error);
    undo(&changes);
    return transport;
}

/* Over TCP, MPICH 4.0's MPI_Finalize often hangs: one rank flushes to another, which has stopped polling. So
 * Hydra is told without it, and the connections last until the process ends. */
void mpi_finish(const struct mpi_module *module, struct transport *transport,
                const struct launcher *launcher) {
    const int line = launcher ? launcher_stand_in(launcher)->hydra : pmi_line();
    if (line >= 0)
        pmi_take_leave(line);
    else
        module->close(transport);
}
