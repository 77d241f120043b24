/* hub_locate MODEL [NAME=VALUE]...: prints the model's folder, or "STATUS MESSAGE" and exits with 1. The
 * names are the fields of struct hub_settings, `wanted` (a sum of enum hub_files) and `log` (an enum
 * log_level). `links=0` and `locks=0` imitate file systems that lack them. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "checkpoint/hub.h"

static bool has_links, has_locks;

int symlink(const char *from, const char *to) {
    if (has_links) return symlinkat(from, AT_FDCWD, to);
    errno = EPERM;
    return -1;
}

int flock(int fd, int operation) {
    return has_locks ? (int)syscall(SYS_flock, fd, operation) : 0;
}

static char *option(char **arguments, const char *name) {
    for (size_t length = strlen(name); *arguments; arguments++)
        if (strncmp(*arguments, name, length) == 0 && (*arguments)[length] == '=')
            return *arguments + length + 1;
    return NULL;
}

static long number(char **arguments, const char *name, long fallback) {
    const char *text = option(arguments, name);
    return text ? strtol(text, NULL, 10) : fallback;
}

int main(int argc, char **argv) {
    if (argc < 2) return 2;
    char **options = argv + 2;
    struct hub_settings hub = {
        .endpoint = option(options, "endpoint"),
        .cache_dir = option(options, "cache_dir"),
        .token = option(options, "token"),
        .ca_file = option(options, "ca_file"),
        .ca_dir = option(options, "ca_dir"),
        .revision = option(options, "revision"),
        .offline = number(options, "offline", 0) != 0,
    };
    has_links = number(options, "links", 1);
    has_locks = number(options, "locks", 1);
    struct logger logger = {.level = (enum log_level)number(options, "log", LOG_INFO)};
    unsigned wanted = (unsigned)number(options, "wanted", HUB_CONFIG | HUB_TOKENIZER | HUB_WEIGHTS);

    ud_error error;
    char *folder = hub_locate(argv[1], wanted, &hub, &logger, &error);
    if (!folder) {
        printf("%d %s\n", error.status, error.message);
        return 1;
    }
    puts(folder);
    free(folder);
    return 0;
}
