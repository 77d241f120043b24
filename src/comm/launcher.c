#include "comm/launcher.h"

#include <errno.h>
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"
#include "comm/hydra.h"
#include "comm/internal.h"

enum { TENDING_MILLISECONDS = 20 };
static const double SECONDS_TO_EXIT = 30, SECONDS_TO_DIE = 2;

struct launcher {
    const struct settings *settings;
    const char *programs;
    pthread_t thread;
    sem_t started;
    bool all_answered;
    ud_error start_error;
    struct hydra hydra;

    /* Epoll gives events in the order of their coming, so the rank that ended first is told from those that
     * Hydra then killed. */
    int events, stop_event;
    bool orderly;

    pthread_mutex_t mutex; /* guards these two */
    struct comm_world *world;
    ud_error loss;

    int first_rank, count;
    struct roll_call_answer ranks[]; /* the stand-in first; a process of 0 has not answered */
};

static bool watch(struct launcher *launcher, int descriptor, void *what, ud_error *error) {
    struct epoll_event event = {.events = EPOLLIN | EPOLLONESHOT, .data.ptr = what};
    return epoll_ctl(launcher->events, EPOLL_CTL_ADD, descriptor, &event) == 0 ||
           FAIL_ERRNO(error, errno, "cannot watch the ranks");
}

static bool take_answer(struct launcher *launcher, ud_error *error) {
    struct roll_call_answer answer;
    if (!roll_call_receive(launcher->hydra.roll_call, &answer, error)) return false;
    const int index = answer.rank - launcher->first_rank,
              world_size = parallel_world_size(launcher->settings);
    if (answer.world_size == world_size && answer.host_ranks == launcher->count && index >= 0 &&
        index < launcher->count && !launcher->ranks[index].process) {
        launcher->ranks[index] = answer;
        return watch(launcher, answer.lifeline, &launcher->ranks[index], error);
    }
    close(answer.lifeline);
    if (answer.hydra >= 0) close(answer.hydra);
    return FAIL(error, UD_ERR_INVALID,
                "host 0 has %d ranks in all and %d for this host, but the flags here come to %d and %d; give "
                "every host the same --tp-size, --pp-size, --dp-size and --nnodes",
                answer.world_size, answer.host_ranks, world_size, launcher->count);
}

static bool give_up_waiting(const struct launcher *launcher, ud_error *error) {
    const struct parallel_settings *given = &launcher->settings->parallel;
    const char *complaint = launcher->hydra.complaint;
    if (given->nodes == 1)
        return FAIL(error, UD_ERR_IO, "the ranks did not start within the %g s of --dist-timeout",
                    given->join_timeout);
    return FAIL(error, UD_ERR_IO,
                "not all of the %d hosts met at %s within the %g s of --dist-timeout; start one command for "
                "each --node-rank%s%s",
                (int)given->nodes, given->address, given->join_timeout, *complaint ? ": " : "", complaint);
}

static bool call_roll(struct launcher *launcher, ud_error *error) {
    const double deadline = clock_seconds() + launcher->settings->parallel.join_timeout;
    for (int answered = 0; answered < launcher->count;) {
        struct pollfd waiting = {.fd = launcher->hydra.roll_call, .events = POLLIN};
        if (poll(&waiting, 1, TENDING_MILLISECONDS) > 0) {
            if (!take_answer(launcher, error)) return false;
            answered++;
        } else if (clock_seconds() > deadline) {
            return give_up_waiting(launcher, error);
        } else if (!hydra_tend(&launcher->hydra, error)) {
            return false;
        }
    }
    return true;
}

static void note_loss(struct launcher *launcher, const struct roll_call_answer *rank) {
    pthread_mutex_lock(&launcher->mutex);
    if (rank != launcher->ranks)
        error_set(&launcher->loss, UD_ERR_DEVICE, "rank %d (process %d) has ended", rank->rank,
                  (int)rank->process);
    else
        error_set(&launcher->loss, UD_ERR_DEVICE, "%s has ended",
                  launcher->settings->parallel.nodes > 1 ? "a rank on another host" : "a rank, or mpiexec,");
    if (launcher->world) world_lose(launcher->world, &launcher->loss);
    pthread_mutex_unlock(&launcher->mutex);
}

static void watch_until_stopped(struct launcher *launcher) {
    for (bool lost = false;;) {
        struct epoll_event event;
        if (epoll_wait(launcher->events, &event, 1, -1) != 1) continue;
        if (!event.data.ptr) return;
        if (!lost) note_loss(launcher, event.data.ptr);
        lost = true;
    }
}

