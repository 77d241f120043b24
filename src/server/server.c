/* Start-up and shutdown. A request passes through the other files in this order:
 *
 *     loop     http.c       reads it, and notices if the client leaves
 *     loop     routes.c     finds its route and checks its key
 *     worker   route_*.c    reads its fields and images, tokenizes, and submits a job (job.c) to the engine
 *     loop     relay.c      turns the engine's outputs into the reply, in the route's format
 */
#include "server/server.h"

#include <errno.h>
#include <event2/thread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/utf8.h"
#include "server/image_queue.h"
#include "server/listener.h"
#include "server/relay.h"
#include "server/routes.h"
#include "server/source.h"
#include "server/spare.h"
#include "server/workers.h"

static const int stop_signals[] = {SIGINT, SIGTERM};

/* Clients that read get their last event; those that do not cannot keep the server up. */
static const struct timeval last_call = {.tv_sec = 3};

struct server {
    struct service service;
    struct evconnlistener *listener; /* owned by `http` */
    struct http *http;
    bool can_download;
    struct event *signal_events[COUNT_OF(stop_signals)];
    struct event *stop_event;
};

static char *printable_copy(const char *text) {
    char *copy = strdup(text);
    if (copy) utf8_make_printable(copy);
    return copy;
}

/* libevent would count a timeout from the start of the loop's turn, and so charge a client for the time that
 * its reply took to render. */
static struct event_base *new_event_base(void) {
    struct event_config *config = event_config_new();
    if (!config) return NULL;
    event_config_set_flag(config, EVENT_BASE_FLAG_NO_CACHE_TIME);
    struct event_base *base = event_base_new_with_config(config);
    event_config_free(config);
    return base;
}

static bool service_init(struct service *service, const struct settings *settings, ud_error *error) {
    const char *path = settings->model_path;
    *service = (struct service){
        .settings = settings,
        .logger = settings_logger(settings),
        .request_log = settings->log_requests ? &service->logger : NULL,
        .model_name = printable_copy(settings->served_model_name ? settings->served_model_name : path),
        .start_time = time(NULL),
        .ids_in_flight = json_object(),
    };
    TAILQ_INIT(&service->errands);
    if (!service->model_name || !service->ids_in_flight) return FAIL_MEMORY(error, "the server");
    if (evthread_use_pthreads() != 0 || !(service->base = new_event_base()))
        return FAIL(error, UD_ERR_IO,
                    "cannot create the server's event loop; check the limits on open files and memory");
    spare_back_libevent();
    return true;
}

static bool take_port(struct server *server, ud_error *error) {
    struct service *service = &server->service;
    server->listener = listener_open(service->base, service->settings->host, (int)service->settings->port,
                                     &service->logger, error);
    if (!server->listener) return false;
    const struct settings *settings = service->settings;
    const struct http_options options = {
        .patience = {settings->client_timeout, (double)settings->client_min_rate},
        .max_arriving_bytes = (size_t)settings->client_max_memory,
        .logger = &service->logger,
        .request_log = service->request_log,
    };
    server->http = http_new(server->listener, &options, routes_dispatch, service);
    return server->http || FAIL_MEMORY(error, "the server");
}

static void on_stop(evutil_socket_t number, short what, void *context) {
    (void)number, (void)what;
    struct server *server = context;
    server->service.stopping = true;
    http_drain(server->http);
    event_base_loopexit(server->service.base, &last_call);
}

static bool make_stop_event(struct server *server, ud_error *error) {
    server->stop_event = event_new(server->service.base, -1, 0, on_stop, server);
    return server->stop_event || FAIL_MEMORY(error, "the server");
}

void server_stop(struct server *server) {
    event_active(server->stop_event, 0, 0);
}

struct server *server_open(const struct settings *settings, ud_error *error) {
    struct server *server = allocate_zeroed(1, sizeof *server, "the server", error);
    if (server && service_init(&server->service, settings, error) && sources_check(settings, error) &&
        (server->can_download = downloads_start(settings, error)) && take_port(server, error) &&
        make_stop_event(server, error))
        return server;
    server_close(server);
    return NULL;
}

static void on_stop_signal(evutil_socket_t number, short what, void *context) {
    (void)number, (void)what;
    struct server *server = context;
    struct service *service = &server->service;
    if (service->stopping) {
        log_line(&service->logger, LOG_INFO, "aborting the open requests");
        relay_abort(service, NULL);
        event_base_loopexit(service->base, &last_call);
        return;
    }
    service->stopping = true;
    size_t open = http_drain(server->http);
    if (open)
        log_line(&service->logger, LOG_INFO, "stopping after %zu open request%s; a second signal aborts",
                 open, open == 1 ? "" : "s");
}

static bool catch_signals(struct server *server, ud_error *error) {
    signal(SIGPIPE, SIG_IGN);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++) {
        server->signal_events[i] =
            evsignal_new(server->service.base, stop_signals[i], on_stop_signal, server);
        if (!server->signal_events[i] || event_add(server->signal_events[i], NULL) != 0)
            return FAIL_ERRNO(error, errno, "cannot catch signal %d", stop_signals[i]);
    }
    return true;
}

/* Afterwards no generation is left. Connections go first, so that the workers skip what was queued. */
static void stop_serving(struct server *server) {
    http_free(server->http);
    server->http = NULL;
    workers_free(server->service.workers);
    image_queue_free(server->service.image_queue);
    server->service.workers = NULL;
    server->service.image_queue = NULL;
}

bool server_run(struct server *server, ud_engine *engine, ud_error *error) {
    struct service *service = &server->service;
    service->engine = engine;
    service->workers = workers_new(service->base, error);
    bool ok = service->workers &&
              (service->image_queue = image_queue_new(service->base, service->settings, error)) &&
              catch_signals(server, error);
    if (ok) {
        listener_announce(server->listener, service->settings->host, &service->logger);
        ok = event_base_dispatch(service->base) == 0 ||
             FAIL(error, UD_ERR_IO, "the server's event loop failed");
    }
    stop_serving(server);
    return ok;
}

void server_close(struct server *server) {
    if (!server) return;
    stop_serving(server);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++)
        if (server->signal_events[i]) event_free(server->signal_events[i]);
    if (server->stop_event) event_free(server->stop_event);
    if (server->can_download) downloads_stop();
    struct service *service = &server->service;
    if (service->base) event_base_free(service->base);
    json_decref(service->ids_in_flight);
    free(service->model_name);
    free(server);
}
