/* A world from its opening to its end, orderly or not. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "comm/internal.h"

static const double SECONDS_TO_TELL = 0.5, SECONDS_TO_LOCK = 2, SECONDS_TO_CLOSE = 30;
enum { LAST_POLLS = 256 };

/* ---- Verdicts. The functions of this part need the world's mutex, and pass over what fails. ---- */

static bool line_has_spoken(struct comm_world *world, struct verdict_line *line) {
    return transfer_test_locked(world, &line->in, &(ud_error){0}) && !line->in.pending;
}

static const ud_error *reason_heard(struct comm_world *world) {
    for (struct verdict_line *line = world->lines; line < world->lines + world->line_count; line++)
        if (line_has_spoken(world, line) && line->heard.status != UD_OK) {
            line->heard.message[sizeof line->heard.message - 1] = '\0';
            return &line->heard;
        }
    return NULL;
}

static void send_verdict(struct comm_world *world, const ud_error *verdict) {
    for (int i = 0; !world->verdict_sent && i < world->line_count; i++) {
        transfer_start_locked(world, &world->lines[i].out, verdict, &(ud_error){0});
        rank_wake(world, world->lines[i].out.peer);
    }
    world->verdict_sent = true;
}

static bool verdict_has_left(struct comm_world *world) {
    bool left = true;
    for (int i = 0; i < world->line_count; i++)
        if (transfer_test_locked(world, &world->lines[i].out, &(ud_error){0}) && world->lines[i].out.pending)
            left = false;
    return left;
}

static bool awaits_answer(struct comm_world *world) {
    return world_rank_of(world) > 0 && transfer_test_locked(world, &world->lines->in, &(ud_error){0}) &&
           world->lines->in.pending;
}

static void spread_failure(struct comm_world *world) {
    send_verdict(world, &world->reason);
    const double deadline = clock_seconds() + SECONDS_TO_TELL;
    while ((!verdict_has_left(world) || awaits_answer(world)) && clock_seconds() < deadline) usleep(1000);

    /* mpiexec kills every rank when one leaves, and rank 0 may load for minutes before it hears of this. */
    while (world->launched && !atomic_load(&world->ready) && awaits_answer(world)) usleep(10000);
}

/* ---- Failure ---- */

static void tell_watchers(struct comm_world *world, const ud_error *reason) {
    pthread_mutex_lock(&world->watch_mutex);
    if (world->told.status == UD_OK) {
        world->told = *reason;
        for (const struct comm_watcher *watcher = world->watchers; watcher; watcher = watcher->next)
            watcher->notice(watcher->context, &world->told);
    }
    pthread_mutex_unlock(&world->watch_mutex);
}

/* A thread that hangs in MPI keeps the mutex for good. The watchers must hear even so, to end the process. */
static void lock_or_tell(struct comm_world *world, const ud_error *reason) {
    const double deadline = clock_seconds() + SECONDS_TO_LOCK;
    for (; pthread_mutex_trylock(&world->mutex) != 0; usleep(1000))
        if (clock_seconds() > deadline) tell_watchers(world, reason);
}

/* Without a reason of its own, it fails only for one that it has heard. MPI is not polled afterwards, since
 * it would touch buffers that their owners have freed. */
static void fail_for(struct comm_world *world, const ud_error *own_reason, bool tells_others) {
    const ud_error *reason = NULL;
    if (own_reason)
        lock_or_tell(world, own_reason);
    else
        pthread_mutex_lock(&world->mutex);
    if (!atomic_load(&world->failed) && !(reason = reason_heard(world))) reason = own_reason;
    if (reason) {
        world->reason = *reason;
        if (reason->status == UD_OK) world->reason.status = UD_ERR_INTERNAL;
        if (world->transport && tells_others) spread_failure(world);
        if (world->transport) world->transport->abandon(world->transport);
        atomic_store(&world->failed, true);
    }
    pthread_mutex_unlock(&world->mutex);
    if (!reason) return;
    if (world->transport) rank_wake(world, world_rank_of(world));
    tell_watchers(world, &world->reason);
}

void world_fail(struct comm_world *world, const ud_error *reason) {
    fail_for(world, reason, true);
}

/* A rank may have left its reason before it ended. If nobody has polled since, one poll does not reach it. */
void world_lose(struct comm_world *world, const ud_error *reason) {
    lock_or_tell(world, reason);
    for (int i = 0; i < LAST_POLLS && !atomic_load(&world->failed) && !reason_heard(world); i++) continue;
    pthread_mutex_unlock(&world->mutex);
    fail_for(world, reason, false);
}

void world_listen(struct comm_world *world) {
    fail_for(world, NULL, true);
}

void comm_fail(struct comm_world *world, const ud_error *reason) {
    if (!world) return;
    ud_error named = *reason;
    if (world_rank_of(world) > 0) error_prefix(&named, "rank %d", world_rank_of(world));
    world_fail(world, &named);
}

bool comm_is_sound(struct comm_world *world, ud_error *error) {
    if (!atomic_load(&world->failed)) return true;
    *error = world->reason;
    return false;
}

bool comm_poll(struct comm_world *world, ud_error *error) {
    world_listen(world);
    return comm_is_sound(world, error);
}

