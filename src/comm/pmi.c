#include "comm/pmi.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

int pmi_variable(const char *name) {
    const char *value = getenv(name);
    return value ? (int)strtol(value, NULL, 10) : -1;
}

/* Slurm sets the second too, but may speak another version on it. */
int pmi_line(void) {
    return pmi_variable("MPI_LOCALRANKID") >= 0 ? pmi_variable("PMI_FD") : -1;
}

/* The answers say nothing that we need. */
static bool ask(int line, const char *question, ud_error *error) {
    bool open = send(line, question, strlen(question), MSG_NOSIGNAL) == (ssize_t)strlen(question);
    for (char byte = 0; open && byte != '\n';) {
        const ssize_t length = read(line, &byte, 1);
        open = length == 1 || (length < 0 && errno == EINTR);
    }
    return open || FAIL(error, UD_ERR_IO, "mpiexec has gone");
}

bool pmi_greet(int line, ud_error *error) {
    return ask(line, "cmd=init pmi_version=1 pmi_subversion=1\n", error);
}

bool pmi_barrier(int line, ud_error *error) {
    return ask(line, "cmd=barrier_in\n", error);
}

void pmi_take_leave(int line) {
    ask(line, "cmd=finalize\n", &(ud_error){0});
    close(line);
}
