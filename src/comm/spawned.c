#include "comm/spawned.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "comm/pmi.h"
#include "comm/roll_call.h"
#include "settings/packing.h"

/* The file's offset is shared with the other ranks. */
static bool read_settings(struct settings *settings, ud_error *error) {
    struct buffer bytes = {0};
    char chunk[4096];
    ssize_t length;
    while ((length = pread(SETTINGS_FD, chunk, sizeof chunk, (off_t)bytes.length)) > 0 && !bytes.failed)
        buffer_append(&bytes, chunk, (size_t)length);
    const bool read = length < 0     ? FAIL_ERRNO(error, errno, "cannot read the settings")
                      : bytes.failed ? FAIL_MEMORY(error, "the settings")
                                     : settings_unpack(settings, &bytes, error);
    buffer_free(&bytes);
    close(SETTINGS_FD);
    return read;
}

/* Our end of the lifeline stays open for as long as the process lives. */
static bool answer_roll_call(struct roll_call_answer answer, int *lifeline, ud_error *error) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return FAIL_ERRNO(error, errno, "cannot make a socket");

    /* Linux lets go of a dying process's highest descriptor first. So this is seen before Hydra, which then
     * kills the other ranks, sees its own line end. */
    *lifeline = fcntl(ends[0], F_DUPFD_CLOEXEC, pmi_line() + 1);
    close(ends[0]);
    answer.lifeline = ends[1];
    const bool sent = *lifeline >= 0 ? roll_call_send(ROLL_CALL_FD, &answer, error)
                                     : FAIL(error, UD_ERR_IO, "too many files are open");
    close(ends[1]);
    close(ROLL_CALL_FD);
    return sent;
}

/* A byte says that the end is orderly. Any other must reach every host, and only a death by a signal is sure
 * to make Hydra kill the rest. */
static void await_release(int lifeline) {
    char byte;
    ssize_t length;
    while ((length = read(lifeline, &byte, 1)) < 0 && errno == EINTR) continue;
    if (length != 1) raise(SIGKILL);
}

bool spawned_start(struct settings *settings, bool *is_rank, ud_error *error) {
    const int hydra = pmi_line();
    if (hydra < 0 || !getenv(RANK_PROGRAM_VARIABLE))
        return FAIL(error, UD_ERR_INVALID,
                    "'rank' is for Updraft's own use; give --tp-size to another command");
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    *is_rank = pmi_variable("MPI_LOCALRANKID") > 0;
    const struct roll_call_answer answer = {.rank = pmi_variable("PMI_RANK"),
                                            .world_size = pmi_variable("PMI_SIZE"),
                                            .host_ranks = pmi_variable("MPI_LOCALNRANKS"),
                                            .process = getpid(),
                                            .hydra = *is_rank ? -1 : hydra};

    /* MPI_Init would wait for the other hosts too, but there --dist-timeout could not end the wait. */
    int lifeline;
    if (!read_settings(settings, error) || !pmi_greet(hydra, error) || !pmi_barrier(hydra, error) ||
        !answer_roll_call(answer, &lifeline, error))
        return false;
    dup2(LOG_FD, STDERR_FILENO);
    close(LOG_FD);
    settings->parallel.spawned = true;
    if (*is_rank) return true;

    close(hydra);
    await_release(lifeline);
    return true;
}
