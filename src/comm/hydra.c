/* On one host mpiexec starts its own proxy. With --nnodes it only listens, at --dist-init-addr, and each host
 * starts the proxy that it would have started through ssh. */
#include "comm/hydra.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/module.h"
#include "settings/packing.h"
#include "settings/parallel.h"

enum { OWN_VARIABLES = 2 }; /* at the start of the environment, and owned */
enum { MOST_PROXY_ARGUMENTS = 64 };
static const char control_flag[] = "--control-port";
static const double SECONDS_BETWEEN_ATTEMPTS = 0.25;

/* Debian may have given the plain name to Open MPI. */
static bool find_programs(struct hydra *hydra, const char *programs, ud_error *error) {
    hydra->mpiexec_path = path_join(programs, "mpiexec.hydra");
    hydra->proxy_path = path_join(programs, "hydra_pmi_proxy");
    if (!hydra->mpiexec_path || !hydra->proxy_path) return FAIL_MEMORY(error, "a path");
    return (file_exists(hydra->mpiexec_path) && file_exists(hydra->proxy_path)) ||
           FAIL(error, UD_ERR_NOT_FOUND,
                "more than one rank needs MPICH's mpiexec, but there is no %s; " MPICH_REMEDY,
                hydra->mpiexec_path);
}

/* A launcher above this process must not be taken for ours, nor a user's choices for another mpiexec. */
static bool is_passed_on(const char *variable) {
    static const char *const prefixes[] = {"PMI_", "PMIX_", "HYDRA_", "HYDI_", "MPIEXEC_", "MPI_LOCAL"};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (strncmp(variable, prefixes[i], strlen(prefixes[i])) == 0) return false;
    return true;
}

/* Each host has the program in a place of its own, so mpiexec is told only the name of a variable. */
static char *program_variable(ud_error *error) {
    char *path = module_path("updraft", error), *variable = NULL;
    if (path && !file_exists(path))
        error_set(error, UD_ERR_NOT_FOUND, "the other ranks run the program updraft, but there is no %s",
                  path);
    else if (path && !(variable = string_printf(RANK_PROGRAM_VARIABLE "=%s", path)))
        error_set_memory(error, "a path");
    free(path);
    return variable;
}

static bool make_environment(struct hydra *hydra, ud_error *error) {
    const struct parallel_settings *given = &hydra->settings->parallel;
    const char *port = given->nodes > 1 && given->node_rank == 0 ? strchr(given->address, ':') + 1 : "0";
    size_t count = 0;
    while (environ && environ[count]) count++;
    char **list = hydra->environment =
        allocate_zeroed(OWN_VARIABLES + count + 1, sizeof *list, "the environment", error);
    if (!list || !(list[0] = program_variable(error))) return false;
    list[1] = string_printf("MPIR_CVAR_CH3_PORT_RANGE=%s:%s", port, port);
    for (size_t i = 0, kept = OWN_VARIABLES; i < count; i++)
        if (is_passed_on(environ[i])) list[kept++] = environ[i];
    return list[1] || FAIL_MEMORY(error, "the environment");
}

/* Moves a new descriptor to where placing the others cannot overwrite it. */
static bool bequeath(struct hydra *hydra, int number, int descriptor, ud_error *error) {
    if (descriptor >= 0) hydra->inherited[number] = fcntl(descriptor, F_DUPFD_CLOEXEC, FIRST_FREE_FD);
    const bool made = hydra->inherited[number] >= 0 || FAIL_ERRNO(error, errno, "cannot prepare for mpiexec");
    if (descriptor >= 0) close(descriptor);
    return made;
}

static bool write_settings(struct hydra *hydra, ud_error *error) {
    struct buffer bytes = {0};
    const bool written =
        settings_pack(hydra->settings, true, &bytes, error) &&
        (write(hydra->inherited[SETTINGS_FD], bytes.data, bytes.length) == (ssize_t)bytes.length ||
         FAIL_ERRNO(error, errno, "cannot pass the settings to the other ranks"));
    buffer_free(&bytes);
    return written;
}

