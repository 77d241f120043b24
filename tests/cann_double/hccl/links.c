#include "hccl/links.h"

#include "runtime/threads.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { RETRIES_PER_SECOND = 200 };

struct link {
    int socket;
    pthread_t reader;
    struct letter *letters; // the oldest first
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // of all letters, and the news
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static uint64_t news;

static bool receive_all(int socket, void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got = recv(socket, (char *)data + done, bytes - done, MSG_WAITALL);
        if (got == 0 || (got < 0 && errno != EINTR)) return false;
        if (got > 0) done += got;
    }
    return true;
}

static void send_all(int socket, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t sent = send(socket, (const char *)data + done, bytes - done, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR) return;
        if (sent > 0) done += sent;
    }
}

void links_announce(void) {
    pthread_mutex_lock(&lock);
    news++;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

bool links_await_news(uint64_t *seen, double end_ms) {
    double seconds = fmin(end_ms / 1e3, INT32_MAX);
    struct timespec end = {(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)};
    pthread_mutex_lock(&lock);
    for (int status = 0; news == *seen && status == 0;)
        status = pthread_cond_clockwait(&changed, &lock, CLOCK_MONOTONIC, &end);
    bool any = news != *seen;
    *seen = news;
    pthread_mutex_unlock(&lock);
    return any;
}

static void *read_letters(void *context) {
    struct link *link = context;
    for (struct letter head; receive_all(link->socket, &head, sizeof head);) {
        struct letter *letter = allocate(sizeof head + head.bytes);
        *letter = head;
        if (!receive_all(link->socket, letter->data, head.bytes)) {
            free(letter);
            break;
        }
        pthread_mutex_lock(&lock);
        struct letter **end = &link->letters;
        while (*end) end = &(*end)->next;
        *end = letter;
        pthread_mutex_unlock(&lock);
        links_announce();
    }
    return NULL;
}

void link_send(struct link *link, const struct letter *head, const void *data) {
    send_all(link->socket, head, sizeof *head);
    send_all(link->socket, data, head->bytes);
}

bool link_has_letter(struct link *link) {
    pthread_mutex_lock(&lock);
    bool any = link->letters;
    pthread_mutex_unlock(&lock);
    return any;
}

struct letter *link_take(struct link *link) {
    pthread_mutex_lock(&lock);
    struct letter *letter = link->letters;
    if (letter) link->letters = letter->next;
    pthread_mutex_unlock(&lock);
    return letter;
}

void link_close(struct link *link) {
    if (!link) return;
    shutdown(link->socket, SHUT_RD);
    pthread_join(link->reader, NULL);
    close(link->socket);
    while (link->letters) free(link_take(link));
    free(link);
}

// In the abstract namespace, so that a killed process leaves no file.
static struct sockaddr_un address_of(const char *name, uint32_t rank) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.80s-%u", name, rank);
    return address;
}

static void set_patience(int socket, int seconds) {
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_sec = seconds}, sizeof(struct timeval));
}

static int new_socket(void) {
    int made = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (made < 0) give_up("cannot make a socket: error %d", errno);
    return made;
}

static int call(const char *name, uint32_t rank, int seconds) {
    struct sockaddr_un address = address_of(name, rank);
    int socket = new_socket();
    for (int tries = 0; tries < seconds * RETRIES_PER_SECOND; tries++) {
        if (connect(socket, (struct sockaddr *)&address, sizeof address) == 0) return socket;
        usleep(1000000 / RETRIES_PER_SECOND);
    }
    close(socket);
    return -1;
}

static int greet(int socket, struct introduction self, int seconds, struct link **links,
                 struct introduction *peers) {
    struct introduction peer;
    if (socket < 0) return ETIMEDOUT;
    set_patience(socket, seconds);
    send_all(socket, &self, sizeof self);
    int problem = !receive_all(socket, &peer, sizeof peer) ? ETIMEDOUT
                  : peer.ranks != self.ranks               ? EINVAL
                  : links[peer.rank]                       ? EADDRINUSE
                                                           : 0;
    if (problem) {
        close(socket);
        return problem;
    }
    set_patience(socket, 0);
    peers[peer.rank] = peer;
    struct link *link = links[peer.rank] = allocate(sizeof *link);
    link->socket = socket;
    link->reader = thread_start(read_letters, link);
    return 0;
}

// Each rank calls those below it, and then answers those above.
int links_open(const char *name, struct introduction self, int seconds, struct link **links,
               struct introduction *peers) {
    struct sockaddr_un address = address_of(name, self.rank);
    int listener = new_socket(), problem = 0;
    set_patience(listener, seconds);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, SOMAXCONN))
        problem = errno;
    for (uint32_t rank = 0; rank < self.ranks && !problem; rank++) {
        if (rank == self.rank) continue;
        int socket =
            rank < self.rank ? call(name, rank, seconds) : accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        problem = greet(socket, self, seconds, links, peers);
    }
    close(listener);
    for (uint32_t rank = 0; problem && rank < self.ranks; rank++) link_close(links[rank]);
    return problem;
}
