/* Brings one file into a snapshot. */
#pragma once

#include "checkpoint/hub/listing.h"

/* Whether the commit's snapshot has the file. Weights must also have the listed size. Other files need not:
 * people edit a cached config.json, and a download would undo their work. */
bool blob_is_in_snapshot(const struct repo *repo, const struct listed_file *file);

/* The bytes that blob_fetch would have to download. */
uint64_t blob_bytes_missing(const struct repo *repo, const struct listed_file *file);

/* Downloads or resumes the file unless the cache has its blob, checks it, and links it into the snapshot. */
bool blob_fetch(struct client *client, const struct repo *repo, const struct listed_file *file,
                ud_error *error);
