#include "unit/unit.h"

#include <unistd.h>

#include "comm/internal.h"
#include "unit/comm_checks.h"
#include "unit/thread_ranks.h"

/* What each rank's body came to. */
struct outcome {
    bool fine[MAX_THREAD_RANKS];
    ud_error errors[MAX_THREAD_RANKS];
    struct comm_counters counters[MAX_THREAD_RANKS];
    int notices[MAX_THREAD_RANKS];
    atomic_bool released;
};

static void run(int ranks, double watchdog, thread_rank_body *body, struct outcome *outcome) {
    struct settings settings;
    ud_error error;
    assert_true(settings_init(&settings, &error));
    settings.parallel.tp_size = ranks;
    settings.watchdog_timeout = watchdog;
    thread_ranks_run(&settings, body, outcome);
    settings_free(&settings);
}

static int rank_in(const struct comm_world *world) {
    return comm_place(world)->along[AXIS_WORLD].index;
}

static void exchange_everything(struct comm_world *world, void *context) {
    struct outcome *outcome = context;
    ud_error *error = &outcome->errors[rank_in(world)];
    outcome->fine[rank_in(world)] = comm_ready(world, error) && check_world(world, error);
}

static void every_exchange_delivers_its_bytes(void **state) {
    (void)state;
    for (int ranks = 1; ranks <= 5; ranks++) {
        struct outcome outcome = {0};
        run(ranks, 300, exchange_everything, &outcome);
        for (int i = 0; i < ranks; i++)
            if (!outcome.fine[i]) fail_msg("%d ranks: %s", ranks, outcome.errors[i].message);
    }
}

static void gather_and_send(struct comm_world *world, void *context) {
    struct outcome *outcome = context;
    const int rank = rank_in(world);
    struct comm_group *group = comm_along(world, AXIS_TENSOR);
    ud_error *error = &outcome->errors[rank];
    char mine[100] = "", all[300];
    outcome->fine[rank] = comm_ready(world, error) && comm_all_gather_even(group, mine, all, 100, error) &&
                          check_barrier(comm_along(world, AXIS_STAGE), error) &&
                          (rank != 0 || comm_send(group, 2, mine, 7, error)) &&
                          (rank != 2 || comm_receive(group, 0, mine, 7, error));
    outcome->counters[rank] = comm_world_counters(world);
}

static void counters_hold_what_leaves_a_rank(void **state) {
    (void)state;
    struct outcome outcome = {0};
    run(3, 300, gather_and_send, &outcome);
    for (int rank = 0; rank < 3; rank++) {
        assert_true(outcome.fine[rank]);
        assert_int_equal(outcome.counters[rank].collectives, 1);
        assert_int_equal(outcome.counters[rank].messages, rank == 0);
        assert_int_equal(outcome.counters[rank].collective_bytes, 200);
        assert_int_equal(outcome.counters[rank].message_bytes, rank == 0 ? 7 : 0);
    }
}

static void count_notice(void *count, const ud_error *reason) {
    *(int *)count += reason->status != UD_OK;
}

/* The others are in a collective that rank 2 never comes to. */
static void fail_at_load(struct comm_world *world, void *context) {
    struct outcome *outcome = context;
    const int rank = rank_in(world);
    struct comm_watcher watcher = {.notice = count_notice, .context = &outcome->notices[rank]};
    comm_watch(world, &watcher);
    if (rank == 2) comm_fail(world, &(ud_error){UD_ERR_NOT_FOUND, "no such file"});
    outcome->fine[rank] = check_barrier(comm_along(world, AXIS_WORLD), &outcome->errors[rank]);
    comm_fail(world, &(ud_error){UD_ERR_IO, "a later reason"});
    outcome->fine[rank] |= comm_ready(world, &outcome->errors[rank]);
    comm_unwatch(world, &watcher);
}