void comm_watch(struct comm_world *world, struct comm_watcher *watcher) {
    pthread_mutex_lock(&world->watch_mutex);
    watcher->next = world->watchers;
    world->watchers = watcher;
    if (world->told.status != UD_OK) watcher->notice(watcher->context, &world->told);
    pthread_mutex_unlock(&world->watch_mutex);
}

void comm_unwatch(struct comm_world *world, struct comm_watcher *watcher) {
    pthread_mutex_lock(&world->watch_mutex);
    struct comm_watcher **link = &world->watchers;
    while (*link && *link != watcher) link = &(*link)->next;
    if (*link) *link = watcher->next;
    pthread_mutex_unlock(&world->watch_mutex);
}

/* ---- Opening and closing ---- */

static bool open_lines(struct comm_world *world, ud_error *error) {
    const bool leads = world_rank_of(world) == 0;
    const int count = leads ? world->transport->size - 1 : 1;
    world->lines = allocate_zeroed(count, sizeof *world->lines, "the ranks", error);
    for (; world->lines && world->line_count < count; world->line_count++) {
        struct verdict_line *line = &world->lines[world->line_count];
        line->in = (struct transfer){
            .peer = leads ? world->line_count + 1 : 0, .tag = TAG_VERDICT, .bytes = sizeof line->heard};
        line->out = line->in;
        line->out.sends = true;
        if (!transfer_start_locked(world, &line->in, &line->heard, error)) return false;
    }
    return world->lines;
}

bool world_meet(struct comm_world *world, ud_error *error) {
    const bool leads = world_rank_of(world) == 0;
    for (int answer = 0; answer < 2; answer++)
        for (int i = 0; i < world->line_count; i++) {
            char byte = 0;
            struct transfer transfer = {
                .peer = world->lines[i].in.peer, .tag = TAG_READY, .bytes = 1, .sends = leads == answer};
            transfer_start(world, &transfer, &byte);
            if (!transfers_await(world, &transfer, 1, 0, error)) return false;
        }
    return comm_is_sound(world, error);
}

static void world_free(struct comm_world *world) {
    groups_free(world);
    free(world->lines);
    pthread_mutex_destroy(&world->mutex);
    pthread_mutex_destroy(&world->watch_mutex);
    free(world);
}

struct comm_world *comm_open_on(struct transport *transport, const struct settings *settings,
                                const struct host_share *share, ud_error *error) {
    struct comm_world *world = allocate_zeroed(1, sizeof *world, "the ranks", error);
    if (!world) return NULL;
    world->transport = transport;
    world->place = parallel_place(settings, transport ? transport->rank : 0);
    world->share = *share;
    world->watchdog_seconds = settings->watchdog_timeout;
    world->launched = parallel_is_launched(settings);
    pthread_mutex_init(&world->mutex, NULL);
    pthread_mutex_init(&world->watch_mutex, NULL);
    if (groups_make_axes(world, error) && (!transport || open_lines(world, error))) return world;
    world_free(world);
    return NULL;
}

bool comm_ready(struct comm_world *world, ud_error *error) {
    if (!world_meet(world, error)) return false;
    atomic_store(&world->ready, true);
    if (world->owner) world->owner->ready(world->owner);
    return true;
}

static bool await_verdicts(struct comm_world *world, bool ours, double limit, ud_error *error) {
    for (struct verdict_line *line = world->lines; line < world->lines + world->line_count; line++)
        if (!transfers_await(world, ours ? &line->out : &line->in, 1, limit, error)) return false;
    return true;
}

/* Rank 0 speaks last, so that no rank ends while another still needs it. */
static bool take_leave(struct comm_world *world) {
    static const ud_error all_is_well = {UD_OK, ""};
    const bool leads = world_rank_of(world) == 0;
    const double limit =
        leads ? MIN(world->watchdog_seconds, SECONDS_TO_CLOSE) : world->watchdog_seconds + SECONDS_TO_CLOSE;
    ud_error error;
    if ((leads && !await_verdicts(world, false, limit, &error)) || !comm_poll(world, &error)) return false;
    if (world->owner) world->owner->leaving(world->owner);
    pthread_mutex_lock(&world->mutex);
    if (!atomic_load(&world->failed)) send_verdict(world, &all_is_well);
    pthread_mutex_unlock(&world->mutex);
    return await_verdicts(world, true, limit, &error) && await_verdicts(world, false, limit, &error) &&
           comm_poll(world, &error);
}

void comm_close(struct comm_world *world) {
    if (!world) return;
    if (!atomic_load(&world->ready)) comm_fail(world, &(ud_error){UD_ERR_BUSY, "stopped while loading"});
    const bool orderly = !world->transport || take_leave(world);
    if (world->owner) world->owner->close(world->owner, orderly);
    world_free(world);
}

const struct rank_place *comm_place(const struct comm_world *world) {
    return &world->place;
}

const struct host_share *comm_host_share(const struct comm_world *world) {
    return &world->share;
}

double comm_time_limit(struct comm_world *world) {
    return atomic_load(&world->ready) ? world->watchdog_seconds : 0;
}

struct comm_counters comm_world_counters(struct comm_world *world) {
    return (struct comm_counters){atomic_load(&world->collectives), atomic_load(&world->collective_bytes),
                                  atomic_load(&world->messages), atomic_load(&world->message_bytes)};
}
