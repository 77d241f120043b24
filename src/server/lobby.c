#include "server/lobby.h"

#include <event2/event.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/macros.h"
#include "server/bounds.h"
#include "server/spare.h"

/* Time enough for a request to follow its connection, or clients that come in a burst would push each other
 * out instead of waiting. */
static const double GRACE_SECONDS = 0.25;
static const double SECONDS_BETWEEN_WARNINGS = 60;

enum {
    HEADWAY_BYTES = 1024,
    SPARE_DESCRIPTORS = 128, /* for downloads, image files, ranks and devices */
};

struct lobby {
    struct evconnlistener *listener;
    const struct logger *logger;
    struct event *review;
    TAILQ_HEAD(, guest) line;
    size_t guests, held, max_bytes;
    bool door_shut;
    double next_warning;
};

/* Asked each time, since prlimit can change it from outside. */
static size_t most_guests(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return SIZE_MAX;
    return limit.rlim_cur - MIN(limit.rlim_cur / 2, (rlim_t)SPARE_DESCRIPTORS);
}

static bool has_room(const struct lobby *lobby) {
    return lobby->guests <= most_guests() && !spare_is_low();
}

static bool time_to_warn(struct lobby *lobby) {
    const double now = clock_seconds();
    if (now < lobby->next_warning) return false;
    lobby->next_warning = now + SECONDS_BETWEEN_WARNINGS;
    return true;
}

/* A timer fires after the turn's reads, so nobody is judged while its request lies unread. */
static void review_in(struct lobby *lobby, double seconds) {
    if (lobby->door_shut) evtimer_add(lobby->review, &(struct timeval){.tv_usec = (long)(seconds * 1e6)});
}

static void leave_line(struct lobby *lobby, struct guest *guest) {
    if (guest->in_line) TAILQ_REMOVE(&lobby->line, guest, link);
    guest->in_line = false;
}

static void go_to_the_end(struct lobby *lobby, struct guest *guest) {
    leave_line(lobby, guest);
    TAILQ_INSERT_TAIL(&lobby->line, guest, link);
    guest->in_line = true;
    guest->since = clock_seconds();
    guest->held_since = guest->held;
}

static void set_held(struct lobby *lobby, struct guest *guest, size_t bytes) {
    lobby->held = lobby->held - guest->held + bytes;
    guest->held = bytes;
}

static void dismiss(struct lobby *lobby, struct guest *guest) {
    lobby_step_out(lobby, guest, 0);
    guest->dismiss(guest);
}

static void review(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    struct lobby *lobby = context;
    struct guest *first = TAILQ_FIRST(&lobby->line);
    if (has_room(lobby)) {
        lobby->door_shut = evconnlistener_enable(lobby->listener) != 0;
        review_in(lobby, GRACE_SECONDS);
    } else if (first) {
        const double grace_left = first->since + GRACE_SECONDS - clock_seconds();
        if (grace_left > 0)
            review_in(lobby, grace_left);
        else
            dismiss(lobby, first);
    }
}

struct lobby *lobby_new(struct evconnlistener *listener, size_t max_bytes, const struct logger *logger) {
    struct lobby *lobby = malloc(sizeof *lobby);
    struct event *timer = lobby ? evtimer_new(evconnlistener_get_base(listener), review, lobby) : NULL;
    if (!timer) {
        free(lobby);
        return NULL;
    }
    *lobby = (struct lobby){.listener = listener, .logger = logger, .review = timer, .max_bytes = max_bytes};
    TAILQ_INIT(&lobby->line);
    return lobby;
}

void lobby_free(struct lobby *lobby) {
    if (lobby) event_free(lobby->review);
    free(lobby);
}

static void warn_of_crowding(const struct lobby *lobby) {
    if (spare_is_low())
        log_line(lobby->logger, LOG_WARNING,
                 "out of memory for connections; idle ones are closed, and new clients wait");
    else
        log_line(
            lobby->logger, LOG_WARNING,
            "there is room for %zu connections (see ulimit -n); idle ones are closed, and new clients wait",
            most_guests());
}

/* One more than the most may enter, which is how the lobby learns that room is wanted. */
void lobby_enter(struct lobby *lobby, struct guest *guest) {
    lobby->guests++;
    if (!has_room(lobby)) {
        evconnlistener_disable(lobby->listener);
        lobby->door_shut = true;
        if (time_to_warn(lobby)) warn_of_crowding(lobby);
    }
    lobby_step_in(lobby, guest);
}

void lobby_leave(struct lobby *lobby, struct guest *guest) {
    lobby_step_out(lobby, guest, 0);
    lobby->guests--;
    review_in(lobby, 0);
}

static bool is_large(const struct guest *guest) {
    return guest->held > MAX_HEADER_BYTES;
}

/* Small requests always get in. Of the large, the one that has stood still longest goes. */
static void make_room_for(struct lobby *lobby, struct guest *guest) {
    while (lobby->held > lobby->max_bytes && is_large(guest)) {
        struct guest *first = TAILQ_FIRST(&lobby->line);
        while (first && !is_large(first)) first = TAILQ_NEXT(first, link);
        dismiss(lobby, first ? first : guest);
        if (time_to_warn(lobby))
            log_line(lobby->logger, LOG_WARNING,
                     "requests that are still arriving fill --client-max-memory; the slowest are closed");
    }
}

void lobby_count_input(struct lobby *lobby, struct guest *guest, size_t bytes) {
    const bool begins = guest->held == 0;
    /* Whatever comes beyond the limits is not kept. */
    set_held(lobby, guest, MIN(guest->held + bytes, (size_t)MAX_BODY_BYTES + MAX_HEADER_BYTES));
    if (guest->in_line && (begins || guest->held >= guest->held_since + HEADWAY_BYTES))
        go_to_the_end(lobby, guest);
    make_room_for(lobby, guest);
}

void lobby_step_out(struct lobby *lobby, struct guest *guest, size_t early_bytes) {
    leave_line(lobby, guest);
    set_held(lobby, guest, early_bytes);
}

void lobby_step_in(struct lobby *lobby, struct guest *guest) {
    go_to_the_end(lobby, guest);
    review_in(lobby, 0);
}