static void the_first_reason_reaches_every_rank_once(void **state) {
    (void)state;
    struct outcome outcome = {0};
    run(4, 300, fail_at_load, &outcome);
    for (int rank = 0; rank < 4; rank++) {
        assert_false(outcome.fine[rank]);
        assert_int_equal(outcome.errors[rank].status, UD_ERR_NOT_FOUND);
        assert_string_equal(outcome.errors[rank].message, "rank 2: no such file");
        assert_int_equal(outcome.notices[rank], 1);
    }
}

/* Rank 0 awaits rank 1, which hangs, while rank 2 is idle. */
static void hang(struct comm_world *world, void *context) {
    struct outcome *outcome = context;
    const int rank = rank_in(world);
    struct buffer message = {0};
    if (!comm_ready(world, &outcome->errors[rank])) return; /* a slow rank may hear the reason here */
    while (rank == 1 && !atomic_load(&outcome->released)) usleep(1000);
    outcome->fine[rank] = comm_receive_message(comm_along(world, AXIS_WORLD), rank == 0, &message,
                                               rank ? COMM_IDLE : COMM_PROMPT, &outcome->errors[rank]);
    atomic_store(&outcome->released, true);
    buffer_free(&message);
}

static void the_watchdog_names_the_rank_that_hangs(void **state) {
    (void)state;
    struct outcome outcome = {0};
    run(3, 0.05, hang, &outcome);
    for (int rank = 0; rank < 3; rank++) {
        assert_false(outcome.fine[rank]);
        assert_contains(outcome.errors[rank].message, "rank 1 has kept rank 0 waiting for 0.05 s");
    }
}

static void *lose_a_rank(void *world) {
    world_lose(world, &(ud_error){UD_ERR_DEVICE, "a rank has ended"});
    return NULL;
}

static void release(void *context, const ud_error *reason) {
    struct outcome *outcome = context;
    outcome->errors[0] = *reason;
    outcome->notices[0]++;
    atomic_store(&outcome->released, true);
}

/* As a thread would that never comes back from a poll. */
static void keep_the_transport(struct comm_world *world, void *context) {
    struct outcome *outcome = context;
    struct comm_watcher watcher = {.notice = release, .context = outcome};
    pthread_t launcher;
    comm_watch(world, &watcher);
    pthread_mutex_lock(&world->mutex);
    if (pthread_create(&launcher, NULL, lose_a_rank, world) != 0) abort();
    for (int i = 0; i < 60000 && !atomic_load(&outcome->released); i++) usleep(1000);
    outcome->fine[0] = atomic_load(&outcome->released);
    pthread_mutex_unlock(&world->mutex);
    pthread_join(launcher, NULL);
    comm_unwatch(world, &watcher);
}

static void watchers_hear_of_a_loss_while_the_transport_hangs(void **state) {
    (void)state;
    struct outcome outcome = {0};
    run(1, 300, keep_the_transport, &outcome);
    assert_true(outcome.fine[0]);
    assert_int_equal(outcome.notices[0], 1);
    assert_string_equal(outcome.errors[0].message, "a rank has ended");
}

static void load_slowly(struct comm_world *world, void *context) {
    struct outcome *outcome = context;
    const int rank = rank_in(world);
    if (rank == 1) usleep(30000);
    outcome->fine[rank] = check_barrier(comm_along(world, AXIS_WORLD), &outcome->errors[rank]) &&
                          comm_ready(world, &outcome->errors[rank]);
}

static void loading_has_no_time_limit(void **state) {
    (void)state;
    struct outcome outcome = {0};
    run(2, 0.001, load_slowly, &outcome);
    assert_true(outcome.fine[0]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_exchange_delivers_its_bytes),
        cmocka_unit_test(counters_hold_what_leaves_a_rank),
        cmocka_unit_test(the_first_reason_reaches_every_rank_once),
        cmocka_unit_test(the_watchdog_names_the_rank_that_hangs),
        cmocka_unit_test(watchers_hear_of_a_loss_while_the_transport_hangs),
        cmocka_unit_test(loading_has_no_time_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
