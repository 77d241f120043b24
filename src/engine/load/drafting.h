/* Sets speculation up from an engine's settings and models. */
#pragma once

#include "engine/internal.h"

/* Once the models are loaded. Leaves the replica's speculator NULL if the settings ask for none. */
bool drafting_start(const ud_engine *engine, struct replica *replica, ud_error *error);

/* A first guess at how many rows one pass over the weights pays for. */
double drafting_free_rows(const ud_engine *engine);
