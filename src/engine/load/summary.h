/* The lines that an engine logs once it is open. */
#pragma once

#include "engine/internal.h"

/* Opening took `seconds`. */
void summary_log(const ud_engine *engine, double seconds);
