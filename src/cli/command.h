/* A subcommand is one `struct command`, in a file of its own, and one entry in commands.c's list. */
#pragma once

#include "cli/sampling.h"
#include "settings/settings.h"

#define QUIET_LOG_LEVEL "warning"

struct general_options {
    char *config;
    bool help, help_all;
};

/* What the flags, the config file and the environment came to. */
struct invocation {
    struct settings settings;
    struct sampling_options sampling;
    struct general_options general;
    void *options; /* the fields of the command's own flags */
};

struct command {
    const char *name;
    const char *summary;
    const char *usage;      /* what follows the name */
    const char *positional; /* the flag that bare arguments set; NULL for the model */

    const struct flag *flags; /* its own, beside the settings */
    size_t flag_count;
    size_t options_size; /* of the struct that holds their fields */

    bool serves; /* its help shows the server's flags, and it logs at info rather than QUIET_LOG_LEVEL */
    bool model_optional; /* it runs without one too */
    bool samples;        /* it takes the sampling flags */
    bool one_rank;       /* it refuses more */

    /* Optional. Changes the settings, on every rank. What follows runs on the first alone. */
    bool (*adjust)(struct invocation *invocation, ud_error *error);

    /* Optional. A failure here is a usage error. */
    bool (*check)(const struct invocation *invocation, ud_error *error);
    bool (*run)(const struct invocation *invocation, ud_error *error);
};

extern const struct command serve_command, generate_command, chat_command, bench_command, doctor_command,
    perplexity_command, quantize_command, ocr_command;
