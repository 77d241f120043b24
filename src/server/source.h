/* The ways in which a client names a file: a data URI, bare base64, a URL, or a path on the server. The last
 * two work only where a flag allows. Reading blocks, so it is for the workers. */
#pragma once

#include "server/download.h"

/* Checks the folders that --allowed-local-media-path names. */
bool sources_check(const struct settings *settings, ud_error *error);

/* Fills an empty buffer. `download` has the settings and the limits, for local files too. */
bool source_read(struct download *download, ud_text source, struct buffer *file, ud_error *error);

/* Of either alphabet, with or without padding and line breaks. */
bool source_read_base64(ud_text text, struct buffer *file, ud_error *error);

/* What follows the comma of a data URI, which must be in base64. */
bool source_payload(ud_text uri, ud_text *payload, ud_error *error);

/* In any case. */
bool source_begins_with(ud_text source, const char *start);
