/* The encoders of one replica, as rank 0's runner drives them. The replica's first rank has one, and with
 * --mm-enable-dp-encoder so has each rank of its first stage. An encoder has a whole view to itself, so ranks
 * change no bit.
 *
 *     rank 0 --> a command that says `encodes`, the slice, and with a view's first slice its pixels
 *     rank 0 <-- a status, and after a view's last slice its features */
#pragma once

#include "engine/ranks/layout.h"
#include "engine/vision/task.h"

struct encoders {
    const struct model_config *config;
    int count;                  /* 0 for a model without vision */
    int replica;                /* the first has an encoder in this process */
    struct encoder *own;        /* this rank's, or NULL */
    struct comm_group *channel; /* as in layout.h */
};

/* Runs a task on each encoder that has one, and sets their outcomes. No pass may be under way. */
void encoders_run(const struct encoders *encoders, struct encoding_task *tasks);

/* What another rank keeps of the view that it is encoding; {0} at first. */
struct remote_view {
    struct buffer pixels, features;
};

/* That rank's side, after the command. False only if the world has failed. */
bool encoders_follow(const struct encoders *encoders, struct remote_view *view, ud_error *error);
void remote_view_free(struct remote_view *view);
