#include "cli/ocr/child.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/utf8.h"

enum { OUT, ERR, STREAMS };

static const rlim_t MAX_MEMORY = (rlim_t)4 << 30;

/* Returns an errno value. */
static int start(const struct child *child, struct pollfd streams[STREAMS], pid_t *pid) {
    posix_spawn_file_actions_t actions;
    int code = posix_spawn_file_actions_init(&actions), ends[STREAMS][2] = {{-1, -1}, {-1, -1}};
    if (code) return code;
    code = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    for (int i = 0; !code && i < STREAMS; i++)
        code = pipe2(ends[i], O_CLOEXEC)
                   ? errno
                   : posix_spawn_file_actions_adddup2(&actions, ends[i][1], STDOUT_FILENO + i);
    if (!code)
        code = posix_spawnp(pid, *child->arguments, &actions, NULL, (char **)child->arguments, environ);
    if (!code) prlimit(*pid, RLIMIT_AS, &(struct rlimit){MAX_MEMORY, MAX_MEMORY}, NULL);
    posix_spawn_file_actions_destroy(&actions);
    for (int i = 0; i < STREAMS; i++) {
        if (ends[i][1] >= 0) close(ends[i][1]);
        streams[i] = (struct pollfd){.fd = ends[i][0], .events = POLLIN};
    }
    return code;
}

static void close_stream(struct pollfd *stream) {
    if (stream->fd >= 0) close(stream->fd);
    stream->fd = -1;
}

static void take(struct child *child, struct pollfd streams[STREAMS], int which) {
    char chunk[1 << 16];
    const ssize_t count = read(streams[which].fd, chunk, sizeof chunk);
    const size_t said = strlen(child->complaint);
    if (count == 0 || (count < 0 && errno != EINTR))
        close_stream(&streams[which]);
    else if (count > 0 && which == OUT)
        buffer_append(&child->output, chunk, count);
    else if (count > 0)
        strncat(child->complaint, chunk, MIN((size_t)count, sizeof child->complaint - 1 - said));
}

/* Whether both streams came to their end. */
static bool listen_to(struct child *child, struct pollfd streams[STREAMS]) {
    const double deadline = clock_seconds() + child->seconds;
    while (streams[OUT].fd >= 0 || streams[ERR].fd >= 0) {
        const double left = deadline - clock_seconds();
        if (left <= 0 || child->output.failed || child->output.length > child->max_output) return false;
        if (poll(streams, STREAMS, (int)(1000 * left) + 1) <= 0) continue;
        for (int i = 0; i < STREAMS; i++)
            if (streams[i].revents) take(child, streams, i);
    }
    return true;
}

bool child_run(struct child *child, ud_error *error) {
    const char *name = *child->arguments;
    struct pollfd streams[STREAMS] = {{.fd = -1}, {.fd = -1}};
    pid_t pid = 0;
    const int code = start(child, streams, &pid);
    const bool ended = !code && listen_to(child, streams);
    for (int i = 0; i < STREAMS; i++) close_stream(&streams[i]);
    if (code) return FAIL_ERRNO(error, code, "cannot run %s", name);

    int status = 0;
    if (!ended) kill(pid, SIGKILL);
    while (waitpid(pid, &status, 0) < 0 && errno == EINTR) continue;
    child->complaint[strcspn(child->complaint, "\n")] = '\0';
    utf8_make_printable(child->complaint);
    if (child->output.failed) return FAIL_MEMORY(error, name);
    if (child->output.length > child->max_output) return true;
    if (!ended)
        return FAIL(error, UD_ERR_IO, "%s took more than %g s (--render-timeout)", name, child->seconds);
    return status == 0 ||
           FAIL(error, UD_ERR_CORRUPT, "%s %s%s%s", name, WIFSIGNALED(status) ? "crashed" : "failed",
                *child->complaint ? ": " : "", child->complaint);
}
