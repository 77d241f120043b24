/* Sets speculation up from an engine's settings and models. */
#pragma once

#include "engine/internal.h"

/* Once the models are loaded. Leaves engine->speculator NULL if the settings ask for none. */
bool drafting_start(ud_engine *engine, ud_error *error);