/* What Hydra prints is kept from the user unless the start fails. */
static bool make_descriptors(struct hydra *hydra, ud_error *error) {
    int ends[2];
    if (!bequeath(hydra, LOG_FD, fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0), error) &&
        !bequeath(hydra, LOG_FD, open("/dev/null", O_WRONLY | O_CLOEXEC), error))
        return false;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return FAIL_ERRNO(error, errno, "cannot prepare for mpiexec");
    hydra->roll_call = ends[0];
    return bequeath(hydra, ROLL_CALL_FD, ends[1], error) &&
           bequeath(hydra, STDIN_FILENO, open("/dev/null", O_RDONLY | O_CLOEXEC), error) &&
           bequeath(hydra, STDOUT_FILENO, memfd_create("mpiexec", MFD_CLOEXEC), error) &&
           bequeath(hydra, STDERR_FILENO, memfd_create("mpiexec", MFD_CLOEXEC), error) &&
           bequeath(hydra, SETTINGS_FD, memfd_create("settings", MFD_CLOEXEC), error) &&
           write_settings(hydra, error);
}

/* In a session of its own, Ctrl-C does not reach it. */
static _Noreturn void become(const struct hydra *hydra, pid_t parent, const char *const *arguments) {
    sigset_t none;
    sigemptyset(&none);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    bool ready = getppid() == parent && setsid() > 0;
    for (int i = 0; i < FIRST_FREE_FD; i++) ready = ready && dup2(hydra->inherited[i], i) == i;
#ifdef SYS_close_range
    syscall(SYS_close_range, FIRST_FREE_FD, ~0U, 0);
#endif
    if (ready && sigprocmask(SIG_SETMASK, &none, NULL) == 0)
        execve(arguments[0], (char *const *)arguments, hydra->environment);
    _exit(EXIT_FAILURE);
}

static bool run(const struct hydra *hydra, pid_t *child, const char *const *arguments, ud_error *error) {
    const pid_t parent = getpid(), forked = fork();
    if (forked == 0) become(hydra, parent, arguments);
    *child = MAX(forked, 0);
    return forked > 0 || FAIL_ERRNO(error, errno, "cannot start %s", arguments[0]);
}

static bool start_mpiexec(struct hydra *hydra, ud_error *error) {
    const struct settings *settings = hydra->settings;
    const int nodes = (int)settings->parallel.nodes;
    struct buffer hosts = {0};

    /* Nothing connects to these. They are labels that Hydra need not look up. */
    for (int node = 0; node < nodes; node++)
        buffer_printf(&hosts, "%s127.0.%d.%d:%d", node ? "," : "", node / 128, 1 + node % 128,
                      parallel_first_rank(settings, node + 1) - parallel_first_rank(settings, node));
    static const char script[] = "exec \"$" RANK_PROGRAM_VARIABLE "\" rank";
    char count[16];
    snprintf(count, sizeof count, "%d", parallel_world_size(settings));

    /* clang-format off */
    const char *const arguments[] = {
        hydra->mpiexec_path, "-launcher", nodes > 1 ? "manual" : "fork", "-rmk", "user",
        "-localhost", "127.0.0.1", "-hosts", hosts.data, "-genvnone", "-wdir", ".",
        "-n", count, "/bin/sh", "-c", script, NULL};
    /* clang-format on */
    const bool started =
        hosts.failed ? FAIL_MEMORY(error, "the hosts") : run(hydra, &hydra->mpiexec, arguments, error);
    buffer_free(&hosts);
    return started;
}

static bool is_running(pid_t *child) {
    if (*child && waitpid(*child, NULL, WNOHANG) != 0) *child = 0;
    return *child;
}

static void end_child(pid_t *child, double deadline) {
    while (is_running(child) && clock_seconds() < deadline) usleep(2000);
    if (!*child) return;
    kill(*child, SIGKILL);
    waitpid(*child, NULL, 0);
    *child = 0;
}

/* The first line of what was printed since the last call. */
static void take_complaint(struct hydra *hydra) {
    char *line = hydra->complaint;
    const int file = hydra->inherited[STDERR_FILENO];
    const ssize_t length = pread(file, line, sizeof hydra->complaint - 1, 0);
    line[MAX(length, 0)] = '\0';
    line[strcspn(line, "\n")] = '\0';
    if (ftruncate(file, 0) == 0) lseek(file, 0, SEEK_SET);
}

static bool report_end(const struct hydra *hydra, ud_error *error) {
    const struct parallel_settings *given = &hydra->settings->parallel;
    return FAIL(error, UD_ERR_IO, "mpiexec ended before the ranks had %s%s%s%s",
                given->nodes > 1 ? "met at " : "started", given->nodes > 1 ? given->address : "",
                *hydra->complaint ? ": " : "", hydra->complaint);
}

/* A proxy's arguments differ between versions of MPICH, so they are taken from those that mpiexec prints for
 * a user to type. Beyond host 0 it is run for that alone. */
