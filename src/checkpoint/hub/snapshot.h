/* Decides which files of a commit are needed, and whether the cache has them. */
#pragma once

#include "checkpoint/hub/repo.h"

/* Sets the repo's commit to one whose snapshot holds the `wanted` groups of files. A complete snapshot is
 * used as it is; only otherwise is the hub asked where the revision leads. */
bool snapshot_obtain(struct repo *repo, unsigned wanted, ud_error *error);

bool snapshot_path(const struct repo *repo, char path[PATH_MAX], ud_error *error);
