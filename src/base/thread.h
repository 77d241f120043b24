#pragma once

#include <pthread.h>

#include "base/error.h"

/* Starts a named thread that takes no signals, so that they reach the program's own threads. */
bool thread_start(pthread_t *thread, const char *name, void *(*main)(void *), void *argument,
                  ud_error *error);

/* A condition variable whose deadlines are on clock_seconds' clock. */
void condition_init(pthread_cond_t *condition);

/* False once the deadline has passed. */
bool condition_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, double deadline);
