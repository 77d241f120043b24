/* What the routes share. */
#pragma once

#include <event2/event.h>
#include <sys/queue.h>

#include "engine/engine.h"

struct service {
    /* Fixed while serving, so any thread may read them. */
    const struct settings *settings;
    ud_engine *engine;
    struct logger logger;
    const struct logger *request_log; /* NULL without --log-requests */
    char *model_name;                 /* as valid UTF-8 */
    int64_t start_time;               /* Unix seconds */
    struct event_base *base;
    struct workers *workers;

    /* For the loop's thread alone. */
    struct image_queue *image_queue;
    TAILQ_HEAD(, errand) errands; /* requests that are with the workers or wait for them, by arrival */
    LIST_HEAD(, job) jobs;        /* those being relayed */
    json_t *ids_in_flight;        /* their ids, as the keys of an object */
    bool stopping;
};
