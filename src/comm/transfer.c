/* Starting transfers, and waiting for them. MPI moves bytes only while it is polled, so a wait polls: without
 * pause at first, and then between naps that grow with the time waited. A peer on this host cuts a nap short
 * by ringing a bell, so only for a peer elsewhere is the length of a nap felt. */
#include <limits.h>
#include <linux/futex.h>
#include <math.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "comm/internal.h"

/* Above this size MPI may need both ranks to poll several times. */
enum { LARGE_BYTES = 4096 };

static const double SPIN_SECONDS = 1e-3, BRIEF_SPIN_SECONDS = 20e-6, SLOWEST_COPY_RATE = 1e9;
static const double SHORTEST_NAP = 50e-6;

struct nap_rule {
    double share_of_wait, longest;
};
static const struct nap_rule NEAR = {1.0 / 8, 1.0}, FAR = {1.0 / 32, 0.02};

static struct bell *bell_of(const struct comm_world *world, int listener, int ringer, int tag) {
    struct bell *bells = world->transport->bells[listener];
    return bells ? &bells[(ringer + 7 * tag) % BELLS_PER_RANK] : NULL;
}

static void bell_ring(struct bell *bell) {
    atomic_fetch_add(&bell->rings, 1);
    if (atomic_load(&bell->sleepers)) syscall(SYS_futex, &bell->rings, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static void bell_await(struct bell *bell, uint32_t rings, double seconds) {
    const struct timespec nap = {(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)};
    atomic_fetch_add(&bell->sleepers, 1);
    syscall(SYS_futex, &bell->rings, FUTEX_WAIT, rings, &nap, NULL, 0);
    atomic_fetch_sub(&bell->sleepers, 1);
}

static void ring_peer(const struct comm_world *world, const struct transfer *transfer) {
    struct bell *bell = bell_of(world, transfer->peer, world_rank_of(world), transfer->tag);
    if (bell) bell_ring(bell);
}

void rank_wake(struct comm_world *world, int rank) {
    struct bell *bells = world->transport->bells[rank];
    for (int i = 0; bells && i < BELLS_PER_RANK; i++) bell_ring(&bells[i]);
}

static bool peer_may_wait_for(const struct transfer *transfer) {
    return transfer->sends || transfer->bytes > LARGE_BYTES;
}

bool transfer_test_locked(struct comm_world *world, struct transfer *transfer, ud_error *error) {
    bool done = false;
    if (!transfer->pending) return true;
    if (!world->transport->test(world->transport, transfer->handle, &done, error))
        return FAIL_IN(error, "cannot exchange with rank %d", transfer->peer);
    transfer->pending = !done;
    if (done && peer_may_wait_for(transfer)) ring_peer(world, transfer);
    return true;
}

bool transfer_start_locked(struct comm_world *world, struct transfer *transfer, const void *data,
                           ud_error *error) {
    struct transport *transport = world->transport;
    transfer->pending = transfer->sends
                            ? transport->send(transport, transfer->peer, transfer->tag, data, transfer->bytes,
                                              &transfer->handle, error)
                            : transport->receive(transport, transfer->peer, transfer->tag, (void *)data,
                                                 transfer->bytes, &transfer->handle, error);
    if (!transfer->pending) return FAIL_IN(error, "cannot exchange with rank %d", transfer->peer);
    if (transfer->sends && !transfer_test_locked(world, transfer, error)) return false;
    if (transfer->pending && peer_may_wait_for(transfer)) ring_peer(world, transfer);
    return true;
}

void transfer_start(struct comm_world *world, struct transfer *transfer, const void *data) {
    ud_error error;
    pthread_mutex_lock(&world->mutex);
    const bool fine = atomic_load(&world->failed) || transfer_start_locked(world, transfer, data, &error);
    pthread_mutex_unlock(&world->mutex);
    if (!fine) comm_fail(world, &error);
}

/* The first that is still pending. NULL if there is none, or if the world has failed. */
static struct transfer *first_pending(struct comm_world *world, struct transfer *transfers, int count) {
    ud_error error;
    struct transfer *pending = NULL;
    bool fine = true;
    pthread_mutex_lock(&world->mutex);
    for (int i = 0; fine && !pending && i < count && !atomic_load(&world->failed); i++) {
        fine = transfer_test_locked(world, &transfers[i], &error);
        if (fine && transfers[i].pending) pending = &transfers[i];
    }
    pthread_mutex_unlock(&world->mutex);
    if (!fine) comm_fail(world, &error);
    return pending;
}

/* One wait, and the transfer that it has got to. */
struct waiting {
    struct comm_world *world;
    double limit;
    double start, last_news;
    const struct transfer *transfer;
    struct bell *bell;
    uint32_t rings; /* as they were before the last poll */
};

/* Rank 0 awaits the other replicas while its own threads are at work. */
static double spin_seconds(const struct waiting *waiting) {
    const struct comm_world *world = waiting->world;
    const bool beside_work =
        world_rank_of(world) == 0 && waiting->transfer->peer >= world->place.along[AXIS_IN_REPLICA].size;
    if (world->share.crowded || beside_work) return BRIEF_SPIN_SECONDS;
    return SPIN_SECONDS + (double)waiting->transfer->bytes / SLOWEST_COPY_RATE;
}

static void nap(const struct waiting *waiting, double now) {
    const struct transfer *transfer = waiting->transfer;
    const struct nap_rule *rule = waiting->world->transport->bells[transfer->peer] ? &NEAR : &FAR;
    double seconds = fmin((now - waiting->last_news) * rule->share_of_wait, rule->longest);
    if (waiting->limit) seconds = fmin(seconds, waiting->start + waiting->limit - now);
    if (peer_may_wait_for(transfer)) ring_peer(waiting->world, transfer);
    bell_await(waiting->bell, waiting->rings, fmax(seconds, SHORTEST_NAP));
}

static void give_up(const struct waiting *waiting) {
    ud_error reason;
    error_set(&reason, UD_ERR_DEVICE,
              "rank %d has kept rank %d waiting for %g s, which is all that --watchdog-timeout allows",
              waiting->transfer->peer, world_rank_of(waiting->world), waiting->limit);
    world_fail(waiting->world, &reason);
}

/* What comes between two polls. */
static void pause_for(struct waiting *waiting, const struct transfer *pending) {
    struct comm_world *world = waiting->world;
    const double now = clock_seconds();
    if (!waiting->transfer) waiting->start = now;
    if (pending != waiting->transfer) {
        waiting->transfer = pending;
        waiting->bell = bell_of(world, world_rank_of(world), pending->peer, pending->tag);
        waiting->last_news = now;
    } else if (waiting->limit && now - waiting->start > waiting->limit) {
        give_up(waiting);
    } else if (now - waiting->last_news > spin_seconds(waiting)) {
        world_listen(world);
        if (!atomic_load(&world->failed)) nap(waiting, now);
    }
    const uint32_t rings = atomic_load(&waiting->bell->rings);
    if (rings != waiting->rings) waiting->last_news = clock_seconds();
    waiting->rings = rings;
}

bool transfers_await(struct comm_world *world, struct transfer *transfers, int count, double limit,
                     ud_error *error) {
    struct waiting waiting = {.world = world, .limit = limit};
    for (const struct transfer *pending; count && (pending = first_pending(world, transfers, count));)
        pause_for(&waiting, pending);
    return comm_is_sound(world, error);
}
