#include "server/routes.h"

#include <openssl/crypto.h>
#include <string.h>
#include <strings.h>

#include "server/call.h"

enum { GET = EVHTTP_REQ_GET | EVHTTP_REQ_HEAD, POST = EVHTTP_REQ_POST, PUT = EVHTTP_REQ_PUT };

const struct route routes[] = {
    {"/", GET, ACCESS_OPEN, "page", .without_body = route_page},
    {"/generate", POST | PUT, ACCESS_USER, "generate", .with_body = route_generate},
    {"/v1/completions", POST, ACCESS_USER, "completions", .with_body = route_completions},
    {"/v1/chat/completions", POST, ACCESS_USER, "chat", .with_body = route_chat},
    {"/tokenize", POST, ACCESS_USER, "tokenize", .with_body = route_tokenize},
    {"/v1/tokenize", POST, ACCESS_USER, "tokenize", .with_body = route_tokenize},
    {"/detokenize", POST, ACCESS_USER, "detokenize", .with_body = route_detokenize},
    {"/v1/detokenize", POST, ACCESS_USER, "detokenize", .with_body = route_detokenize},
    {"/parse_function_call", POST, ACCESS_USER, "parse_calls", .with_body = route_parse_function_call},
    {"/separate_reasoning", POST, ACCESS_USER, "separate_reasoning", .with_body = route_separate_reasoning},
    {"/abort_request", POST, ACCESS_ADMIN, "abort", .with_body = route_abort},
    {"/flush_cache", GET | POST, ACCESS_ADMIN, "flush_cache", .without_body = route_flush_cache},
    {"/health", GET, ACCESS_OPEN, "health", .without_body = route_health},
    {"/health_generate", GET, ACCESS_OPEN, "health", .without_body = route_health},
    {"/ready", GET, ACCESS_OPEN, "ready", .without_body = route_ready},
    {"/metrics", GET, ACCESS_OPEN, "metrics", .without_body = route_metrics},
    {"/ping", GET, ACCESS_USER, "ready", .without_body = route_ready},
    {"/v1/models", GET, ACCESS_USER, "models", .without_body = route_models},
    {MODEL_ROUTE_PREFIX, GET, ACCESS_USER, "model", .without_body = route_model, .parameter = "id"},
    {"/model_info", GET, ACCESS_USER, "model_info", .without_body = route_model_info},
    {"/get_model_info", GET, ACCESS_USER, "model_info", .without_body = route_model_info},
    {"/server_info", GET, ACCESS_USER, "server_info", .without_body = route_server_info},
    {"/get_server_info", GET, ACCESS_USER, "server_info", .without_body = route_server_info},
    {"/v1/loads", GET, ACCESS_USER, "loads", .without_body = route_loads},
    {"/get_load", GET, ACCESS_USER, "router_load", .without_body = route_router_load},
    {"/stats", GET, ACCESS_USER, "stats", .without_body = route_stats},
    {"/devices", GET, ACCESS_USER, "devices", .without_body = route_devices},
    {"/openapi.json", GET, ACCESS_OPEN, "openapi", .without_body = route_openapi},
    {0},
};

static const struct route *find_route(const char *path) {
    for (const struct route *route = routes; route->path; route++) {
        size_t length = strlen(route->path);
        if (strncmp(path, route->path, length) == 0 && (!path[length] || route->parameter)) return route;
    }
    return NULL;
}

static bool is_set(const char *key) {
    return key && *key;
}

static bool bears_key(const struct exchange *exchange, const char *key) {
    static const char scheme[] = "Bearer ";
    const char *header = exchange_header(exchange, "Authorization");
    if (!header || strncasecmp(header, scheme, strlen(scheme)) != 0) return false;
    const char *given = header + strlen(scheme);
    return strlen(given) == strlen(key) && CRYPTO_memcmp(given, key, strlen(key)) == 0;
}

enum access routes_key_for(const struct settings *settings, enum access access) {
    if (access == ACCESS_ADMIN && is_set(settings->admin_api_key)) return ACCESS_ADMIN;
    return access != ACCESS_OPEN && is_set(settings->api_key) ? ACCESS_USER : ACCESS_OPEN;
}

/* Answers 401 if it returns false. */
static bool authorize(const struct settings *settings, struct exchange *exchange, enum access access) {
    const enum access needed = routes_key_for(settings, access);
    const bool admin = needed == ACCESS_ADMIN;
    if (needed == ACCESS_OPEN || bears_key(exchange, admin ? settings->admin_api_key : settings->api_key))
        return true;
    exchange_set_header(exchange, "WWW-Authenticate", "Bearer");
    exchange_fail(exchange, 401, "Unauthorized: send the server's %s as 'Authorization: Bearer KEY'",
                  admin ? "--admin-api-key" : "--api-key");
    return false;
}

static void answer_preflight(struct exchange *exchange) {
    /* A "*" would not cover Authorization. */
    const char *headers = exchange_header(exchange, "Access-Control-Request-Headers");
    if (headers) exchange_set_header(exchange, "Access-Control-Allow-Headers", headers);
    exchange_set_header(exchange, "Access-Control-Allow-Methods", "GET, HEAD, POST, PUT, OPTIONS");
    exchange_set_header(exchange, "Access-Control-Max-Age", "600");
    exchange_reply(exchange, HTTP_OK, NULL);
}

static void refuse_method(const struct route *route, struct exchange *exchange) {
    struct buffer allowed = {0};
    for (unsigned method = 1; method <= route->methods; method <<= 1)
        if (route->methods & method)
            buffer_printf(&allowed, "%s%s", allowed.length ? ", " : "",
                          exchange_method_name((enum evhttp_cmd_type)method));
    exchange_set_header(exchange, "Allow", buffer_string(&allowed));
    exchange_fail(exchange, HTTP_BADMETHOD, "%s does not take %s; use %s", route->path,
                  exchange_method_name(exchange_method(exchange)), buffer_string(&allowed));
    buffer_free(&allowed);
}

void routes_dispatch(struct exchange *exchange, void *context) {
    struct service *service = context;
    if (exchange_method(exchange) == EVHTTP_REQ_OPTIONS) {
        answer_preflight(exchange);
        return;
    }
    const struct route *route = find_route(exchange_path(exchange));
    if (!authorize(service->settings, exchange, route ? route->access : ACCESS_USER)) return;

    if (!route)
        exchange_fail(exchange, HTTP_NOTFOUND, "there is no route %.200s", exchange_path(exchange));
    else if (!(route->methods & exchange_method(exchange)))
        refuse_method(route, exchange);
    else if (route->without_body)
        route->without_body(service, exchange);
    else if (service->stopping && route->access != ACCESS_ADMIN)
        exchange_fail(exchange, HTTP_SERVUNAVAIL, "the server is shutting down");
    else
        call_start(service, exchange, route->with_body);
}
