/* Rank 0's way of giving commands to a replica: it cuts a batch by attention groups, and sends each group's
 * part to that group's ranks in the first stage.
 *
 * The groups' pools lie end to end, so a page number tells a sequence's group. A batch has its sequences in
 * the order of their groups. */
#pragma once

#include "engine/ranks/layout.h"

struct orders;

/* Lives in the arena, but for what orders_free releases. */
struct orders *orders_new(struct comm_world *world, struct comm_group *channel, int replica,
                          const struct rank_layout *layout, struct arena *arena, ud_error *error);
void orders_free(struct orders *orders);

/* It goes with the next command. */
void orders_add_copy(struct orders *orders, struct command_copy copy);

/* Fills in the copies, the groups' counts and the heads' outputs, and sends. `head_edges` gets the first
 * output of each head, and then the count of all. Returns the first group's message, which lasts until the
 * next call, or NULL once the world has failed. */
const struct buffer *orders_send(struct orders *orders, struct command command, int *head_edges);
