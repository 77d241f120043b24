#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/command.h"
#include "comm/comm.h"
#include "server/server.h"

enum { SECONDS_TO_STOP = 20 };

static char last_words[sizeof(ud_error) + sizeof "updraft: \n"];

static void leave_at_once(int signal_number) {
    (void)signal_number;
    const ssize_t written = write(STDERR_FILENO, last_words, strlen(last_words));
    (void)written;
    _exit(EXIT_FAILURE);
}

/* The alarm ends a process whose own rank is the one that hangs. */
static void stop_for_good(void *server, const ud_error *reason) {
    snprintf(last_words, sizeof last_words, "updraft: %s\n", reason->message);
    signal(SIGALRM, leave_at_once);
    alarm(SECONDS_TO_STOP);
    server_stop(server);
}

/* One rank that has faulted goes on saying so on /health. More are of no use without the one that is lost. */
static bool serve(struct server *server, ud_engine *engine, ud_error *error) {
    if (engine_info(engine)->ranks == 1) return server_run(server, engine, error);
    struct comm_world *world = engine_world(engine);
    struct comm_watcher watcher = {.notice = stop_for_good, .context = server};
    comm_watch(world, &watcher);
    const bool served = server_run(server, engine, error);
    comm_unwatch(world, &watcher);
    return served && comm_is_sound(world, error);
}

static bool run(const struct invocation *invocation, ud_error *error) {
    struct server *server = server_open(&invocation->settings, error);
    if (!server) return false;
    ud_engine *engine = engine_open(&invocation->settings, error);
    bool served = engine && serve(server, engine, error);
    server_close(server);
    ud_engine_close(engine);
    return served;
}

const struct command serve_command = {
    .name = "serve",
    .summary = "Serve a model over HTTP, with SGLang's API and OpenAI's.",
    .usage = "[MODEL] [FLAGS]",
    .serves = true,
    .run = run,
};
