/* The ranks of one replica, as executors for rank 0's runner and drafter. It is used by one thread at a time.
 */
#pragma once

#include "engine/ranks/rank_share.h"

struct crew;

/* The options are those of rank 0's own share, with the replica's channel. Only replica 0 has rank 0 in it;
 * for the others, the models just give their facts. It lives in the arena. */
struct crew *crew_new(const struct rank_share_options *options, int replica, struct arena *arena,
                      ud_error *error);

/* Tells the ranks to stop. Every pass must have been read. */
void crew_dismiss(struct crew *crew);

struct executor *crew_executor(struct crew *crew, int model);
