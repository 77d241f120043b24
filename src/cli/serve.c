#include "cli/command.h"
#include "server/server.h"

static bool run(const struct invocation *invocation, ud_error *error) {
    struct server *server = server_open(&invocation->settings, error);
    if (!server) return false;
    ud_engine *engine = engine_open(&invocation->settings, error);
    bool served = engine && server_run(server, engine, error);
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
