// Time, and threads.
#pragma once

#include "runtime/api.h"

#include <pthread.h>
#include <signal.h>
#include <time.h>

static inline double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

// A thread of the double's own, which takes none of the program's signals.
static inline pthread_t thread_start(void *(*run)(void *), void *context) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, run, context)) give_up("cannot start a thread");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return thread;
}
