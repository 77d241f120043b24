/* The table of routes, and the handlers that it names. */
#pragma once

#include "server/attachments.h"
#include "server/http.h"
#include "server/service.h"

/* An http_handler, whose context is the service. */
void routes_dispatch(struct exchange *exchange, void *context);

/* What a worker makes of a request's body. */
struct call {
    const struct service *service;
    json_t *body;       /* an object, which the handler may change */
    size_t values_left; /* of MAX_JSON_VALUES, for JSON nested in strings */
    struct attachments attachments;

    /* The outcome is one of these. They are freed for the handler, also if it fails. */
    struct buffer reply;
    struct job *job;
    char *abort_id;
    bool abort_all;
};

/* Routes with a body run on a worker. */
typedef bool body_handler(struct call *call, ud_error *error);
body_handler route_generate, route_completions, route_chat, route_tokenize, route_detokenize, route_abort,
    route_parse_function_call, route_separate_reasoning;

/* Routes without one run on the loop. */
typedef void query_handler(const struct service *service, struct exchange *exchange);
query_handler route_health, route_ready, route_models, route_model, route_model_info, route_server_info,
    route_loads, route_router_load, route_flush_cache, route_metrics, route_page, route_stats, route_devices,
    route_openapi;

enum access { ACCESS_OPEN, ACCESS_USER, ACCESS_ADMIN };

struct route {
    const char *path;
    unsigned methods;
    enum access access;
    const char *operation; /* what describes it in web/openapi.json */
    body_handler *with_body;
    query_handler *without_body;
    const char *parameter; /* if set, it matches all paths below its own, and this names the rest */
};

/* It ends with a row of zeros. */
extern const struct route routes[];

/* Whose key a route needs with these settings; ACCESS_OPEN if none. */
enum access routes_key_for(const struct settings *settings, enum access access);

#define MODEL_ROUTE_PREFIX "/v1/models/"
