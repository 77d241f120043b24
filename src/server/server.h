/* The HTTP server: SGLang's routes and OpenAI's, over one engine. */
#pragma once

#include "engine/engine.h"

struct server;

/* Takes the port. Call it before loading the model, so that a taken port is reported at once. The settings
 * must outlive the server. */
struct server *server_open(const struct settings *settings, ud_error *error);

/* Serves on the calling thread until SIGINT or SIGTERM. */
bool server_run(struct server *server, ud_engine *engine, ud_error *error);

/* From any thread: server_run returns once the open requests have ended, or after a few seconds. */
void server_stop(struct server *server);

/* Call it before closing the engine. */
void server_close(struct server *server);
