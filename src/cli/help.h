#pragma once

#include "cli/command.h"

void help_print_overview(const struct command *const *commands, size_t count);

/* `everything` adds the flags that have no effect on this command, and those that it refuses. */
void help_print(const struct command *command, const struct flag_set *sets, size_t set_count,
                bool everything);