static bool learn_proxy_command(struct hydra *hydra, ud_error *error) {
    const double deadline = clock_seconds() + hydra->settings->parallel.join_timeout;
    char *text = hydra->proxy_command;
    for (bool running = true; !strchr(text, '\n') && running && clock_seconds() < deadline; usleep(2000)) {
        running = is_running(&hydra->mpiexec);
        text[MAX(pread(hydra->inherited[STDOUT_FILENO], text, sizeof hydra->proxy_command - 1, 0), 0)] = '\0';
    }
    if (hydra->settings->parallel.node_rank > 0) end_child(&hydra->mpiexec, 0);
    text[strcspn(text, "\n")] = '\0';
    if (strstr(text, control_flag)) return true;
    take_complaint(hydra);
    return report_end(hydra, error);
}

static bool start_proxy(struct hydra *hydra, ud_error *error) {
    const struct parallel_settings *given = &hydra->settings->parallel;
    char node[16], own_address[32], words[sizeof hydra->proxy_command];
    snprintf(node, sizeof node, "%d", (int)given->node_rank);
    snprintf(own_address, sizeof own_address, "127.0.0.1%s", strchr(given->address, ':'));
    snprintf(words, sizeof words, "%s", strstr(hydra->proxy_command, control_flag));
    const char *const ours[][2] = {{control_flag, given->node_rank ? given->address : own_address},
                                   {"--retries", "0"},
                                   {"--proxy-id", node}};

    const char *arguments[MOST_PROXY_ARGUMENTS + 1] = {hydra->proxy_path};
    char *rest = NULL;
    for (int count = 1;
         count < MOST_PROXY_ARGUMENTS && (arguments[count] = strtok_r(count == 1 ? words : NULL, " ", &rest));
         count++)
        for (size_t i = 0; i < COUNT_OF(ours); i++)
            if (strcmp(arguments[count - 1], ours[i][0]) == 0) arguments[count] = ours[i][1];
    return run(hydra, &hydra->proxy, arguments, error);
}

bool hydra_start(struct hydra *hydra, const struct settings *settings, const char *programs,
                 ud_error *error) {
    *hydra = (struct hydra){.settings = settings, .roll_call = -1};
    for (int i = 0; i < FIRST_FREE_FD; i++) hydra->inherited[i] = -1;
    return find_programs(hydra, programs, error) && make_environment(hydra, error) &&
           make_descriptors(hydra, error) && start_mpiexec(hydra, error) &&
           (settings->parallel.nodes == 1 || learn_proxy_command(hydra, error));
}

/* A script that waits for the port to open would otherwise end what it waits for. */
static bool revive_mpiexec(struct hydra *hydra, ud_error *error) {
    take_complaint(hydra);
    if (hydra->settings->parallel.nodes == 1 || !strstr(hydra->complaint, "proxy_init_cb"))
        return report_end(hydra, error);
    return start_mpiexec(hydra, error);
}

bool hydra_tend(struct hydra *hydra, ud_error *error) {
    const struct parallel_settings *given = &hydra->settings->parallel;
    if (given->node_rank == 0 && !is_running(&hydra->mpiexec)) return revive_mpiexec(hydra, error);
    if (given->nodes == 1 || is_running(&hydra->proxy) || clock_seconds() < hydra->next_attempt) return true;
    if (given->node_rank > 0) take_complaint(hydra);
    hydra->next_attempt = clock_seconds() + SECONDS_BETWEEN_ATTEMPTS;
    return start_proxy(hydra, error);
}

void hydra_pause(const struct hydra *hydra, bool paused) {
    if (hydra->mpiexec && hydra->settings->parallel.nodes == 1)
        kill(hydra->mpiexec, paused ? SIGSTOP : SIGCONT);
}

void hydra_stop(struct hydra *hydra, double seconds) {
    const double deadline = clock_seconds() + seconds;
    end_child(&hydra->proxy, deadline);
    end_child(&hydra->mpiexec, deadline);
    if (hydra->roll_call >= 0) close(hydra->roll_call);
    for (int i = 0; i < FIRST_FREE_FD; i++)
        if (hydra->inherited[i] >= 0) close(hydra->inherited[i]);
    for (int i = 0; hydra->environment && i < OWN_VARIABLES; i++) free(hydra->environment[i]);
    free(hydra->environment);
    free(hydra->mpiexec_path);
    free(hydra->proxy_path);
}
