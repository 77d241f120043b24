/* The compute threads. One thread at a time runs a job, and takes part in it as thread 0.
 *
 * Each thread starts on its own consecutive share of the tasks, so that it reads memory as one stream, and
 * then steals half of what another has left. A job waits only for the threads that have joined it, so one
 * that is asleep or descheduled beforehand holds nothing up. Threads spin between jobs, and soon sleep.
 *
 * Over several NUMA nodes, consecutive threads are bound to each node, and steal from each other first. */
#pragma once

#include "base/error.h"
#include "base/machine.h"

enum { MAX_THREADS = 1024 };

struct thread_pool;

/* The first uses the processors that the calling thread may. */
struct thread_pool *thread_pool_new(int threads, ud_error *error);
struct thread_pool *thread_pool_new_on(const struct machine_topology *topology, int threads, ud_error *error);
void thread_pool_free(struct thread_pool *pool);

int thread_pool_size(const struct thread_pool *pool);

/* Thread t is on the pool's node t * nodes / size. A mask has that node's bit, or is 0 if there is only one.
 */
int thread_pool_nodes(const struct thread_pool *pool);
uint64_t thread_pool_node_mask(const struct thread_pool *pool, int node);

/* `thread` is below the pool's size, and picks scratch memory. The result must not depend on it. */
typedef void task_function(void *context, int task, int thread);

/* Runs tasks 0 to count - 1, and returns when all are done. */
void thread_pool_run(struct thread_pool *pool, int count, task_function *function, void *context);

/* For benchmarks, between jobs: the time that all the threads together have spent on tasks since timing
 * began. */
void thread_pool_start_timing(struct thread_pool *pool);
double thread_pool_busy_seconds(const struct thread_pool *pool);
