#include "base/thread_pool.h"

#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/thread.h"

/* Spinning covers the gaps inside a step, and yielding the gap between two steps. */
enum { SPINS_BEFORE_YIELDING = 512, TAKEN_SHARE = 4, MAX_NODES = 64 };
static const double SECONDS_BEFORE_SLEEPING = 0.002;

struct member {
    alignas(CACHE_LINE) _Atomic uint64_t tasks; /* first << 32 | end */
    atomic_bool inside;                         /* may be using the job */
    double busy_seconds;
    int first_neighbour, neighbours; /* the threads of its node, itself included */
    struct thread_pool *pool;
    pthread_t thread;
};

struct thread_pool {
    /* Odd while a job is open. The job's fields change only when it is even and no member is inside. */
    alignas(CACHE_LINE) _Atomic uint64_t epoch;
    task_function *function;
    void *context;
    int count;
    bool timing;

    alignas(CACHE_LINE) atomic_int sleepers;
    atomic_bool stopping;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    int size, started;
    int node_count, nodes[MAX_NODES]; /* by the system's numbers */
    struct member members[];
};

static uint64_t task_range(uint64_t first, uint64_t end) {
    return first << 32 | end;
}

static void wait_a_moment(int spins) {
    if (spins >= SPINS_BEFORE_YIELDING) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* Several at a time while many are left, since an atomic operation waits for the last task's stores. */
static bool take_own(struct member *self, int *first, int *end) {
    uint64_t range = atomic_load_explicit(&self->tasks, memory_order_relaxed);
    while ((*first = (int)(range >> 32)) < (int)(uint32_t)range) {
        const int count = DIV_UP((int)(uint32_t)range - *first, TAKEN_SHARE);
        *end = *first + count;
        if (atomic_compare_exchange_weak(&self->tasks, &range, range + task_range(count, 0))) return true;
    }
    return false;
}

static bool steal_from(struct member *victim, struct member *thief) {
    uint64_t range = atomic_load(&victim->tasks);
    while (range >> 32 < (uint32_t)range) {
        uint64_t first = range >> 32, end = (uint32_t)range, middle = (first + end) / 2;
        if (!atomic_compare_exchange_weak(&victim->tasks, &range, task_range(first, middle))) continue;
        atomic_store(&thief->tasks, task_range(middle, end));
        return true;
    }
    return false;
}

static bool steal(struct thread_pool *pool, int thief) {
    struct member *self = &pool->members[thief];
    const int first = self->first_neighbour, near = self->neighbours;
    for (int i = 1; i < near; i++)
        if (steal_from(&pool->members[first + (thief - first + i) % near], self)) return true;
    for (int i = 0, far = pool->size - near; i < far; i++)
        if (steal_from(&pool->members[(first + near + (thief + i) % far) % pool->size], self)) return true;
    return false;
}

static uint64_t share_of(const struct thread_pool *pool, uint64_t thread) {
    return task_range(DIV_UP(pool->count * thread, pool->size),
                      DIV_UP(pool->count * (thread + 1), pool->size));
}

/* With fewer tasks than threads, the spare threads would only get in the way. */
static bool has_share(const struct thread_pool *pool, int thread) {
    const uint64_t share = share_of(pool, thread);
    return share >> 32 < (uint32_t)share;
}

static double start_timing(const struct thread_pool *pool) {
    return pool->timing ? clock_seconds() : 0;
}

static void stop_timing(struct thread_pool *pool, int thread, double start) {
    if (pool->timing) pool->members[thread].busy_seconds += clock_seconds() - start;
}

static void work(struct thread_pool *pool, int thread) {
    const double start = start_timing(pool);
    do {
        for (int task, end; take_own(&pool->members[thread], &task, &end);)
            for (; task < end; task++) pool->function(pool->context, task, thread);
    } while (steal(pool, thread));
    stop_timing(pool, thread, start);
}

static bool has_news(struct thread_pool *pool, uint64_t last_job) {
    uint64_t epoch = atomic_load(&pool->epoch);
    return (epoch % 2 == 1 && epoch != last_job) || atomic_load(&pool->stopping);
}

static void await_news(struct thread_pool *pool, uint64_t last_job) {
    double deadline = 0;
    for (int spins = 0; !has_news(pool, last_job); spins++) {
        if (spins == SPINS_BEFORE_YIELDING) deadline = clock_seconds() + SECONDS_BEFORE_SLEEPING;
        if (spins <= SPINS_BEFORE_YIELDING || clock_seconds() < deadline) {
            wait_a_moment(spins);
            continue;
        }
        pthread_mutex_lock(&pool->mutex);
        atomic_fetch_add(&pool->sleepers, 1);
        if (!has_news(pool, last_job)) pthread_cond_wait(&pool->wake, &pool->mutex);
        atomic_fetch_sub(&pool->sleepers, 1);
        pthread_mutex_unlock(&pool->mutex);
        return;
    }
}

static void *member_main(void *argument) {
    struct member *self = argument;
    struct thread_pool *pool = self->pool;
    const int thread = (int)(self - pool->members);
    for (uint64_t last_job = 0; !atomic_load(&pool->stopping); await_news(pool, last_job)) {
        /* A store would do on real processors, but qemu lets the next load pass Arm's. */
        atomic_exchange(&self->inside, true);
        last_job = atomic_load(&pool->epoch);
        if (last_job % 2 == 1 && has_share(pool, thread)) work(pool, thread);
        atomic_store(&self->inside, false);
    }
    return NULL;
}

static void wake_sleepers(struct thread_pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

void thread_pool_run(struct thread_pool *pool, int count, task_function *function, void *context) {
    if (count <= 1 || pool->size == 1) {
        const double start = start_timing(pool);
        for (int task = 0; task < count; task++) function(context, task, 0);
        stop_timing(pool, 0, start);
        return;
    }
    pool->function = function;
    pool->context = context;
    pool->count = count;
    for (int i = 0; i < pool->size; i++)
        atomic_store_explicit(&pool->members[i].tasks, share_of(pool, i), memory_order_relaxed);
    atomic_fetch_add(&pool->epoch, 1);
    if (atomic_load(&pool->sleepers) > 0) wake_sleepers(pool);

    work(pool, 0);

    atomic_fetch_add(&pool->epoch, 1);
    for (int i = 1; i < pool->size; i++)
        for (int spins = 0; atomic_load(&pool->members[i].inside); spins += spins < SPINS_BEFORE_YIELDING)
            wait_a_moment(spins);
}

static void spread_over_nodes(struct thread_pool *pool, const struct machine_topology *topology) {
    int nodes[CPU_SETSIZE];
    const int count = machine_list_nodes(topology, nodes);
    const bool spreads = count > 1 && count <= pool->size && nodes[count - 1] < MAX_NODES;
    pool->node_count = spreads ? count : 1;
    if (spreads) memcpy(pool->nodes, nodes, count * sizeof *nodes);
    for (int node = 0; node < pool->node_count; node++) {
        const int first = DIV_UP(node * pool->size, pool->node_count);
        const int end = DIV_UP((node + 1) * pool->size, pool->node_count);
        for (struct member *member = pool->members + first; member < pool->members + end; member++)
            member->first_neighbour = first, member->neighbours = end - first;
    }
}

/* The caller's thread is not ours to bind, but the core that is left for it is on the first node. A refusal
 * costs only speed. */
static void bind_to_node(const struct thread_pool *pool, const struct machine_topology *topology,
                         int thread) {
    const int node = pool->nodes[thread * pool->node_count / pool->size];
    cpu_set_t processors;
    CPU_ZERO(&processors);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &topology->allowed) && topology->node[cpu] == node) CPU_SET(cpu, &processors);
    pthread_setaffinity_np(pool->members[thread].thread, sizeof processors, &processors);
}

