/* What the program does when it is not the first rank. */
#pragma once

#include "settings/settings.h"

/* Both return an exit status, and leave the error empty if the first rank will report it. */
int follow(struct settings *settings, ud_error *error);

/* `updraft rank`, which takes its settings from the process that started it. */
int follow_as_spawned(ud_error *error);
