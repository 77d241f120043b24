#include "cli/follow.h"

#include <signal.h>
#include <stdlib.h>

#include "cli/command.h"
#include "comm/spawned.h"
#include "engine/engine.h"
#include "settings/parallel.h"

/* pkill, systemd and mpiexec signal every process. The first rank then finishes its requests, with our help.
 */
static void leave_signals_to_first_rank(void) {
    signal(SIGINT, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
}

int follow(struct settings *settings, ud_error *error) {
    const bool has_own_console = !settings->parallel.spawned && !parallel_is_launched(settings);
    const struct logger logger = settings_logger(settings);
    if (!has_own_console) {
        leave_signals_to_first_rank();
        if (logger.level == LOG_INFO && !settings_set(settings, "log-level", QUIET_LOG_LEVEL, error))
            return EXIT_FAILURE;
    }
    signal(SIGPIPE, SIG_IGN);
    if (engine_follow(settings, error)) return EXIT_SUCCESS;
    if (!has_own_console) {
        log_line(&logger, LOG_DEBUG, "a rank is ending: %s", error->message);
        *error = (ud_error){0};
    }
    return EXIT_FAILURE;
}

int follow_as_spawned(ud_error *error) {
    struct settings settings;
    bool is_rank = false;
    leave_signals_to_first_rank();
    const bool started = settings_init(&settings, error) && spawned_start(&settings, &is_rank, error);
    const int status = !started ? EXIT_FAILURE : is_rank ? follow(&settings, error) : EXIT_SUCCESS;
    settings_free(&settings);
    return status;
}
