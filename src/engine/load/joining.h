/* The steps of opening an engine at which ranks meet. Every rank takes them in this order. With one rank they
 * come to nothing. */
#pragma once

#include "engine/internal.h"

/* Once the device is open. */
struct model_ranks joining_model_ranks(const ud_engine *engine);

/* Once the model is planned, before the pool is sized. */
bool joining_connect(ud_engine *engine, ud_error *error);

/* Takes the smallest pool and step that any rank has chosen, and refuses ranks that were started with
 * different models or flags. */
bool joining_agree_on_sizes(ud_engine *engine, ud_error *error);

/* Once it is loaded: sets the layout, the channels and each rank's weights. */
bool joining_finish(ud_engine *engine, ud_error *error);

/* Of this rank's share, for talk on a replica's channel. */
struct rank_share_options joining_share_options(const ud_engine *engine, int replica);

/* For a rank that could not open: tells the others, or else takes the reason of the one that failed first. */
void joining_fail(ud_engine *engine, ud_error *error);
