/* Chooses the dp rank for a request: the replica, or the attention group, that is to hold its KV.
 *
 * The prefix caches belong to the engine threads, so for affinity the balance keeps a sketch of its own of
 * the prompts that it has sent to each. A wrong guess costs only time. */
#pragma once

#include "base/arena.h"
#include "cache/kv_pool.h"

enum balance_method { BALANCE_AFFINITY, BALANCE_ROUND_ROBIN, BALANCE_REQUESTS, BALANCE_TOKENS };

/* What a dp rank has to do. */
struct burden {
    int samples;                         /* running or waiting */
    int64_t used_tokens, waiting_tokens; /* in its pool, and in the prompts that wait */
    int64_t queue_room;                  /* in samples; a queue with none is full */
};

struct balance {
    enum balance_method method;
    int ranks, turn;
    uint32_t *marks; /* for each rank, a direct-mapped table of the hashes of prefixes */
    size_t marks_each;
};

/* As --load-balance-method names it. */
enum balance_method balance_method_of(const char *name, bool share_prefixes);

bool balance_init(struct balance *balance, enum balance_method method, int ranks, int64_t pool_tokens,
                  struct arena *arena, ud_error *error);

/* There is a burden for each rank. A full one is chosen only if all are. */
int balance_choose(const struct balance *balance, const struct burden *burdens, const struct prefix *prompt);

/* Notes that a rank has taken a request, whoever chose it. */
void balance_note(struct balance *balance, int rank, const struct prefix *prompt);

/* The caches were flushed. */
void balance_forget(struct balance *balance);
