/* All that a rank other than the first does once it has loaded: it sleeps until a command comes, carries it
 * out, and reports. */
#pragma once

#include "engine/ranks/rank_share.h"
#include "engine/vision/encoders.h"

struct follower;

/* Lives in the arena. */
struct follower *follower_new(const struct rank_share_options *options, const struct encoders *encoders,
                              struct arena *arena, ud_error *error);

/* Returns true when it is told to stop, and false once the world has failed. */
bool follower_run(struct follower *follower, ud_error *error);
