/* What an engine says of itself once it is open. */
#pragma once

#include "engine/internal.h"

/* Fills in its info, and logs that. Opening took `seconds`. */
void describe_engine(ud_engine *engine, double seconds);
