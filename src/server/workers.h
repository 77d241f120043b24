/* A few threads for what must not hold up the event loop: parsing, templates, tokenizing and images. They
 * sleep when there is none. */
#pragma once

#include <event2/event.h>
#include <sys/queue.h>

#include "base/error.h"

/* Enough that a few huge prompts leave room for the small ones. */
enum { WORKER_COUNT = 4 };

enum { MAX_WORKERS_ASIDE = 512 };

struct workers;

struct task {
    void (*run)(void *context);    /* on a worker */
    void (*finish)(void *context); /* afterwards, on the loop; it may free the task */
    void *context;
    STAILQ_ENTRY(task) link;
};

struct workers *workers_new(struct event_base *base, ud_error *error);
void workers_add(struct workers *workers, struct task *task);

/* For a task that is about to take long. A new thread takes its worker's place, and the task runs on at a low
 * priority. False, with nothing changed, if there can be no more threads. It does nothing on any thread but
 * one of these workers. */
bool workers_step_aside(struct workers *workers);

/* Runs and finishes the remaining tasks first. */
void workers_free(struct workers *workers);
