/* What has been read of one file, kept so that no page is read twice. It is a JSON object a line: first what
 * the pages were read from, then each page as it is finished, and a note of each result that was written. */
#pragma once

#include <jansson.h>

#include "base/error.h"

struct journal {
    char *path;     /* owned */
    json_t *header; /* owned */
    size_t kept;    /* bytes of the file that still hold */
};

/* The file's lines up to the first that is torn, as a list. A missing file has none. */
json_t *journal_read(struct journal *journal, ud_error *error);

/* With nothing kept, this replaces the file. Until then an earlier run's work stays as it was. */
bool journal_append(struct journal *journal, const json_t *entry, ud_error *error);

void journal_free(struct journal *journal);
