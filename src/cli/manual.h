#pragma once

#include "base/error.h"

/* Prints updraft(1) in roff, made from the commands and their flags. */
bool manual_print(ud_error *error);
