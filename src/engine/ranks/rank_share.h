/* Carries out commands on one rank's share of a model and its draft. Rank 0 treats its own share as any other
 * rank does.
 *
 * A failure is kept until it is taken, and the calls go on, since other ranks would wait for this one. Only a
 * failure of the device or of another rank stops them, and that fails the world. */
#pragma once

#include "engine/ranks/layout.h"

struct rank_share;

struct rank_share_options {
    struct comm_world *world;
    struct comm_group *channel;
    const struct rank_layout *layout;
    struct model *models[MODELS]; /* the draft may be NULL */
    struct thread_pool *pool;
};

/* Lives in the arena. */
struct rank_share *rank_share_new(const struct rank_share_options *options, struct arena *arena,
                                  ud_error *error);

/* Hands the command on to the next stage, and does all that comes before its reports. The message must stay
 * as it is until those have been read. */
const struct command_head *rank_share_run(struct rank_share *share, const struct buffer *message);

/* Whether this rank is the first of a head. Other ranks' reads give nothing. */
bool rank_share_leads(const struct rank_share *share);

/* Of the last command's model: any number of outputs, from the start of a slice. With none it awaits. */
void rank_share_read_logits(struct rank_share *share, int first, int count, float *logits);

/* Of the oldest pass that picks. Where the device cannot, they are drawn here, so that no logits travel. */
void rank_share_read_tokens(struct rank_share *share, int32_t *tokens);

/* The first failure since the last call, which names the rank; or a status of UD_OK. */
void rank_share_take_status(struct rank_share *share, ud_error *status);
