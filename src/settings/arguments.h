/* The two ways in which people give flags: a command line, and a YAML file. */
#pragma once

#include "settings/flag.h"

/* Reads a NULL-terminated list of arguments as SGLang does, and returns an object with the last value of each
 * flag under its name. One argument that belongs to no flag sets the flag `positional`; or any number do,
 * if that is a FLAG_REPEATED. */
json_t *arguments_parse(const struct flag_set *sets, size_t set_count, const char *positional,
                        char *const *arguments, ud_error *error);

/* Assigns what arguments_parse returned. Only now is a flag refused, so that a later repeat can undo it. */
bool arguments_assign(const struct flag_set *sets, size_t set_count, json_t *values, ud_error *error);

/* Assigns the flags in a YAML file, except those that `overridden` names. */
bool config_file_assign(const struct flag_set *sets, size_t set_count, const char *path,
                        const json_t *overridden, ud_error *error);
