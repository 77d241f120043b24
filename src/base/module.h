/* Parts of Updraft that are files of their own, which lie beside the program or the library. An installed
 * library shares its folder with others, so has them in updraft/ there. */
#pragma once

#include "base/error.h"

/* Where such a file would be, as a new string. */
char *module_path(const char *name, ud_error *error);

/* Loads a shared object for good, and returns one of its symbols. The status is UD_ERR_NOT_FOUND if the file
 * is not there, and UD_ERR_UNSUPPORTED if it cannot be loaded, as when a library that it needs is missing. */
const void *module_load(const char *name, const char *symbol, ud_error *error);
