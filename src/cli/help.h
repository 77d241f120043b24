#pragma once

#include "cli/command.h"

/* What may come first on the command line, beside a command. The list ends with a NULL name. */
struct help_topic {
    const char *name, *usage, *summary;
};
extern const struct help_topic help_topics[];

bool help_is_topic(const char *name);

void help_print_overview(void);

/* `everything` adds the flags that have no effect on this command, and those that it refuses. */
void help_print(const struct command *command, const struct flag_set *sets, size_t set_count,
                bool everything);

/* NULL for a switch. */
const char *help_value_name(const struct flag *flag);

/* Appends what the flag does, its choices and this default, which may be NULL. */
void help_describe(const struct flag *flag, const char *initial, struct buffer *text);

/* Whether its default is QUIET_LOG_LEVEL in the commands that do not serve. */
bool help_is_quieter(const struct flag *flag);
