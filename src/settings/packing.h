/* Settings as bytes, for another process. Keys are left out. */
#pragma once

#include "settings/settings.h"

/* `with_environment` adds what the environment set, the hub's token included. */
bool settings_pack(const struct settings *settings, bool with_environment, struct buffer *bytes,
                   ud_error *error);

/* Into settings that hold the defaults. */
bool settings_unpack(struct settings *settings, const struct buffer *bytes, ud_error *error);
