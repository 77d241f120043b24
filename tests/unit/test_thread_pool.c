#include <linux/mempolicy.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/arena.h"
#include "base/machine.h"
#include "base/thread_pool.h"
#include "unit/dice.h"
#include "unit/unit.h"

enum { MAX_TASKS = 1000 };

/* `runs` is not atomic, so that a thread sanitizer checks the pool's ordering too. */
struct tally {
    int runs[MAX_TASKS];
    atomic_int users[MAX_THREADS], clashes;
    int threads;
};

static void count_run(void *context, int task, int thread) {
    struct tally *tally = context;
    tally->clashes += thread >= tally->threads || tally->users[thread]++ > 0;
    tally->runs[task]++;
    if (task % 499 == 5) sched_yield();
    tally->users[thread]--;
}

static void every_task_runs_exactly_once(void **state) {
    const int sizes[] = {1, 2, 3, MIN(2 * machine_cores("") + 3, MAX_THREADS), 64};
    struct machine_topology three_nodes = {0}; /* whose processors are too high to be bound to */
    for (short node = 0; node < 3; node++) {
        CPU_SET(CPU_SETSIZE - 1 - node, &three_nodes.allowed);
        three_nodes.node[CPU_SETSIZE - 1 - node] = node;
    }
    struct dice dice = {1, 0};
    ud_error error;
    (void)state;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct thread_pool *pool = sizes[i] == 64 ? thread_pool_new_on(&three_nodes, sizes[i], &error)
                                                  : thread_pool_new(sizes[i], &error);
        for (int job = 0; job < 200; job++) {
            struct tally tally = {.threads = thread_pool_size(pool)};
            const int count = roll(&dice, ONE_OF(&dice, int, 4, 20, MAX_TASKS));
            thread_pool_run(pool, count, count_run, &tally);
            for (int task = 0; task < MAX_TASKS; task++) assert_int_equal(tally.runs[task], task < count);
            assert_int_equal(tally.clashes, 0);
        }
        thread_pool_free(pool);
    }
}

static void meet(void *barrier, int task, int thread) {
    (void)task, (void)thread;
    pthread_barrier_wait(barrier);
}

/* No task can end until each thread has one. */
static void sleeping_threads_wake_for_a_job(void **state) {
    pthread_barrier_t barrier;
    ud_error error;
    struct thread_pool *pool = thread_pool_new(4, &error);
    (void)state;
    pthread_barrier_init(&barrier, NULL, 4);
    for (int job = 0; job < 8; job++) {
        usleep(1500 * job);
        thread_pool_run(pool, 4, meet, &barrier);
    }
    thread_pool_free(pool);
    pthread_barrier_destroy(&barrier);
}

static void refuses_an_impossible_size(void **state) {
    ud_error error;
    (void)state;
    assert_null(thread_pool_new(0, &error));
    assert_null(thread_pool_new(MAX_THREADS + 1, &error));
    assert_contains(error.message, "--threads is 1025");
}

struct whereabouts {
    pthread_barrier_t barrier;
    cpu_set_t processors[4];
};

static void note_processors(void *context, int task, int thread) {
    struct whereabouts *seen = context;
    sched_getaffinity(0, sizeof *seen->processors, &seen->processors[thread]);
    meet(&seen->barrier, task, thread);
}

/* Two real processors stand for nodes 0 and 5. */
static void threads_are_bound_to_their_nodes(void **state) {
    struct machine_topology real, made_up = {0};
    int processors[2] = {0}, found = 0;
    (void)state;
    machine_read_topology("", &real);
    for (int cpu = 0; cpu < CPU_SETSIZE && found < 2; cpu++)
        if (CPU_ISSET(cpu, &real.allowed)) processors[found++] = cpu;
    if (found < 2) {
        print_message("skipped: it needs two processors\n");
        skip();
    }
    CPU_SET(processors[0], &made_up.allowed);
    CPU_SET(processors[1], &made_up.allowed);
    made_up.node[processors[1]] = 5;

    ud_error error;
    struct whereabouts seen;
    struct thread_pool *pool = thread_pool_new_on(&made_up, 4, &error);
    pthread_barrier_init(&seen.barrier, NULL, 4);
    thread_pool_run(pool, 4, note_processors, &seen);
    assert_int_equal(thread_pool_nodes(pool), 2);
    assert_int_equal(thread_pool_node_mask(pool, 1), 1 << 5);
    assert_true(CPU_EQUAL(&seen.processors[0], &real.allowed));
    for (int thread = 1; thread < 4; thread++) {
        assert_int_equal(CPU_COUNT(&seen.processors[thread]), 1);
        assert_true(CPU_ISSET(processors[thread / 2], &seen.processors[thread]));
    }
    pthread_barrier_destroy(&seen.barrier);
    thread_pool_free(pool);

    pool = thread_pool_new_on(&made_up, 1, &error);
    assert_int_equal(thread_pool_node_mask(pool, 0), 0);
    thread_pool_free(pool);
}

static void an_arena_asks_for_its_nodes(void **state) {
    struct arena arena = {.nodes = 1};
    ud_error error;
    int policy;
    uint64_t nodes[16];
    (void)state;
    void *memory = arena_alloc(&arena, 1, 1, "a test", &error);
    const bool known = syscall(SYS_get_mempolicy, &policy, nodes, 8 * sizeof nodes, memory, MPOL_F_ADDR) == 0;
    arena_free(&arena);
    if (!known) {
        print_message("skipped: this system has no memory policies\n");
        skip();
    }
    assert_int_equal(policy, MPOL_INTERLEAVE);
    assert_int_equal(nodes[0], 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_exactly_once), cmocka_unit_test(threads_are_bound_to_their_nodes),
        cmocka_unit_test(an_arena_asks_for_its_nodes),  cmocka_unit_test(sleeping_threads_wake_for_a_job),
        cmocka_unit_test(refuses_an_impossible_size),
    };
    alarm(300); /* a lost wake-up would hang */
    return cmocka_run_group_tests(tests, NULL, NULL);
}
