#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/completion.h"
#include "cli/follow.h"
#include "cli/help.h"
#include "cli/manual.h"
#include "cli/reply.h"
#include "comm/pmi.h"
#include "settings/arguments.h"
#include "settings/parallel.h"

enum { EXIT_USAGE = 2 };

/* One run of one command. */
struct launch {
    const struct command *command;
    struct invocation invocation;
    struct flag_set sets[MAX_FLAG_SETS]; /* the general flags come last */
    size_t set_count;
};

static bool launch_init(struct launch *launch, ud_error *error) {
    const struct command *command = launch->command;
    struct invocation *invocation = &launch->invocation;
    invocation->options = calloc(1, MAX(command->options_size, 1));
    invocation->sampling.given = json_object();
    if (!invocation->options || !invocation->sampling.given) return FAIL_MEMORY(error, "the flags");
    if (!settings_init(&invocation->settings, error)) return false;

    launch->set_count = command_flag_sets(command, invocation, launch->sets);
    for (size_t i = 0; i < launch->set_count; i++)
        if (!flags_init(&launch->sets[i], error)) return false;
    return command->serves || settings_set(&invocation->settings, "log-level", QUIET_LOG_LEVEL, error);
}

static void launch_free(struct launch *launch) {
    for (size_t i = 0; i < launch->set_count; i++) flags_free(&launch->sets[i]);
    settings_free(&launch->invocation.settings);
    json_decref(launch->invocation.sampling.given);
    free(launch->invocation.options);
}

static bool wants_help(const struct launch *launch) {
    return launch->invocation.general.help || launch->invocation.general.help_all;
}

static bool read_flags(struct launch *launch, char *const *arguments, ud_error *error) {
    const char *positional = launch->command->positional ? launch->command->positional : "model-path";
    json_t *values = arguments_parse(launch->sets, launch->set_count, positional, arguments, error);
    bool read = values && arguments_assign(launch->sets, launch->set_count, values, error);
    if (read && launch->invocation.general.config && !wants_help(launch))
        read = config_file_assign(launch->sets, launch->set_count - 1, launch->invocation.general.config,
                                  values, error);
    json_decref(values);
    return read;
}

static bool check_ranks(const struct command *command, const struct settings *settings, ud_error *error) {
    return !command->one_rank || parallel_world_size(settings) == 1 ||
           FAIL(error, UD_ERR_UNSUPPORTED,
                "%s runs on one rank; leave out --tp-size, --pp-size and --dp-size", command->name);
}

static int launch_run(struct launch *launch, char *const *arguments, ud_error *error) {
    const struct command *command = launch->command;
    struct settings *settings = &launch->invocation.settings;
    if (!launch_init(launch, error)) return EXIT_FAILURE;
    if (!read_flags(launch, arguments, error)) return EXIT_USAGE;
    if (wants_help(launch)) {
        help_print(command, launch->sets, launch->set_count, launch->invocation.general.help_all);
        return EXIT_SUCCESS;
    }
    if (command->adjust && !command->adjust(&launch->invocation, error)) return EXIT_FAILURE;
    if ((settings->model_path || !command->model_optional) && !settings_check(settings, error))
        return EXIT_USAGE;
    if (!parallel_check(settings, error) || !check_ranks(command, settings, error)) return EXIT_USAGE;
    if (!settings_read_environment(settings, environ, error)) return EXIT_FAILURE;
    if (parallel_is_launched(settings) && pmi_line() >= 0 && !pmi_greet(pmi_line(), error))
        return EXIT_FAILURE;
    if (parallel_is_follower(settings)) return follow(settings, error);
    if (!sampling_prepare(&launch->invocation.sampling, error)) return EXIT_USAGE;
    if (command->check && !command->check(&launch->invocation, error)) return EXIT_USAGE;
    settings_log_inert(settings);
    return command->run(&launch->invocation, error) ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int run_command(const char *name, char *const *arguments, ud_error *error) {
    struct launch launch = {.command = command_find(name)};
    if (launch.command) {
        int status = launch_run(&launch, arguments, error);
        launch_free(&launch);
        return status;
    }
    struct suggestion suggestion = {.typed = {name, strlen(name)}};
    for (size_t i = 0; i < command_count; i++)
        suggestion_offer(&suggestion, (ud_text){commands[i]->name, strlen(commands[i]->name)});
    if (name[0] == '-')
        error_set(error, UD_ERR_INVALID,
                  "a command comes before the flags, as in: updraft serve MODEL --port 30000");
    else if (suggestion.best.length)
        error_set(error, UD_ERR_INVALID, "'%s' is not a command; did you mean '%s'?", name,
                  suggestion.best.data);
    else
        error_set(error, UD_ERR_INVALID, "'%.200s' is not a command; updraft --help lists them", name);
    return EXIT_USAGE;
}

static int print_manual(char *const *arguments, ud_error *error) {
    if (!arguments[0]) return manual_print(error) ? EXIT_SUCCESS : EXIT_FAILURE;
    error_set(error, UD_ERR_INVALID, "manual takes no arguments; read it with: updraft manual | man -l -");
    return EXIT_USAGE;
}

static int run_program(char *const *arguments, ud_error *error) {
    const char *first = arguments[0];
    if (!first) {
        error_set(error, UD_ERR_INVALID,
                  "a command is needed, as in: updraft serve MODEL; updraft --help lists them");
        return EXIT_USAGE;
    }
    if (strcmp(first, "help") == 0 && arguments[1] && !help_is_topic(arguments[1]))
        return run_command(arguments[1], (char *[]){"--help", NULL}, error);
    if (strcmp(first, "rank") == 0) return follow_as_spawned(error);
    if (strcmp(first, "manual") == 0) return print_manual(arguments + 1, error);
    if (strcmp(first, "completion") == 0)
        return completion_print_script(arguments + 1, error) ? EXIT_SUCCESS : EXIT_USAGE;
    if (strcmp(first, "__complete") == 0)
        completion_print_candidates(arguments + 1);
    else if (strcmp(first, "--version") == 0)
        printf("updraft %s\n", ud_version());
    else if (strcmp(first, "--help") == 0 || strcmp(first, "-h") == 0 || strcmp(first, "help") == 0)
        help_print_overview();
    else
        return run_command(first, arguments + 1, error);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    ud_error error = {0};
    int status = run_program(argv + (argc > 0), &error);
    if (status == EXIT_SUCCESS && !stdout_flush(&error)) status = EXIT_FAILURE;
    if (status != EXIT_SUCCESS && *error.message) fprintf(stderr, "updraft: %s\n", error.message);
    return status;
}
