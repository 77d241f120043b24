/* Real ranks: ranks check|time|count FLAG=VALUE...
 *
 * The first two need no model, and mpiexec starts them once for each rank. `count` starts its own ranks, and
 * prints what rank 0 sends for each of five prompts. */
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "engine/engine.h"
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

static bool count_step(ud_engine *engine, int32_t first_token, ud_error *error) {
    int32_t prompt[24];
    for (int i = 0; i < (int)COUNT_OF(prompt); i++) prompt[i] = first_token + 32 * i;
    ud_request request = UD_REQUEST_INIT;
    request.prompt = prompt;
    request.prompt_length = COUNT_OF(prompt);
    request.max_new_tokens = 1;
    request.return_logprob = true; /* so that every row goes through every layer */
    request.logprob_start_len = 0;
    const struct comm_counters before = comm_world_counters(engine_world(engine));
    ud_generation *generation = ud_generate(engine, &request, error);
    if (!generation) return false;
    const ud_output *output = ud_generation_next(generation, UD_WAIT);
    const bool ran = !output->error || FAIL(error, output->error->status, "%s", output->error->message);
    ud_generation_free(generation);
    const struct comm_counters after = comm_world_counters(engine_world(engine));
    printf("%" PRIu64 " %" PRIu64 " %" PRIu64 "\n", after.collectives - before.collectives,
           after.collective_bytes - before.collective_bytes, after.message_bytes - before.message_bytes);
    return ran;
}

static bool count_steps(const struct settings *settings, ud_error *error) {
    ud_engine *engine = engine_open(settings, error);
    bool counted = engine;
    for (int i = 0; counted && i < 5; i++) counted = count_step(engine, i, error);
    ud_engine_close(engine);
    return counted;
}

static bool exchange(const struct settings *settings, const char *mode, ud_error *error) {
    struct comm_world *world = comm_open(settings, error);
    const bool fine = world && comm_ready(world, error) &&
                      (strcmp(mode, "time") == 0 ? time_gathers : check_world)(world, error);
    comm_close(world);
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
    const bool fine = settings_init(&settings, &error) && read_settings(&settings, argv + 2, &error) &&
                      (strcmp(argv[1], "count") == 0 ? count_steps(&settings, &error)
                                                     : exchange(&settings, argv[1], &error));
    if (!fine) fprintf(stderr, "%s\n", error.message);
    settings_free(&settings);
    return fine ? EXIT_SUCCESS : EXIT_FAILURE;
}