struct thread_pool *thread_pool_new(int threads, ud_error *error) {
    struct machine_topology topology;
    machine_read_topology("", &topology);
    return thread_pool_new_on(&topology, threads, error);
}

struct thread_pool *thread_pool_new_on(const struct machine_topology *topology, int threads,
                                       ud_error *error) {
    if (threads < 1 || threads > MAX_THREADS) {
        error_set(error, UD_ERR_INVALID, "--threads is %d, but must be from 1 to %d", threads, MAX_THREADS);
        return NULL;
    }
    size_t bytes = sizeof(struct thread_pool) + threads * sizeof(struct member);
    struct thread_pool *pool = aligned_alloc(CACHE_LINE, bytes);
    if (!pool) {
        error_set_memory(error, "the thread pool");
        return NULL;
    }
    memset(pool, 0, bytes);
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pool->size = threads;
    spread_over_nodes(pool, topology);
    for (pool->started = 1; pool->started < threads; pool->started++) {
        struct member *member = &pool->members[pool->started];
        member->pool = pool;
        if (!thread_start(&member->thread, "compute", member_main, member, error)) {
            thread_pool_free(pool);
            return NULL;
        }
        if (pool->node_count > 1) bind_to_node(pool, topology, pool->started);
    }
    return pool;
}

void thread_pool_free(struct thread_pool *pool) {
    if (!pool) return;
    atomic_store(&pool->stopping, true);
    wake_sleepers(pool);
    for (int i = 1; i < pool->started; i++) pthread_join(pool->members[i].thread, NULL);
    pthread_mutex_destroy(&pool->mutex);
    pthread_cond_destroy(&pool->wake);
    free(pool);
}

int thread_pool_size(const struct thread_pool *pool) {
    return pool->size;
}

int thread_pool_nodes(const struct thread_pool *pool) {
    return pool->node_count;
}

uint64_t thread_pool_node_mask(const struct thread_pool *pool, int node) {
    return pool->node_count > 1 ? (uint64_t)1 << pool->nodes[node] : 0;
}

void thread_pool_start_timing(struct thread_pool *pool) {
    pool->timing = true;
}

double thread_pool_busy_seconds(const struct thread_pool *pool) {
    double seconds = 0;
    for (int i = 0; i < pool->size; i++) seconds += pool->members[i].busy_seconds;
    return seconds;
}
