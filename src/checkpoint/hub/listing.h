/* The files of one commit. A listing is the JSON object that the cache keeps under "files" in trees/:
 * NAME: {size, blob_id, and for a large file lfs_sha256, lfs_size and xet_hash}. In one that these functions
 * return, every name and hash is safe to use in a path. */
#pragma once

#include <jansson.h>

#include "checkpoint/hub/client.h"

struct listed_file {
    const char *name;
    const char *hash; /* names its blob */
    bool large;       /* then the hash is the SHA-256 of its bytes; otherwise it is git's SHA-1 of the blob */
    uint64_t size;
};

/* Asks the hub which commit the revision leads to now. */
bool listing_resolve_commit(struct client *client, struct repo *repo, ud_error *error);

/* The listing of the repo's commit from the cache, or NULL if it has no sound one. */
json_t *listing_load(const struct repo *repo);

/* The same from the hub. It is kept in the cache, if that can be written. */
json_t *listing_fetch(struct client *client, const struct repo *repo, bool hurried, ud_error *error);

/* False if there is no such file. The result points into the arguments. */
bool listing_find(const json_t *listing, const char *name, struct listed_file *file);
