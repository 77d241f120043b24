#include "cli/commands.h"

#include <string.h>

const struct command *const commands[] = {&serve_command,      &generate_command, &chat_command,
                                          &ocr_command,        &bench_command,    &quantize_command,
                                          &perplexity_command, &doctor_command};
const size_t command_count = COUNT_OF(commands);

#define OPTION(field) FLAG_FIELD(struct general_options, field)

/* clang-format off */
static const struct flag general_flags[] = {
    {"config", "General", FLAG_TEXT, OPTION(config), .value_name = "FILE",
     .help = "Read flags from a YAML file. The command line wins."},
    {"help", "General", FLAG_SWITCH, OPTION(help), .help = "Show the flags that take effect."},
    {"help-all", "General", FLAG_SWITCH, OPTION(help_all), .help = "Show the inert and refused flags too."},
};
/* clang-format on */

const struct command *command_find(const char *name) {
    for (size_t i = 0; i < command_count; i++)
        if (strcmp(name, commands[i]->name) == 0) return commands[i];
    return NULL;
}

size_t command_flag_sets(const struct command *command, struct invocation *invocation,
                         struct flag_set sets[MAX_FLAG_SETS]) {
    size_t count = 0;
    sets[count++] = (struct flag_set){command->flags, command->flag_count, invocation->options, NULL};
    if (command->samples) sets[count++] = sampling_flags(&invocation->sampling);
    sets[count++] = settings_flags(&invocation->settings);
    sets[count++] = (struct flag_set){general_flags, COUNT_OF(general_flags), &invocation->general, NULL};
    return count;
}

bool command_applies(const struct command *command, const struct flag *flag) {
    return flag->use == FLAG_APPLIED && (command->serves || flag->group != settings_server_group);
}
