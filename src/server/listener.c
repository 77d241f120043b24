#include "server/listener.h"

#include <errno.h>
#include <event2/event.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* Every client holds a descriptor, and the usual soft limit is 1,024. */
static void raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

static struct addrinfo *resolve(const char *host, int port, ud_error *error) {
    char name[NI_MAXHOST], service[16];
    int length = (int)strlen(host);
    bool bracketed = length > 2 && host[0] == '[' && host[length - 1] == ']';
    snprintf(name, sizeof name, "%.*s", length - 2 * bracketed, host + bracketed);
    snprintf(service, sizeof service, "%d", port);

    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *addresses;
    int code = getaddrinfo(name, service, &hints, &addresses);
    if (code == 0) return addresses;
    error_set(error, UD_ERR_INVALID,
              "cannot find --host '%s' (%s); give an address such as 127.0.0.1 or 0.0.0.0", host,
              gai_strerror(code));
    return NULL;
}

/* A descriptor, or the negative of an errno value. Accepted sockets inherit the options. */
static int listen_on(const struct addrinfo *address) {
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), on = 1;
    if (fd < 0) return -errno;
    if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on) == 0 &&
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0 &&
        bind(fd, address->ai_addr, address->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;
    int code = errno;
    close(fd);
    return -code;
}

static void explain_failure(int code, const char *host, int port, ud_error *error) {
    if (code == EADDRINUSE)
        error_set(
            error, UD_ERR_IO,
            "port %d on %s is already in use; stop the program that holds it, or choose another with --port",
            port, host);
    else if (code == EACCES)
        error_set(error, UD_ERR_IO, "port %d needs privileges; choose one above 1023 with --port", port);
    else if (code == EADDRNOTAVAIL || code == EAFNOSUPPORT)
        error_set(error, UD_ERR_INVALID,
                  "--host %s is not an address of this machine; try 127.0.0.1 or 0.0.0.0", host);
    else
        error_set_errno(error, code, "cannot listen on port %d of %s", port, host);
}

static void resume_accepting(evutil_socket_t fd, short what, void *listener) {
    (void)fd, (void)what;
    evconnlistener_enable(listener);
}

/* Without a free descriptor the waiting client keeps the socket readable, and the loop would spin. */
static void pause_accepting(struct evconnlistener *listener, void *unused) {
    (void)unused;
    struct event_base *base = evconnlistener_get_base(listener);
    if (event_base_once(base, -1, EV_TIMEOUT, resume_accepting, listener, &(struct timeval){.tv_sec = 1}) ==
        0)
        evconnlistener_disable(listener);
}

/* evhttp takes the listener's one context pointer, so the log level is applied by choosing the callback. */
static void warn_and_pause(struct evconnlistener *listener, void *unused) {
    ud_error error;
    error_set_errno(&error, errno, "cannot accept a connection");
    log_line(&(struct logger){LOG_WARNING}, LOG_WARNING, "%s; new clients wait (see ulimit -n)",
             error.message);
    pause_accepting(listener, unused);
}

struct evconnlistener *listener_open(struct event_base *base, const char *host, int port,
                                     const struct logger *logger, ud_error *error) {
    raise_descriptor_limit();
    struct addrinfo *addresses = resolve(host, port, error);
    if (!addresses) return NULL;
    int fd = -EADDRNOTAVAIL;
    for (struct addrinfo *at = addresses; at && (fd == -EADDRNOTAVAIL || fd == -EAFNOSUPPORT);
         at = at->ai_next)
        fd = listen_on(at);
    freeaddrinfo(addresses);
    if (fd < 0) {
        explain_failure(-fd, host, port, error);
        return NULL;
    }

    struct evconnlistener *listener =
        evconnlistener_new(base, NULL, NULL, LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC, 0, fd);
    if (!listener) {
        close(fd);
        error_set_memory(error, "the listener");
        return NULL;
    }
    evconnlistener_set_error_cb(listener,
                                log_enabled(logger, LOG_WARNING) ? warn_and_pause : pause_accepting);
    return listener;
}

void listener_announce(struct evconnlistener *listener, const char *host, const struct logger *logger) {
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    char port[NI_MAXSERV] = "?";
    if (getsockname(evconnlistener_get_fd(listener), (struct sockaddr *)&address, &size) == 0)
        getnameinfo((struct sockaddr *)&address, size, NULL, 0, port, sizeof port, NI_NUMERICSERV);
    bool needs_brackets = strchr(host, ':') && host[0] != '[';
    log_line(logger, LOG_INFO, needs_brackets ? "ready on http://[%s]:%s" : "ready on http://%s:%s", host,
             port);
}
