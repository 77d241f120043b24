/* Decides which files of a commit are needed, and whether the cache has them. */
#pragma once

#include "checkpoint/hub/repo.h"
#include "checkpoint/hub/wanted.h"

/* Sets the repo's commit to one whose snapshot holds what is wanted, and `path` to that folder or to the GGUF
 * file in it. A complete snapshot is used as it is; only otherwise is the hub asked where the revision leads.
 */
bool snapshot_obtain(struct repo *repo, const struct wanted *wanted, char path[PATH_MAX], ud_error *error);
