/* Real ranks without a model: ranks check|time FLAG=VALUE...
 * mpiexec starts it once for each rank. */
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "unit/comm_checks.h"

static bool time_gathers(struct comm_world *world, ud_error *error) {
    static const size_t sizes[] = {64, 2048, 16384, 131072, 1048576};
    struct comm_group *group = comm_along(world, AXIS_WORLD);
    char *all = allocate_zeroed(comm_size(group), sizes[COUNT_OF(sizes) - 1], "the parts", error);
    bool fine = all;
    for (size_t i = 0; fine && i < COUNT_OF(sizes); i++) {
        double best = 1e9;
        for (int round = 0; fine && round < 20; round++) {
            const double start = clock_seconds();
            for (int j = 0; fine && j < 20; j++)
                fine = comm_all_gather_even(group, all + comm_rank(group) * sizes[i], all, sizes[i], error);
            best = MIN(best, (clock_seconds() - start) / 20);
        }
        if (comm_rank(group) == 0) printf("%8zu bytes a rank: %7.1f us\n", sizes[i], best * 1e6);
    }
    free(all);
    return fine;
}

static bool read_settings(struct settings *settings, char **arguments, ud_error *error) {
    for (char *value; (value = *arguments); arguments++) {
        const char *name = strsep(&value, "=");
        if (!settings_set(settings, name, value, error)) return false;
    }
    return parallel_check(settings, error) && settings_read_environment(settings, environ, error);
}

int main(int argc, char **argv) {
    if (argc < 2) return EXIT_FAILURE;
    struct settings settings;
    ud_error error;
    struct comm_world *world = NULL;
    const bool fine = settings_init(&settings, &error) && read_settings(&settings, argv + 2, &error) &&
                      (world = comm_open(&settings, &error)) && comm_ready(world, &error) &&
                      (strcmp(argv[1], "time") == 0 ? time_gathers : check_world)(world, &error);
    if (!fine) fprintf(stderr, "%s\n", error.message);
    comm_close(world);
    settings_free(&settings);
    return fine ? EXIT_SUCCESS : EXIT_FAILURE;
}
