/* Every command, and the tables of flags that each one takes. */
#pragma once

#include "cli/command.h"

extern const struct command *const commands[];
extern const size_t command_count;

/* NULL if there is none of that name. */
const struct command *command_find(const char *name);

enum { MAX_FLAG_SETS = 4 };

/* The command's own flags come first, and the general ones last. Returns how many sets there are. */
size_t command_flag_sets(const struct command *command, struct invocation *invocation,
                         struct flag_set sets[MAX_FLAG_SETS]);

/* Whether the flag takes effect in this command. */
bool command_applies(const struct command *command, const struct flag *flag);
