/* Sets speculation up from an engine's settings and models. */
#pragma once

#include "engine/internal.h"

/* Once the models are loaded. Leaves the replica's speculator NULL if the settings ask for none. */
bool drafting_start(const ud_engine *engine, struct replica *replica, ud_error *error);