static bool ends_within(const struct roll_call_answer *rank, double seconds) {
    return poll(&(struct pollfd){.fd = rank->lifeline, .events = POLLIN}, 1, (int)(seconds * 1e3)) != 0;
}

/* The stand-in leaves when its lifeline is cut. Unless it has had a byte first, Hydra then kills the others.
 */
static void end_ranks(struct launcher *launcher) {
    const struct roll_call_answer *stand_in = launcher->ranks, *end = stand_in + launcher->count;
    if (launcher->orderly) send(stand_in->lifeline, "", 1, MSG_NOSIGNAL);
    if (stand_in->process) close(stand_in->lifeline);
    if (stand_in->process && !launcher->orderly) close(stand_in->hydra);
    for (const struct roll_call_answer *rank = stand_in + 1; rank < end; rank++)
        if (rank->process && !ends_within(rank, launcher->orderly ? SECONDS_TO_EXIT : 0))
            kill(rank->process, SIGKILL);
    for (const struct roll_call_answer *rank = stand_in + 1; rank < end; rank++) {
        if (!rank->process) continue;
        ends_within(rank, SECONDS_TO_EXIT);
        close(rank->lifeline);
    }
    hydra_stop(&launcher->hydra, stand_in->process ? SECONDS_TO_DIE : 0);
}

static void *launcher_main(void *argument) {
    struct launcher *launcher = argument;
    ud_error *error = &launcher->start_error;
    launcher->all_answered = hydra_start(&launcher->hydra, launcher->settings, launcher->programs, error) &&
                             call_roll(launcher, error);
    sem_post(&launcher->started);
    if (launcher->all_answered) watch_until_stopped(launcher);
    end_ranks(launcher);
    return NULL;
}

static void launcher_free(struct launcher *launcher) {
    if (launcher->events >= 0) close(launcher->events);
    if (launcher->stop_event >= 0) close(launcher->stop_event);
    sem_destroy(&launcher->started);
    pthread_mutex_destroy(&launcher->mutex);
    free(launcher);
}

static bool start_thread(struct launcher *launcher, ud_error *error) {
    launcher->events = epoll_create1(EPOLL_CLOEXEC);
    launcher->stop_event = eventfd(0, EFD_CLOEXEC);
    if (launcher->events < 0 || launcher->stop_event < 0)
        return FAIL_ERRNO(error, errno, "cannot watch the ranks");
    if (!watch(launcher, launcher->stop_event, NULL, error) ||
        !thread_start(&launcher->thread, "ranks", launcher_main, launcher, error))
        return false;
    while (sem_wait(&launcher->started) != 0) continue;
    if (launcher->all_answered) return true;
    pthread_join(launcher->thread, NULL);
    *error = launcher->start_error;
    return false;
}

struct launcher *launcher_start(const struct settings *settings, const char *programs, ud_error *error) {
    const int node = (int)settings->parallel.node_rank, first_rank = parallel_first_rank(settings, node);
    const int count = parallel_first_rank(settings, node + 1) - first_rank;
    struct launcher *launcher =
        allocate_zeroed(1, sizeof *launcher + count * sizeof *launcher->ranks, "the ranks", error);
    if (!launcher) return NULL;
    launcher->settings = settings;
    launcher->programs = programs;
    launcher->first_rank = first_rank;
    launcher->count = count;
    sem_init(&launcher->started, 0, 0);
    pthread_mutex_init(&launcher->mutex, NULL);
    if (start_thread(launcher, error)) return launcher;
    launcher_free(launcher);
    return NULL;
}

const struct roll_call_answer *launcher_stand_in(const struct launcher *launcher) {
    return launcher->ranks;
}

bool launcher_has_all(struct launcher *launcher, ud_error *error) {
    pthread_mutex_lock(&launcher->mutex);
    const bool has_all = launcher->loss.status == UD_OK;
    if (!has_all) *error = launcher->loss;
    pthread_mutex_unlock(&launcher->mutex);
    return has_all;
}

void launcher_guard(struct launcher *launcher, struct comm_world *world) {
    pthread_mutex_lock(&launcher->mutex);
    launcher->world = world;
    hydra_pause(&launcher->hydra, world != NULL);
    if (world && launcher->loss.status != UD_OK) world_lose(world, &launcher->loss);
    pthread_mutex_unlock(&launcher->mutex);
}

void launcher_stop(struct launcher *launcher, bool orderly) {
    if (!launcher) return;
    launcher->orderly = orderly;
    eventfd_write(launcher->stop_event, 1);
    pthread_join(launcher->thread, NULL);
    launcher_free(launcher);
}
