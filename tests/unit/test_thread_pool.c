#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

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
    const int sizes[] = {1, 2, 3, MIN(2 * machine_cores("") + 3, MAX_THREADS)};
    struct dice dice = {1, 0};
    ud_error error;
    (void)state;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct thread_pool *pool = thread_pool_new(sizes[i], &error);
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

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_exactly_once),
        cmocka_unit_test(sleeping_threads_wake_for_a_job),
        cmocka_unit_test(refuses_an_impossible_size),
    };
    alarm(300); /* a lost wake-up would hang */
    return cmocka_run_group_tests(tests, NULL, NULL);
}
