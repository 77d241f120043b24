/* Routes that describe the server. None of them waits for a step. */
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "base/clock.h"
#include "base/utf8.h"
#include "engine/description.h"
#include "engine/places.h"
#include "server/routes.h"

/* ---- Health ---- */

void route_ready(const struct service *service, struct exchange *exchange) {
    if (service->stopping)
        exchange_fail(exchange, HTTP_SERVUNAVAIL, "the server is shutting down");
    else if (engine_load(service->engine).faulted)
        exchange_fail(exchange, HTTP_SERVUNAVAIL, "the engine has faulted; see its log, and restart it");
    else
        exchange_reply(exchange, HTTP_OK, NULL);
}

void route_health(const struct service *service, struct exchange *exchange) {
    double seconds = engine_load(service->engine).step_seconds;
    if (seconds > service->settings->watchdog_timeout)
        exchange_fail(exchange, HTTP_SERVUNAVAIL,
                      "the engine has been in one step for %.1f s, which is over --watchdog-timeout",
                      seconds);
    else
        route_ready(service, exchange);
}

/* ---- The model ---- */

static json_t *model_card(const struct service *service) {
    return json_pack("{ss ss sI ss ss sn si}", "id", service->model_name, "object", "model", "created",
                     (json_int_t)service->start_time, "owned_by", "updraft", "root", service->model_name,
                     "parent", "max_model_len", engine_info(service->engine)->context_length);
}

void route_models(const struct service *service, struct exchange *exchange) {
    exchange_reply_json(exchange, json_pack("{ss s[o]}", "object", "list", "data", model_card(service)));
}

void route_model(const struct service *service, struct exchange *exchange) {
    const char *id = exchange_path(exchange) + strlen(MODEL_ROUTE_PREFIX);
    if (!*id)
        route_models(service, exchange);
    else if (strcmp(id, service->model_name) == 0)
        exchange_reply_json(exchange, model_card(service));
    else
        exchange_fail(exchange, HTTP_NOTFOUND, "there is no model '%.200s'; this server has '%s'", id,
                      service->model_name);
}

void route_model_info(const struct service *service, struct exchange *exchange) {
    exchange_reply_json(exchange, describe_model(service->engine));
}

void route_server_info(const struct service *service, struct exchange *exchange) {
    const struct member status = {"status", json_string(service->stopping ? "stopping" : "ready")};
    exchange_reply_json(exchange, with_members(describe_server(service->engine), &status, 1));
}

/* ---- Load ---- */

void route_loads(const struct service *service, struct exchange *exchange) {
    const struct engine_info *info = engine_info(service->engine);
    char timestamp[32];
    struct tm utc;
    time_t now = time(NULL);
    strftime(timestamp, sizeof timestamp, "%Y-%m-%dT%H:%M:%S+00:00", gmtime_r(&now, &utc));
    const struct member members[] = {
        {"timestamp", json_string(timestamp)},      {"version", json_string(ud_version())},
        {"accelerator", json_string(info->device)}, {"num_accelerators", json_integer(info->ranks)},
        {"loads", describe_loads(service->engine)},
    };
    exchange_reply_json(exchange, with_members(json_object(), members, COUNT_OF(members)));
}

static json_t *router_load(const struct engine_info *info, int dp_rank, const struct engine_load *load) {
    (void)info;
    return json_pack("{si si si sI}", "dp_rank", dp_rank, "num_reqs", load->running + load->waiting,
                     "num_waiting_reqs", load->waiting, "num_tokens",
                     (json_int_t)load->used_tokens + load->waiting_tokens);
}

void route_router_load(const struct service *service, struct exchange *exchange) {
    exchange_reply_json(exchange, describe_each_dp_rank(service->engine, router_load));
}

/* ---- For the web page ---- */

static json_int_t count_of(const struct latency_histogram *histogram) {
    uint64_t count = 0;
    for (size_t i = 0; i < COUNT_OF(histogram->counts); i++) count += histogram->counts[i];
    return (json_int_t)count;
}

/* Running totals, so that a client gets the rates over any interval from two replies. */
void route_stats(const struct service *service, struct exchange *exchange) {
    const struct engine_info *info = engine_info(service->engine);
    const struct engine_load load = engine_load(service->engine);
    const struct engine_totals *totals = &load.totals;
    const struct latency_histogram *whole = &totals->whole.first_token_latency;
    const struct latency_histogram *streamed = &totals->streamed.first_token_latency;
    const struct member members[] = {
        {"start_time", json_integer(service->start_time)},
        {"clock_seconds", json_real(clock_seconds())},
        {"running", json_integer(load.running)},
        {"waiting", json_integer(load.waiting)},
        {"kv_used_tokens", json_integer(load.used_tokens)},
        {"kv_cached_tokens", json_integer(load.idle_tokens)},
        {"kv_pool_tokens", json_integer(info->max_total_tokens * info->dp_ranks)},
        {"generated_tokens", json_integer((json_int_t)totals_generated(totals))},
        {"first_tokens", json_integer(count_of(whole) + count_of(streamed))},
        {"first_token_seconds", json_real(whole->sum + streamed->sum)},
        {"prompt_tokens", json_integer((json_int_t)totals->admitted_tokens)},
        {"cached_prompt_tokens", json_integer((json_int_t)totals->cached_tokens)},
        {"proposed_drafts", json_integer((json_int_t)totals->proposed_drafts)},
        {"accepted_drafts", json_integer((json_int_t)totals->accepted_drafts)},
    };
    exchange_skip_log(exchange); /* an open page asks every second */
    exchange_set_header(exchange, "Cache-Control", "no-store");
    exchange_reply_json(exchange, with_members(json_object(), members, COUNT_OF(members)));
}

static bool add_place(void *list, const struct operation_place *place) {
    char remark[sizeof(ud_error)]; /* it may quote a driver, in any encoding */
    snprintf(remark, sizeof remark, "%s", place->remark);
    utf8_make_printable(remark);
    return json_array_append_new(list, json_pack("{ss ss? ss}", "operation", place->operation, "device",
                                                 place->device, "remark", remark)) == 0;
}

void route_devices(const struct service *service, struct exchange *exchange) {
    json_t *list = json_array();
    const bool listed = engine_list_places(service->engine, add_place, list);
    exchange_reply_json(exchange, listed ? json_pack("{sO}", "operations", list) : NULL);
    json_decref(list);
}
