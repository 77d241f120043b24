/* Request bodies, each in a part that is named for its route, through the routes, a real engine and back.
 * The model has made-up weights, and no folder or host is allowed for images. */
#include <event2/thread.h>
#include <openssl/crypto.h>
#include <time.h>

#include "fuzz/fuzz.h"
#include "fuzz/http_double.h"
#include "server/image_queue.h"
#include "server/routes.h"
#include "server/workers.h"

/* A body may ask for minutes of work, so the client leaves once the process has spent this long on it. */
static const clock_t patience = CLOCKS_PER_SEC / 4;
static const struct timeval glance = {.tv_usec = 50000};

static const char *const flags[][2] = {
    {"load-format", "dummy"},     {"device", "cpu"},
    {"cpu-level", "portable"},    {"threads", "1"},
    {"max-total-tokens", "4096"}, {"log-level", "critical"},
    {"random-seed", "1"},         {"enable-custom-logit-processor", "true"},
    {"tool-call-parser", "qwen"}, {"reasoning-parser", "qwen3"},
};

static struct settings settings;
static struct service service;
static struct event *alarm_clock;

static void wake(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what, (void)context;
}

static void stop_service(void) {
    workers_free(service.workers);
    image_queue_free(service.image_queue);
    ud_engine_close(service.engine);
}

static void start_service(void) {
    static char name[] = "tiny";
    ud_error error = {0};
    CHECK(settings_init(&settings, &error) && settings_set(&settings, "model-path", harness_model(), &error));
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        CHECK(settings_set(&settings, flags[i][0], flags[i][1], &error));
    settings.hub.offline = true;
    CHECK(evthread_use_pthreads() == 0);
    service = (struct service){.settings = &settings,
                               .logger = {LOG_SILENT},
                               .model_name = name,
                               .base = event_base_new(),
                               .ids_in_flight = json_object()};
    TAILQ_INIT(&service.errands);
    if (!(service.engine = engine_open(&settings, &error))) check_failed(__FILE__, __LINE__, error.message);
    CHECK((service.workers = workers_new(service.base, &error)) &&
          (service.image_queue = image_queue_new(service.base, &settings, &error)));
    alarm_clock = event_new(service.base, -1, EV_PERSIST, wake, NULL);
    /* OpenSSL's exit handler must run after ours, or it loses what the workers hold. */
    CHECK(OPENSSL_init_crypto(OPENSSL_INIT_LOAD_CRYPTO_STRINGS, NULL));
    CHECK(event_add(alarm_clock, &glance) == 0 && atexit(stop_service) == 0);
}

static void check_json(const char *text, size_t length) {
    json_error_t problem;
    json_t *value = json_loadb(text, length, JSON_ALLOW_NUL, &problem);
    /* OpenAI's top_logprobs have tokens as keys, and jansson takes no NUL in one. */
    CHECK(value || json_error_code(&problem) == json_error_null_byte_in_key);
    json_decref(value);
}

static void check_events(const char *event) {
    static const char field[] = "data: ";
    for (const char *end; *event; event = end + 2) {
        end = strchr(event, '\n');
        CHECK(end && end[1] == '\n' && strncmp(event, field, strlen(field)) == 0);
        check_json(event + strlen(field), (size_t)(end - event) - strlen(field));
    }
}

static void await_reply(struct exchange *exchange) {
    clock_t deadline = 0;
    bool has_left = false;
    while (!TAILQ_EMPTY(&service.errands) || !(exchange->status || has_left)) {
        CHECK(event_base_loop(service.base, EVLOOP_ONCE) == 0);
        if (exchange->status || has_left || !TAILQ_EMPTY(&service.errands)) continue;
        if (!deadline) deadline = clock() + patience;
        if ((has_left = clock() > deadline))
            exchange->watcher.closed(exchange->watcher.context);
        else if (exchange->streamed)
            exchange->watcher.drained(exchange->watcher.context);
    }
}

/* The reply is JSON, or an error that blames the request; and nothing of the request stays behind. */
static bool post(const char *path, ud_text body, ud_error *error) {
    struct exchange exchange = {.path = path, .body = evbuffer_new()};
    CHECK(exchange.body && evbuffer_add(exchange.body, body.data, body.length) == 0);
    routes_dispatch(&exchange, &service);
    await_reply(&exchange);
    CHECK(exchange.status < HTTP_INTERNAL);
    CHECK(LIST_EMPTY(&service.jobs) && json_object_size(service.ids_in_flight) == 0);

    const bool refused = exchange.status > HTTP_OK;
    if (refused)
        error_set(error, UD_ERR_INVALID, "%s", buffer_string(&exchange.reply));
    else if (exchange.streamed)
        check_events(buffer_string(&exchange.reply));
    else if (exchange.reply.length)
        check_json(exchange.reply.data, exchange.reply.length);
    evbuffer_free(exchange.body);
    buffer_free(&exchange.reply);
    return !refused;
}

bool fuzz_request(const struct input *input, ud_error *error) {
    if (!service.engine) start_service();
    for (const struct route *route = routes; route->path; route++)
        if (route->with_body && input_part(input, route->path).data)
            return post(route->path, input_part(input, route->path), error);
    return false;
}
