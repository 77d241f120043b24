/* What rank 0 alone has: for each replica a runner, a speculator and a loop. */
#pragma once

#include "engine/internal.h"

/* serving_stop is safe either way, and on an engine that never came this far. It dismisses the other ranks.
 */
bool serving_start(ud_engine *engine, ud_error *error);
void serving_stop(ud_engine *engine);
