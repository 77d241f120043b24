/* A folder that appears whole or not at all. It is filled under another name beside its own, and then
 * renamed, which the system does only if nothing, or an empty folder, has that name. */
#pragma once

#include <stdint.h>

#include "base/error.h"

struct new_folder {
    char *path;
    char *draft; /* PATH.partial-XXXXXXXX, until it is published */
};

/* Makes missing parents. new_folder_close is safe either way. */
bool new_folder_open(struct new_folder *folder, const char *path, ud_error *error);
bool new_folder_publish(struct new_folder *folder, ud_error *error);

/* Removes the draft, if it was not published. */
void new_folder_close(struct new_folder *folder);

struct new_file {
    char *path;
    int descriptor;
};

/* `name` may be in a subfolder. new_file_close must follow either way. */
bool new_file_open(struct new_file *file, const struct new_folder *folder, const char *name, ud_error *error);

/* Safe from many threads at once. */
bool new_file_write(const struct new_file *file, uint64_t offset, const void *bytes, size_t size,
                    ud_error *error);

/* If all was `written`, waits until it is on the disk. Otherwise returns false, and leaves the error alone.
 */
bool new_file_close(struct new_file *file, bool written, ud_error *error);

/* A whole file, from memory or from another file. */
bool new_folder_put(const struct new_folder *folder, const char *name, const void *bytes, size_t size,
                    ud_error *error);
bool new_folder_copy(const struct new_folder *folder, const char *name, const char *source, ud_error *error);
