#pragma once

#include <stdio.h>

#include "base/buffer.h"
#include "base/error.h"

/* Both follow symbolic links, and say no when they cannot tell. */
bool file_exists(const char *path);
bool folder_exists(const char *path);

enum path_kind { PATH_UNKNOWN, PATH_ABSENT, PATH_FILE, PATH_FOLDER };

/* PATH_UNKNOWN comes with an error: the system would not say, or a link leads nowhere. */
enum path_kind path_examine(const char *path, ud_error *error);

/* For a file that may be left out. One that is only out of reach must not pass for that, and is an error. */
bool path_find(const char *path, bool *found, ud_error *error);

/* After a failed open: errno, or where a broken link leads. Returns false. */
bool file_fail_to_open(const char *path, ud_error *error);

/* Calls `visit` with each name in a folder but "." and "..", until it returns false. */
bool folder_visit(const char *path, bool (*visit)(void *context, const char *name, ud_error *error),
                  void *context, ud_error *error);

/* "FOLDER/NAME" as a new string, or NULL when out of memory. */
char *path_join(const char *folder, const char *name);

/* Reads a text file into an empty buffer the way Python's text mode would: without a byte-order mark, and
 * with CRLF and CR as LF. UTF-16, and a file over `max_bytes`, are refused. The buffer is left empty on
 * failure. */
bool file_read_text(const char *path, size_t max_bytes, struct buffer *text, ud_error *error);

/* The same for a stream that is already open, which errors call `name`. */
bool stream_read_text(FILE *stream, const char *name, size_t max_bytes, struct buffer *text, ud_error *error);

/* Refuses, unread, a plain file with over `max_bytes` left. Only reading can tell the size of a pipe. */
bool stream_check_size(FILE *stream, const char *name, size_t max_bytes, ud_error *error);

/* The rest of a stream as it is. The caller frees the buffer either way. */
bool stream_read_bytes(FILE *stream, const char *name, size_t max_bytes, struct buffer *bytes,
                       ud_error *error);

/* Makes the folders above a path, which is changed meanwhile. */
bool path_make_parents(char *path, ud_error *error);
